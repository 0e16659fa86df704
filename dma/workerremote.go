package dma

import "github.com/doorbell/doorbell/events"

// WorkerRemote is a peer's region as one Worker uses it. Each of its methods is
// that of [WorkerWindow] without the rank.
type WorkerRemote struct {
	v  *WorkerWindow
	at int
}

// Put is WorkerWindow.Put.
func (w WorkerRemote) Put(offset int, data []byte, r *events.Request) error {
	return w.v.Put(w.at, offset, data, r)
}

// PutEvent is WorkerWindow.PutEvent.
func (w WorkerRemote) PutEvent(offset int, data []byte, event events.EventID, r *events.Request) error {
	return w.v.PutEvent(w.at, offset, data, event, r)
}

// Get is WorkerWindow.Get.
func (w WorkerRemote) Get(offset int, buf []byte, r *events.Request) error {
	return w.v.Get(w.at, offset, buf, r)
}

// FetchAdd is WorkerWindow.FetchAdd.
func (w WorkerRemote) FetchAdd(offset int, delta uint64, old *uint64, r *events.Request) error {
	return w.v.FetchAdd(w.at, offset, delta, old, r)
}

// CompareSwap is WorkerWindow.CompareSwap.
func (w WorkerRemote) CompareSwap(offset int, expected, value uint64, old *uint64, r *events.Request) error {
	return w.v.CompareSwap(w.at, offset, expected, value, old, r)
}

// Atomic is WorkerWindow.Atomic.
func (w WorkerRemote) Atomic(offset int, a Atomic, old *uint64, r *events.Request) error {
	return w.v.Atomic(w.at, offset, a, old, r)
}

// Start is WorkerWindow.Start.
func (w WorkerRemote) Start(t *Transfer, r *events.Request) error { return w.v.Start(w.at, t, r) }

// Flush is WorkerWindow.Flush.
func (w WorkerRemote) Flush(r *events.Request) error { return w.v.Flush(w.at, r) }
