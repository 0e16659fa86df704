package dma

import (
	"context"
	"slices"

	"github.com/doorbell/doorbell/events"
)

// Remote is a peer's region. It is a window of one part, and each of its methods
// is that of [Window] without the rank.
type Remote struct{ w *Window }

// Import opens the region that key names. A key that is stale fails here or on first use.
func (m *Memory) Import(ctx context.Context, key []byte) (*Remote, error) {
	w := &Window{parts: make([]part, 1), memory: m}
	if err := m.decodeKey(slices.Clone(key), &w.parts[0]); err != nil {
		return nil, err
	}
	if err := m.open(w); err != nil {
		return nil, err
	}
	if _, err := w.parts[0].wait(ctx, m); err != nil {
		w.release()
		return nil, err
	}
	return &Remote{w}, nil
}

// Rank returns the region's owner.
func (r *Remote) Rank() int { return r.w.parts[0].rank }

// Size returns the region's size.
func (r *Remote) Size() int { return r.w.parts[0].size }

// Slice is Window.Slice. The slice of a read-only region must not be written.
func (r *Remote) Slice(ctx context.Context) ([]byte, error) { return r.w.Slice(ctx, 0) }

// Put is Window.Put.
func (r *Remote) Put(ctx context.Context, offset int, data []byte) error {
	return r.w.Put(ctx, 0, offset, data)
}

// PutEvent is Window.PutEvent.
func (r *Remote) PutEvent(ctx context.Context, offset int, data []byte, event events.EventID) error {
	return r.w.PutEvent(ctx, 0, offset, data, event)
}

// Get is Window.Get.
func (r *Remote) Get(ctx context.Context, offset int, buf []byte) error {
	return r.w.Get(ctx, 0, offset, buf)
}

// FetchAdd is Window.FetchAdd.
func (r *Remote) FetchAdd(ctx context.Context, offset int, delta uint64) (uint64, error) {
	return r.w.FetchAdd(ctx, 0, offset, delta)
}

// CompareSwap is Window.CompareSwap.
func (r *Remote) CompareSwap(ctx context.Context, offset int, expected, value uint64) (uint64, error) {
	return r.w.CompareSwap(ctx, 0, offset, expected, value)
}

// StartPut is Window.StartPut.
func (r *Remote) StartPut(offset int, data []byte) *events.SharedRequest {
	return r.w.StartPut(0, offset, data)
}

// StartPutEvent is Window.StartPutEvent.
func (r *Remote) StartPutEvent(offset int, data []byte, event events.EventID) *events.SharedRequest {
	return r.w.StartPutEvent(0, offset, data, event)
}

// StartGet is Window.StartGet.
func (r *Remote) StartGet(offset int, buf []byte) *events.SharedRequest {
	return r.w.StartGet(0, offset, buf)
}

// StartFetchAdd is Window.StartFetchAdd.
func (r *Remote) StartFetchAdd(offset int, delta uint64, old *uint64) *events.SharedRequest {
	return r.w.StartFetchAdd(0, offset, delta, old)
}

// StartCompareSwap is Window.StartCompareSwap.
func (r *Remote) StartCompareSwap(offset int, expected, value uint64, old *uint64) *events.SharedRequest {
	return r.w.StartCompareSwap(0, offset, expected, value, old)
}

// Flush is Window.Flush.
func (r *Remote) Flush(ctx context.Context) error { return r.w.Flush(ctx, 0) }

// StartFlush is Window.StartFlush.
func (r *Remote) StartFlush() *events.SharedRequest { return r.w.StartFlush(0) }

// Close ends the import, and cancels the Start calls that are under way.
func (r *Remote) Close() error {
	r.w.release()
	return nil
}

// On returns the region as that Worker uses it.
func (r *Remote) On(worker *events.Worker) WorkerRemote { return WorkerRemote{r.w.On(worker)} }

// WorkerRemote is a peer's region as one Worker uses it. Each of its methods is
// that of [WorkerWindow] without the rank.
type WorkerRemote struct{ v *WorkerWindow }

// Put is WorkerWindow.Put.
func (r WorkerRemote) Put(offset int, data []byte, req *events.Request) error {
	return r.v.Put(0, offset, data, req)
}

// PutEvent is WorkerWindow.PutEvent.
func (r WorkerRemote) PutEvent(offset int, data []byte, event events.EventID, req *events.Request) error {
	return r.v.PutEvent(0, offset, data, event, req)
}

// Get is WorkerWindow.Get.
func (r WorkerRemote) Get(offset int, buf []byte, req *events.Request) error {
	return r.v.Get(0, offset, buf, req)
}

// FetchAdd is WorkerWindow.FetchAdd.
func (r WorkerRemote) FetchAdd(offset int, delta uint64, old *uint64, req *events.Request) error {
	return r.v.FetchAdd(0, offset, delta, old, req)
}

// CompareSwap is WorkerWindow.CompareSwap.
func (r WorkerRemote) CompareSwap(offset int, expected, value uint64, old *uint64, req *events.Request) error {
	return r.v.CompareSwap(0, offset, expected, value, old, req)
}

// Flush is WorkerWindow.Flush.
func (r WorkerRemote) Flush(req *events.Request) error { return r.v.Flush(0, req) }
