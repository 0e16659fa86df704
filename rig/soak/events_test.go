package soak_test

import (
	"bytes"
	"context"

	"github.com/doorbell/doorbell/events"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// raiseEvents has each member put a text, in parts, into another. That one reads its own memory as soon as its event fires.
func (e *epoch) raiseEvents() error {
	d := e.newDelivery()
	event := Must(e.api.NewEvent(d.parts))
	defer event.Close()
	theirs, err := e.ready(d, uint64(event.ID()))
	if err != nil {
		return err
	}
	s, data := &e.slots[d.to][d.area], bytes.Clone(d.bytes())
	err = s.write(d.at, d.Size, func(shadow []byte) (err error) {
		copy(shadow, data)
		for i := 0; i < d.parts && err == nil; i++ {
			first, end := d.part(i)
			err = s.PutEvent(context.Background(), s.base+d.at+first, data[first:end], events.EventID(theirs))
		}
		return e.returned.take(data, err)
	})
	if err != nil {
		return err
	}
	if err = e.insist(e.anyone, event.Wait); err == nil {
		same(e.written(d.from, d.area)[d.at:][:d.Size], d.bytes(), "lane %d: the %s at an event from rank %d", e.number, e.areas[d.area].name, d.from)
		Expect(event.Count() == uint64(d.parts), "%d puts raised an event %d times", d.parts, event.Count())
	}
	return e.counted("event", err)
}
