package am_test

import (
	"errors"
	"math/rand/v2"
	"testing"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func TestDispatchByID(t *testing.T) {
	Run(t, 1, func(r *Rank) {
		w := Must(r.NewWorker())
		mux, got := am.New(w.Worker), map[string]string{}
		for _, id := range []string{"a", "b"} {
			c := Must(mux.Handle(id, 100, 1))
			c.OnMessage = func() {
				data, _ := c.Front()
				got[id] += string(data)
				c.Pop()
			}
			s := Must(mux.Open(w.Endpoint(), id, nil))
			for _, word := range []string{"to ", id} {
				OK(s.Send([]byte(word), new(events.Request)))
			}
		}
		OK(w.Until(r.Ctx, func() bool { return len(got["a"])+len(got["b"]) == 8 }))
		Expect(got["a"] == "to a" && got["b"] == "to b", "the channels got %q", got)
	})
}

// A peer that ignores the protocol loses its link, and never holds more than its credit.
func TestNonsenseEndsOnlyItsLink(t *testing.T) {
	const size, credits = 100, 4
	Run(t, 1, func(r *Rank) {
		victim, vandal, rng := Must(r.NewWorker()), Must(r.NewWorker()), rand.New(rand.NewPCG(5, 5))
		mux := am.New(victim.Worker)
		c := Must(mux.Handle("c", size, credits))
		vandal.Attach(func(*events.Link) events.Receiver { return deaf{} })
		for range 150 {
			link := Must(vandal.Link(victim.Endpoint()))
			kind, data := uint32(4), []byte("c") // it opens stream 0
			for link.Err() == nil {
				if link.TrySend(kind, nil, data) {
					kind, data = []uint32{0, 0, 0, 1, 2, 2, 3, rng.Uint32N(40)}[rng.IntN(8)], make([]byte, 4+rng.IntN(size))
					data[0] = byte(rng.IntN(2 * size))
				}
				events.Advance(victim, vandal)
				OK(r.Ctx.Err())
			}
			Expect(errors.Is(link.Err(), doorbell.ErrPeerLost) && c.Len() <= credits, "%d messages are held, and the link ended with %v", c.Len(), link.Err())
			for c.Len() > 0 {
				data, _ := c.Front()
				Expect(len(data) <= size, "a message has %d bytes", len(data))
				c.Pop()
			}
		}
		OK(Must(mux.Open(victim.Endpoint(), "c", nil)).Send(nil, new(events.Request)))
		OK(victim.Until(r.Ctx, func() bool { return c.Len() == 1 }))
	})
}

type deaf struct{}

func (deaf) Receive([]hal.Completion) (int, error) { return 1, nil }
func (deaf) Lost(error)                            {}
