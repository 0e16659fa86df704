package doorbell

import (
	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/queue"
	"github.com/doorbell/doorbell/tag"
)

// Worker is an endpoint that belongs to one goroutine; see events.Worker. Pass it
// to the On of a window or a remote region to use those with it.
type Worker struct {
	*events.Worker
	mux      *am.Mux
	messages *am.Handlers
	tags     *tag.Engine
	world    *coll.Engine
	sync     *dma.WorkerSync
}

// NewWorker creates a Worker. A rank's Workers are numbered from 1 in order of
// creation; number 0 serves the Shared API.
func (p *Process) NewWorker() (*Worker, error) {
	w, err := p.newWorker()
	if err == nil {
		p.memory.Add(w.sync)
	}
	return w, err
}

func (p *Process) newWorker() (*Worker, error) {
	inner, err := p.node.NewWorker()
	if err != nil {
		return nil, err
	}
	mux := am.New(inner)
	return &Worker{inner, mux, am.NewHandlers(mux, "handlers"), tag.NewEngine(mux), coll.NewEngine(mux), dma.NewWorkerSync(mux)}, nil
}

// World returns the group of the Workers of this number on all ranks. In a service it holds this one alone.
func (w *Worker) World() *coll.WorkerGroup { return w.world.World() }

// Survivors is Job.Survivors for the Workers of this number. *group is set when r is done.
func (w *Worker) Survivors(group **coll.WorkerGroup, r *events.Request) error {
	return w.world.Survivors(group, r)
}

// Tags returns a context of tagged messages. Every number names one.
func (w *Worker) Tags(context uint32) *tag.WorkerContext { return w.tags.Context(context) }

// Messages returns this Worker's active messages.
func (w *Worker) Messages() *am.Handlers { return w.messages }

// Sync returns this Worker's fences, notifications and mutexes.
func (w *Worker) Sync() *dma.WorkerSync { return w.sync }

// Barrier ends r once the Worker of this number on every rank has called it.
func (w *Worker) Barrier(r *events.Request) error { return w.World().Barrier(r) }

// NewQueue creates a queue on this Worker, which any endpoint can open by its name.
func (w *Worker) NewQueue(name string, config queue.Config) (*queue.WorkerQueue, error) {
	return queue.NewOnWorker(w.mux, name, config)
}

// OpenQueue returns a sender at once. The request, which may be nil, ends when
// the queue has answered; the sender fails if it is not created within 10 s.
func (w *Worker) OpenQueue(at events.Endpoint, name string, r *events.Request) (*queue.WorkerSender, error) {
	return queue.OpenOnWorker(w.mux, at, name, r)
}
