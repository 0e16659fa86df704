package either

import (
	"context"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/queue"
)

type worker struct {
	*doorbell.Worker
	request events.Request
	old     uint64
}

// wait finishes the call that returned err.
func (w *worker) wait(ctx context.Context, err error) error {
	if err != nil {
		return err
	}
	return w.Wait(ctx, &w.request)
}

func (w *worker) Barrier(ctx context.Context) error { return w.wait(ctx, w.Worker.Barrier(&w.request)) }
func (w *worker) NewEvent(n int) (Event, error)     { return w.Worker.NewEvent(n) }

func (w *worker) Memory(r *dma.Remote) Memory { return workerMemory{w, r.On(w)} }

func (w *worker) NewQueue(name string, config queue.Config) (Queue, error) {
	q, err := w.Worker.NewQueue(name, config)
	return workerQueue{q}, err
}

func (w *worker) OpenQueue(ctx context.Context, at events.Endpoint, name string) (Sender, error) {
	s, err := w.Worker.OpenQueue(at, name, &w.request)
	return s, w.wait(ctx, err)
}

type workerQueue struct{ *queue.WorkerQueue }

func (q workerQueue) Recv(ctx context.Context, buf []byte) (queue.Message, error) {
	m, err := q.WorkerQueue.Recv(ctx)
	m.Data = append(buf[:0], m.Data...)
	return m, err
}

type workerMemory struct {
	w     *worker
	start dma.WorkerRemote
}

func (m workerMemory) Put(ctx context.Context, offset int, data []byte) error {
	return m.w.wait(ctx, m.start.Put(offset, data, &m.w.request))
}

func (m workerMemory) PutEvent(ctx context.Context, offset int, data []byte, event events.EventID) error {
	return m.w.wait(ctx, m.start.PutEvent(offset, data, event, &m.w.request))
}

func (m workerMemory) Get(ctx context.Context, offset int, buf []byte) error {
	return m.w.wait(ctx, m.start.Get(offset, buf, &m.w.request))
}

func (m workerMemory) FetchAdd(ctx context.Context, offset int, delta uint64) (uint64, error) {
	err := m.w.wait(ctx, m.start.FetchAdd(offset, delta, &m.w.old, &m.w.request))
	return m.w.old, err
}

func (m workerMemory) CompareSwap(ctx context.Context, offset int, expected, value uint64) (uint64, error) {
	err := m.w.wait(ctx, m.start.CompareSwap(offset, expected, value, &m.w.old, &m.w.request))
	return m.w.old, err
}

func (m workerMemory) Atomic(ctx context.Context, offset int, a dma.Atomic) (uint64, error) {
	err := m.w.wait(ctx, m.start.Atomic(offset, a, &m.w.old, &m.w.request))
	return m.w.old, err
}

func (m workerMemory) Do(ctx context.Context, t *dma.Transfer) error {
	return m.w.wait(ctx, m.start.Start(t, &m.w.request))
}

func (m workerMemory) Start(t *dma.Transfer) Pending {
	return m.w.start(func(r *events.Request) error { return m.start.Start(t, r) })
}

func (m workerMemory) PostAtomic(offset int, a dma.Atomic) error {
	return m.start.Atomic(offset, a, nil, nil)
}

func (m workerMemory) PostPut(offset int, data []byte) error { return m.start.Put(offset, data, nil) }
func (m workerMemory) PostGet(offset int, buf []byte) error  { return m.start.Get(offset, buf, nil) }

func (m workerMemory) Flush(ctx context.Context) error {
	return m.w.wait(ctx, m.start.Flush(&m.w.request))
}
