package dma

import (
	"context"
	"sync"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/mapped"
	"github.com/doorbell/doorbell/internal/order"
)

// Mapped memory needs no Worker, so these calls take no lock to reach it. All
// else, errors included, goes the way of a WorkerWindow.

// Put writes data at offset of a rank's part, and returns when that rank can see it.
func (w *Window) Put(ctx context.Context, rank, offset int, data []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if m := writable(w.parts, rank, offset, len(data)); m != nil && mapped.Put(m, offset, data) {
		order.Fence()
		return nil
	}
	return w.do(ctx, access{op: hal.OpPut, rank: rank, offset: offset, data: data})
}

// PutEvent is Put, and then raises a destination event of that rank.
func (w *Window) PutEvent(ctx context.Context, rank, offset int, data []byte, event events.EventID) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	data, raised := w.tryPutEvent(rank, offset, data, event)
	if raised {
		order.Fence()
		return nil
	}
	return w.do(ctx, access{op: hal.OpPut, rank: rank, offset: offset, data: data, raise: true, event: event})
}

// tryPutEvent returns the data that is still to be stored, if it did not get as far as the event.
func (w *Window) tryPutEvent(rank, offset int, data []byte, event events.EventID) (rest []byte, raised bool) {
	m := writable(w.parts, rank, offset, len(data))
	stored := m != nil && (len(data) == 8 && mapped.PutWord(m, offset, (*[8]byte)(data)) || mapped.Put(m, offset, data))
	if !stored {
		return data, false
	}
	if shared := w.memory.shared; shared.TryLock() {
		link := w.shared.linkTo(rank, event)
		raised = link != nil && link.TryRaise(event)
		shared.Unlock()
	}
	return nil, raised
}

// Get fills buf from offset of a rank's part.
func (w *Window) Get(ctx context.Context, rank, offset int, buf []byte) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	if m := readable(w.parts, rank, offset, len(buf)); m != nil && mapped.Get(m, offset, buf) {
		return nil
	}
	return w.do(ctx, access{op: hal.OpGet, rank: rank, offset: offset, data: buf})
}

// FetchAdd adds delta to the 64-bit word at offset, a multiple of 8, and returns its former value.
func (w *Window) FetchAdd(ctx context.Context, rank, offset int, delta uint64) (uint64, error) {
	return w.atomic(ctx, hal.OpFetchAdd, rank, offset, delta, 0)
}

// CompareSwap stores value in the 64-bit word at offset, a multiple of 8, if that
// equals expected. It returns the word's former value.
func (w *Window) CompareSwap(ctx context.Context, rank, offset int, expected, value uint64) (uint64, error) {
	return w.atomic(ctx, hal.OpCompareSwap, rank, offset, value, expected)
}

func (w *Window) atomic(ctx context.Context, op hal.Op, rank, offset int, operand, compare uint64) (uint64, error) {
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	if m := writable(w.parts, rank, offset, 8); m != nil && offset%8 == 0 {
		if old, ok := mapped.Atomic(m, op, offset, operand, compare); ok {
			return old, nil
		}
	}
	c := w.newCall(access{op: op, rank: rank, offset: offset, operand: operand, compare: compare})
	c.access.old = &c.old
	defer w.memory.shared.Start(&c.SharedRequest, c).Release()
	err := c.Wait(ctx)
	return c.old, err
}

// StartPut starts a Put. The library owns data until the request is done or a
// Flush has succeeded. Any error is the request's, and the next Flush's too.
func (w *Window) StartPut(rank, offset int, data []byte) *events.SharedRequest {
	if len(data) == 8 {
		if m := writable(w.parts, rank, offset, 8); m != nil && mapped.PutWord(m, offset, (*[8]byte)(data)) {
			return events.Succeeded()
		}
	}
	return w.startPut(rank, offset, data)
}

func (w *Window) startPut(rank, offset int, data []byte) *events.SharedRequest {
	if m := writable(w.parts, rank, offset, len(data)); m != nil && mapped.Put(m, offset, data) {
		return events.Succeeded()
	}
	return w.start(access{op: hal.OpPut, rank: rank, offset: offset, data: data})
}

