package dma

import "sync/atomic"

// HoldLock takes the lock on an offset of this rank's part in the name of a rank, as
// one that is stopped in mid-accumulate has, and returns what gives it back.
func (w *Window) HoldLock(offset, rank int) (release func()) {
	word := w.local.service.guard.Load().lockOf(offset)
	for lock(word, holderOf(rank)) != 0 {
	}
	return func() { atomic.StoreUint64(word, 0) }
}

// Withdraw withdraws this rank's part, so that closing its job waits for nobody.
func (w *Window) Withdraw() error { return w.local.Withdraw() }
