package soak_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// notify has each member start a put to another and notify it at once, for each part of a text.
// That one reads a part in its own memory as soon as its count has risen.
func (e *epoch) notify() error {
	d, sync := e.newDelivery(), e.api.Sync()
	base := sync.Notified(d.from) // an earlier epoch may have ended with any count
	if _, err := e.ready(d, 0); err != nil {
		return err
	}
	s, data := &e.slots[d.to][d.area], bytes.Clone(d.bytes())
	err := s.write(d.at, d.Size, func(shadow []byte) (err error) {
		copy(shadow, data)
		for i := 0; i < d.parts && err == nil; i++ {
			first, end := d.part(i)
			err = e.notifyAfter(s.Start(dma.Put(doorbell.Strided(s.base+d.at+first, end-first), doorbell.Bytes(data[first:end]))), d.to)
		}
		return e.returned.take(data, err)
	})
	for i := 0; i < d.parts && err == nil; i++ {
		err = e.insist(e.toward[d.from], func(ctx context.Context) error { return sync.WaitNotified(d.from, base+uint64(i)+1).Wait(ctx) })
		if first, end := d.part(i); err == nil {
			same(e.written(d.from, d.area)[d.at:][first:end], d.bytes()[first:end], "lane %d: the %s at a notification from rank %d", e.number, e.areas[d.area].name, d.from)
		}
	}
	Expect(err != nil || sync.Notified(d.from) == base+uint64(d.parts), "%d notifications raised a count from %d to %d", d.parts, base, sync.Notified(d.from))
	return e.counted("notification", err)
}

// notifyAfter sends one notification, and waits for the put before it.
func (e *epoch) notifyAfter(put either.Pending, to int) error {
	ctx := context.Background()
	err := e.api.Sync().Notify(to).Wait(ctx)
	failed := put.Wait(ctx)
	for failed == nil && e.Cancels && e.number == sharedLane && errors.Is(err, doorbell.ErrInvalid) { // it waited for a put that the loner cancelled
		err = e.api.Sync().Notify(to).Wait(ctx)
	}
	return cmp.Or(failed, err)
}
