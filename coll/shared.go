package coll

import (
	"context"
	"sync"

	"github.com/doorbell/doorbell/events"
)

// Shared is a Group that any goroutine may use. Calls that overlap on one rank
// have no order, so goroutines must still agree with the other ranks on one.
type Shared struct {
	shared *events.Shared
	group  *Group
}

// Share returns the group of the Worker behind shared.
func Share(shared *events.Shared, g *Group) *Shared { return &Shared{shared, g} }

// StartBarrier returns a request that is done once every rank has entered the barrier.
func (s *Shared) StartBarrier() *events.SharedRequest { return s.start(barrier, nil, nil) }

// Allgather returns every rank's value; see Group.Allgather.
func (s *Shared) Allgather(ctx context.Context, purpose string, value []byte) (all [][]byte, err error) {
	err = s.start(purpose, value, &all).Await(ctx)
	return all, err
}

func (s *Shared) start(purpose string, value []byte, all *[][]byte) *events.SharedRequest {
	c := calls.Get().(*call)
	c.op = operation{group: s.group, purpose: purpose, value: value, all: all}
	return s.shared.Start(&c.SharedRequest, c)
}

type call struct {
	events.SharedRequest
	op operation
}

var calls = sync.Pool{New: func() any { return new(call) }}

func (c *call) Start(_ *events.Worker, r *events.Request) error {
	return c.op.group.Allgather(c.op.purpose, c.op.value, c.op.all, r)
}

func (c *call) Recycle() {
	c.op = operation{}
	calls.Put(c)
}
