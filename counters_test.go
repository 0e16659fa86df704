package doorbell_test

import (
	"slices"
	"testing"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/events"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/queue"
)

func TestCounters(t *testing.T) {
	Run(t, 3, func(r *Rank) {
		with := func(rank int) (c events.Counters) {
			port := r.Counters()[0]
			var sum uint64
			for _, p := range port.Peers {
				if sum += p.Bytes; p.Peer == (doorbell.Endpoint{Rank: rank}) {
					c = p.Counters
				}
			}
			Expect(port.Device != "" && sum == port.Bytes && slices.IsSortedFunc(port.Peers, func(a, b events.PeerCounters) int { return a.Peer.Rank - b.Peer.Rank }), "got %+v", port)
			return c
		}
		q := Must(r.NewQueue("q", queue.Config{Slots: 2}))
		_, all := r.Expose("registered", 50_000)
		s := Must(r.OpenQueue(r.Ctx, 1, "q"))
		before := []events.Counters{with(0), with(1), with(2)}
		switch r.Sync(); r.Rank() {
		case 0:
			OK(all[2].Put(r.Ctx, 0, make([]byte, 50_000)))
			var sends []*events.SharedRequest
			for range 10 {
				sends = append(sends, s.StartSend(make([]byte, 1000)))
			}
			OK(r.Tags(0).Send(r.Ctx, 1, 0, nil))
			for _, send := range sends {
				OK(send.Wait(r.Ctx))
			}
			sent, put := with(1), with(2)
			Expect(sent.Operations >= before[1].Operations+11 && (sent.Bytes-before[1].Bytes)/1000 == 10 && sent.Stalls > before[1].Stalls, "%+v became %+v", before[1], sent)
			Expect((put.Bytes-before[2].Bytes)/1000 == 50, "%+v became %+v", before[2], put)
		case 1:
			Must(r.Tags(0).Recv(r.Ctx, 0, 0, nil))
			for range 10 {
				Must(q.Recv(r.Ctx, nil))
			}
			Expect(with(0).Received >= before[0].Received+11, "%+v became %+v", before[0], with(0))
		}
		r.Sync()
	}, doorbell.WithBackend("tcp"))
}
