package soak_test

import (
	"bytes"
	"context"
	"errors"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/events"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/tag"
)

// raiseEvents has each member put a text, in parts, into another. That one reads its own memory as soon as its event fires.
func (e *epoch) raiseEvents() error {
	n, me := len(e.members), e.group.Rank()
	shift, area, parts, t := e.plan.IntN(n), e.plan.IntN(2), 1+e.plan.IntN(4), newText(e.plan, slotSize)
	at, to, from := place(e.plan, t.Size), e.members[(me+shift)%n], e.members[(me+n-shift)%n]

	event, tags := Must(e.api.NewEvent(parts)), e.api.Tags(eventContext)
	defer event.Close()
	var theirs tag.Status
	if err := tags.Inject(tag.Envelope{To: e.at(from), Tag: e.tagOf(0), Imm: uint64(event.ID())}, nil); err != nil {
		return err
	}
	if err := tags.Recv(tag.Match{From: e.at(to), Tag: e.tagOf(0)}, doorbell.Bytes(nil), &theirs).Wait(e.toward[to]); err != nil {
		return err
	}
	s, data := &e.slots[to][area], bytes.Clone(t.bytes())
	err := s.write(at, t.Size, func(shadow []byte) (err error) {
		copy(shadow, data)
		for i := 0; i < parts && err == nil; i++ {
			first, end := i*t.Size/parts, (i+1)*t.Size/parts
			err = s.PutEvent(context.Background(), s.base+at+first, data[first:end], events.EventID(theirs.Imm))
		}
		return e.returned.take(data, err)
	})
	if err != nil {
		return err
	}
	for err = errCancelled; errors.Is(err, errCancelled); {
		err = e.try(e.anyone, event.Wait)
	}
	if err == nil {
		same(e.areas[area].mine[slotOf(from*actors+e.number)+at:][:t.Size], t.bytes(), "lane %d: the %s at an event from rank %d", e.number, e.areas[area].name, from)
		Expect(event.Count() == uint64(parts), "%d puts raised an event %d times", parts, event.Count())
		e.count("event", 1)
	}
	return err
}
