package doorbell

import (
	"errors"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/queue"
)

// Worker is an endpoint that belongs to one goroutine; see events.Worker. Pass it
// to the On of a window or a remote region to use those with it.
type Worker struct {
	*events.Worker
	mux   *am.Mux
	group *coll.Group
}

// NewWorker creates a Worker. A rank's Workers are numbered from 1 in order of
// creation; number 0 serves the Shared API.
func (j *Job) NewWorker() (*Worker, error) {
	inner, err := j.node.NewWorker()
	if err != nil {
		return nil, err
	}
	w := &Worker{Worker: inner, mux: am.New(inner)}
	if w.group, err = coll.New(w.mux); err != nil {
		return nil, errors.Join(err, inner.Close())
	}
	return w, nil
}

// Barrier ends r once the Worker of this number on every rank has called it.
func (w *Worker) Barrier(r *events.Request) error { return w.group.Barrier(r) }

// NewQueue creates a queue on this Worker, which any endpoint can open by its name.
func (w *Worker) NewQueue(name string, config queue.Config) (*queue.WorkerQueue, error) {
	return queue.NewOnWorker(w.mux, name, config)
}

// OpenQueue returns a sender at once. The request, which may be nil, ends when
// the queue has answered; the sender fails if it is not created within 10 s.
func (w *Worker) OpenQueue(at events.Endpoint, name string, r *events.Request) (*queue.WorkerSender, error) {
	return queue.OpenOnWorker(w.mux, at, name, r)
}
