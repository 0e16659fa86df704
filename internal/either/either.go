// Package either puts the Shared API and a Worker behind one blocking interface,
// so that a check or a test is written once and runs through both.
package either

import (
	"context"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/queue"
)

// The names of the two APIs.
const (
	Shared = "shared"
	Worker = "worker"
)

// API is one endpoint, used from one goroutine.
type API interface {
	Endpoint() events.Endpoint
	Barrier(ctx context.Context) error
	Memory(r *dma.Remote) Memory
	NewEvent(n int) (Event, error)
	NewQueue(name string, config queue.Config) (Queue, error)
	OpenQueue(ctx context.Context, at events.Endpoint, name string) (Sender, error)
	Tags(context uint32) Tags
	Messages() Messages
	World() Group
	Survivors(ctx context.Context) (Group, error)
	Sync() Sync
}

// Memory is one region of a peer. The Post calls only start their work, for Flush to finish.
type Memory interface {
	Put(ctx context.Context, offset int, data []byte) error
	PutEvent(ctx context.Context, offset int, data []byte, event events.EventID) error
	Get(ctx context.Context, offset int, buf []byte) error
	FetchAdd(ctx context.Context, offset int, delta uint64) (uint64, error)
	CompareSwap(ctx context.Context, offset int, expected, value uint64) (uint64, error)
	Atomic(ctx context.Context, offset int, a dma.Atomic) (uint64, error)
	Do(ctx context.Context, t *dma.Transfer) error
	Start(t *dma.Transfer) Pending
	PostAtomic(offset int, a dma.Atomic) error
	PostPut(offset int, data []byte) error
	PostGet(offset int, buf []byte) error
	Flush(ctx context.Context) error
}

// Event is a destination event.
type Event interface {
	ID() events.EventID
	Count() uint64
	Test() bool
	Wait(ctx context.Context) error
	Rearm(n uint64)
	Close() error
}

// Queue is the receiving end of a queue. The caller owns the data that it gets.
type Queue interface {
	Recv(ctx context.Context, buf []byte) (queue.Message, error)
	Close() error
}

// Sender sends to a queue.
type Sender interface {
	Send(ctx context.Context, data []byte) error
	TrySend(data []byte) error
	Close() error
}

// New returns the job's Shared API, or a new Worker, by name.
func New(job *doorbell.Job, name string) (API, error) {
	if name == Shared {
		return shared{job}, nil
	}
	w, err := job.NewWorker()
	return Of(w), err
}

// Of returns the API of a Worker that the caller has made.
func Of(w *doorbell.Worker) API { return &worker{Worker: w} }

type shared struct{ *doorbell.Job }

func (s shared) Endpoint() events.Endpoint     { return events.Endpoint{Rank: s.Rank()} }
func (shared) Memory(r *dma.Remote) Memory     { return sharedRemote{r} }
func (s shared) NewEvent(n int) (Event, error) { return s.Job.NewEvent(n) }

func (s shared) NewQueue(name string, config queue.Config) (Queue, error) {
	return s.Job.NewQueue(name, config)
}

func (s shared) OpenQueue(ctx context.Context, at events.Endpoint, name string) (Sender, error) {
	return s.OpenQueueAt(ctx, at, name)
}

type sharedRemote struct{ *dma.Remote }

func (r sharedRemote) Start(t *dma.Transfer) Pending { return sharedPending{r.Remote.Start(t)} }

func (r sharedRemote) PostAtomic(offset int, a dma.Atomic) error {
	r.StartAtomic(offset, a, nil).Release()
	return nil
}

func (r sharedRemote) PostPut(offset int, data []byte) error {
	r.StartPut(offset, data).Release()
	return nil
}
func (r sharedRemote) PostGet(offset int, buf []byte) error {
	r.StartGet(offset, buf).Release()
	return nil
}
