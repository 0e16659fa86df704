package soak_test

import (
	"bytes"
	"context"
	"errors"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// newRegion returns zeroed memory that is allocated, or else registered.
func newRegion(p *doorbell.Process, size int, allocated bool) *dma.Region {
	if allocated {
		return Must(p.Alloc(size, doorbell.ReadWrite))
	}
	return Must(p.Register(make([]byte, size), doorbell.ReadWrite))
}

// withdraw has one member take a region back while the others put one draft after another into their parts of it.
// A part must then hold its last draft that succeeded, or bytes of the next, and never change again.
func (e *epoch) withdraw() error {
	n, me := len(e.members), e.group.Rank()
	owner, allocated, first, size := e.plan.IntN(n), e.plan.IntN(2) == 0, e.plan.IntN(starts/2), 8+upTo(e.plan, 256<<10)
	draft := func(member int, number int64) []byte { return text{first + member + ranks*int(number), size}.bytes() }

	var region *dma.Region
	var key []byte
	if me == owner {
		region = newRegion(&e.Process, n*size, allocated)
		e.held, key = append(e.held, region), Must(region.Key())
	}
	key, err := e.announce(owner, key)
	if err != nil {
		return err
	}
	remote, err := e.Import(e.toward[e.members[owner]], key)
	if err != nil {
		return err
	}
	e.held = append(e.held, remote)
	memory := e.api.Memory(remote)
	put := func(number int64) error {
		data := bytes.Clone(draft(me, number))
		return e.returned.take(data, memory.Put(context.Background(), me*size, data))
	}
	if err = put(0); err != nil {
		return err
	} else if err = e.barrier(); err != nil {
		return err
	}

	var kept []byte
	landed := make([]int64, n) // by member, the number of its last draft that succeeded
	if me == owner {
		OK(region.Withdraw())
		kept = bytes.Clone(region.Bytes())
	}
	for me != owner && err == nil && landed[me] < int64(e.Run) {
		if err = put(landed[me] + 1); err == nil {
			landed[me]++
		}
	}
	if err != nil && !errors.Is(err, doorbell.ErrKey) {
		return err
	} else if err = e.group.Start(coll.Allreduce(landed, landed, coll.Max)).Wait(e.everyone); err != nil {
		return err
	} else if err = e.knock(memory, me*size, size); err != nil {
		return err
	} else if err = e.barrier(); err != nil {
		return err
	}
	if me == owner {
		same(region.Bytes(), kept, "lane %d: a region changed after its withdrawal", e.number)
		for member, number := range landed {
			part, want := kept[member*size:][:size], bytes.Clone(draft(member, number))
			admit(want, part, draft(member, number+1))
			same(part, want, "lane %d: a withdrawn region, after put %d of rank %d", e.number, number, e.members[member])
		}
	}
	e.release()
	return e.counted("withdrawal", nil)
}

// announce returns a member's value on all.
func (e *epoch) announce(root int, value []byte) ([]byte, error) {
	size := []int{len(value)}
	if err := e.group.Start(coll.Broadcast(size, root)).Wait(e.everyone); err != nil {
		return nil, err
	}
	value = append(value, make([]byte, size[0]-len(value))...)
	return value, e.group.Start(coll.Broadcast(value, root)).Wait(e.everyone)
}

// knock tries memory that has been withdrawn, which must refuse.
func (e *epoch) knock(memory either.Memory, at, size int) (err error) {
	ctx, buf := context.Background(), blank(size)
	switch e.rng.IntN(3) {
	case 0:
		err = memory.Put(ctx, at, buf)
	case 1:
		err = memory.Get(ctx, at, buf)
	case 2:
		_, err = memory.FetchAdd(ctx, 0, 1)
	}
	Expect(e.returned.take(buf, err) != nil, "lane %d: a region that was withdrawn is still in reach", e.number)
	if errors.Is(err, doorbell.ErrKey) {
		return nil
	}
	return err
}
