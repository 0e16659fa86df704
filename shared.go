package doorbell

import (
	"context"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/queue"
	"github.com/doorbell/doorbell/tag"
)

// World returns the group of all ranks, which runs the collectives of package coll.
func (j *Job) World() *coll.Group { return j.world }

// Tags returns a context of tagged messages. Every number names one.
func (j *Job) Tags(context uint32) *tag.Context { return tag.Share(j.shared, j.tags.Context(context)) }

// Messages returns the active messages of the Shared API.
func (j *Job) Messages() *am.Shared { return j.active }

// Sync returns the fences, notifications and mutexes of the Shared API.
func (j *Job) Sync() *dma.Sync { return j.memory.Sync() }

// Barrier returns once every rank has called it. It is collective: all ranks make
// their collective calls in one order, and one that fails or is cancelled makes
// all later ones fail with ErrBroken. It does not flush.
func (j *Job) Barrier(ctx context.Context) error { return j.world.Barrier(ctx) }

// StartBarrier starts a Barrier.
func (j *Job) StartBarrier() *events.SharedRequest { return j.world.Start(coll.Call{}) }

// Allgather returns every rank's value, of up to 1 MiB, such as the key of a
// region. It is collective.
func (j *Job) Allgather(ctx context.Context, value []byte) ([][]byte, error) {
	return j.world.Values(ctx, "Allgather", value)
}

// NewWindow returns zeroed memory that every rank can reach, of which this rank
// holds size bytes. It is collective.
func (j *Job) NewWindow(ctx context.Context, size int) (*dma.Window, error) {
	return j.NewWindowWith(ctx, size, ReadWrite)
}

// NewWindowWith is NewWindow with another access to this rank's part, such as DeviceAtomics.
func (j *Job) NewWindowWith(ctx context.Context, size int, access hal.Access) (*dma.Window, error) {
	return j.memory.NewWindow(ctx, j.world, size, access)
}

// Alloc returns a region of zeroed memory, of the kind that moves fastest.
func (j *Job) Alloc(size int, access hal.Access) (*dma.Region, error) {
	return j.memory.Alloc(size, access)
}

// Register makes a region of any slice.
func (j *Job) Register(buf []byte, access hal.Access) (*dma.Region, error) {
	return j.memory.Register(buf, access)
}

// Import opens the region, of any rank, that key names.
func (j *Job) Import(ctx context.Context, key []byte) (*dma.Remote, error) {
	return j.memory.Import(ctx, key)
}

// NewEvent returns a destination event that fires once n puts have named it.
func (j *Job) NewEvent(n int) (*events.SharedEvent, error) { return j.shared.NewEvent(n) }

// NewQueue creates a queue on this rank, which any rank can open by its name.
func (j *Job) NewQueue(name string, config queue.Config) (*queue.Queue, error) {
	return queue.New(j.shared, j.mux, name, config)
}

// OpenQueue returns a sender to a queue that the rank made with Job.NewQueue. It
// waits up to 10 s for the queue to be created.
func (j *Job) OpenQueue(ctx context.Context, rank int, name string) (*queue.Sender, error) {
	return j.OpenQueueAt(ctx, events.Endpoint{Rank: rank}, name)
}

// OpenQueueAt is OpenQueue for the queue of any Worker.
func (j *Job) OpenQueueAt(ctx context.Context, at events.Endpoint, name string) (*queue.Sender, error) {
	return queue.Open(ctx, j.shared, j.mux, at, name)
}

// Advance makes progress for the Shared API unless that is busy. No program has
// to call it; it lets events.Advance take the Job beside Workers.
func (j *Job) Advance() int { return j.shared.Advance() }
