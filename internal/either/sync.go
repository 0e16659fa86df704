package either

import (
	"context"

	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
)

// Sync is fences, notifications and mutexes.
type Sync interface {
	Fence(rank int) Pending
	FenceAll() Pending
	Notify(rank int) Pending
	Notified(rank int) uint64
	WaitNotified(rank int, count uint64) Pending
	Mutex(rank int, id uint64) Mutex
}

// Mutex is a mutex on some rank.
type Mutex interface {
	Lock() Pending
	Recover(ctx context.Context) error
	Unlock() Pending
}

func (s shared) Sync() Sync  { return sharedSync{s.Job.Sync()} }
func (w *worker) Sync() Sync { return workerSync{w.Worker.Sync(), w} }

type sharedSync struct{ *dma.Sync }

func (s sharedSync) Fence(rank int) Pending          { return sharedPending{s.StartFence(rank)} }
func (s sharedSync) FenceAll() Pending               { return sharedPending{s.StartFenceAll()} }
func (s sharedSync) Notify(rank int) Pending         { return sharedPending{s.StartNotify(rank)} }
func (s sharedSync) Mutex(rank int, id uint64) Mutex { return sharedMutex{s.Sync.Mutex(rank, id)} }

func (s sharedSync) WaitNotified(rank int, count uint64) Pending {
	return sharedPending{s.StartWaitNotified(rank, count)}
}

type sharedMutex struct{ *dma.Mutex }

func (m sharedMutex) Lock() Pending   { return sharedPending{m.StartLock()} }
func (m sharedMutex) Unlock() Pending { return sharedPending{m.StartUnlock()} }

type workerSync struct {
	*dma.WorkerSync
	w *worker
}

func (s workerSync) Fence(rank int) Pending {
	return s.w.start(func(r *events.Request) error { return s.WorkerSync.Fence(rank, r) })
}

func (s workerSync) FenceAll() Pending { return s.w.start(s.WorkerSync.FenceAll) }

func (s workerSync) Notify(rank int) Pending {
	return s.w.start(func(r *events.Request) error { return s.WorkerSync.Notify(rank, r) })
}

func (s workerSync) WaitNotified(rank int, count uint64) Pending {
	return s.w.start(func(r *events.Request) error { return s.WorkerSync.WaitNotified(rank, count, r) })
}

func (s workerSync) Mutex(rank int, id uint64) Mutex {
	return workerMutex{s.WorkerSync.Mutex(rank, id), s.w}
}

type workerMutex struct {
	start *dma.WorkerMutex
	w     *worker
}

func (m workerMutex) Lock() Pending                     { return m.w.start(m.start.Lock) }
func (m workerMutex) Unlock() Pending                   { return m.w.start(m.start.Unlock) }
func (m workerMutex) Recover(ctx context.Context) error { return m.w.start(m.start.Recover).Wait(ctx) }