// StartPutEvent starts a PutEvent, as StartPut does a Put.
func (w *Window) StartPutEvent(rank, offset int, data []byte, event events.EventID) *events.SharedRequest {
	data, raised := w.tryPutEvent(rank, offset, data, event)
	if raised {
		return events.Succeeded()
	}
	return w.start(access{op: hal.OpPut, rank: rank, offset: offset, data: data, raise: true, event: event})
}

// StartGet starts a Get, as StartPut does a Put.
func (w *Window) StartGet(rank, offset int, buf []byte) *events.SharedRequest {
	if m := readable(w.parts, rank, offset, len(buf)); m != nil && mapped.Get(m, offset, buf) {
		return events.Succeeded()
	}
	return w.start(access{op: hal.OpGet, rank: rank, offset: offset, data: buf})
}

// StartFetchAdd starts a FetchAdd, whose result goes to *old unless that is nil.
func (w *Window) StartFetchAdd(rank, offset int, delta uint64, old *uint64) *events.SharedRequest {
	return w.start(access{op: hal.OpFetchAdd, rank: rank, offset: offset, operand: delta, old: old})
}

// StartCompareSwap starts a CompareSwap, whose result goes to *old unless that is nil.
func (w *Window) StartCompareSwap(rank, offset int, expected, value uint64, old *uint64) *events.SharedRequest {
	return w.start(access{op: hal.OpCompareSwap, rank: rank, offset: offset, operand: value, compare: expected, old: old})
}

// Flush waits for the Start calls to that rank that came before it, and returns
// the first error among them. If ctx ends first, they go on.
func (w *Window) Flush(ctx context.Context, rank int) error {
	if _, err := w.part(rank); err != nil {
		return err
	}
	return w.flush(ctx, rank)
}

// FlushAll is Flush to every rank.
func (w *Window) FlushAll(ctx context.Context) error {
	if w.closed.Load() {
		return w.errClosed()
	}
	return w.flush(ctx, allRanks)
}

// StartFlush starts a Flush.
func (w *Window) StartFlush(rank int) *events.SharedRequest {
	return w.memory.shared.StartFunc(func(r *events.Request) error { return w.shared.Flush(rank, r) })
}

// StartFlushAll starts a FlushAll.
func (w *Window) StartFlushAll() *events.SharedRequest {
	return w.memory.shared.StartFunc(func(r *events.Request) error { return w.shared.FlushAll(r) })
}

func (w *Window) flush(ctx context.Context, rank int) error {
	if order.Fence(); w.unsettled.Load() == 0 {
		return nil
	}
	c := w.newCall(access{rank: rank})
	c.flush = true
	return w.memory.shared.Start(&c.SharedRequest, c).Await(ctx)
}

func (w *Window) do(ctx context.Context, a access) error {
	c := w.newCall(a)
	return w.memory.shared.Start(&c.SharedRequest, c).Await(ctx)
}

func (w *Window) start(a access) *events.SharedRequest {
	w.unsettled.Add(1)
	a.flushed = true
	c := w.newCall(a)
	return w.memory.shared.Start(&c.SharedRequest, c)
}

// call is an operation that may be handed to the Worker's holder.
type call struct {
	events.SharedRequest
	view   *WorkerWindow
	access access
	flush  bool
	old    uint64
}

var calls = sync.Pool{New: func() any { return new(call) }}

func (w *Window) newCall(a access) *call {
	c := calls.Get().(*call)
	c.view, c.access = w.shared, a
	return c
}

func (c *call) Start(_ *events.Worker, r *events.Request) error {
	if c.flush {
		return c.view.flush(c.access.rank, r)
	}
	err := c.view.start(&c.access, r)
	if err != nil && c.access.flushed {
		c.view.refused(c.access.rank, err)
	}
	return err
}

func (c *call) Recycle() {
	c.view, c.access, c.flush, c.old = nil, access{}, false, 0
	calls.Put(c)
}
