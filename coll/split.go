package coll

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
)

// MaxValue bounds what one rank gives to Values.
const MaxValue = 1 << 20

// Values ends r once *all holds every rank's value, which may differ in size. The
// purpose names the caller in a few words, so that ranks which disagree get an error.
func (g *WorkerGroup) Values(purpose string, value []byte, all *[][]byte, r *events.Request) error {
	g.engine.worker.Enter()
	defer g.engine.worker.Leave()
	switch {
	case len(value) > MaxValue:
		return g.refuse(fmt.Errorf("%w: a value of %d bytes, limit %d", hal.ErrTooLarge, len(value), MaxValue))
	case all == nil || len(purpose) > 100:
		return g.refuse(fmt.Errorf("%w: Values needs a slice to fill, and a purpose of up to 100 bytes", hal.ErrInvalid))
	}
	op := g.newOperation()
	op.kind, op.purpose = kindValues, purpose
	op.custom = func(p *plan) {
		g.share([]uint64{uint64(len(value))}, func(sizes []uint64) {
			starts := make([]int, g.size+1)
			for i, size := range sizes {
				starts[i+1] = starts[i] + int(min(size, MaxValue))
			}
			buf, values := make([]byte, starts[g.size]), make([][]byte, g.size)
			for i := range values {
				values[i] = buf[starts[i]:starts[i+1]:starts[i+1]]
			}
			copy(values[g.me], value)
			p.bruckAllgather(&g.team, buf, func(i int) int { return starts[i] })
			p.then(func() { *all = values })
		})
	}
	return g.start(op, r)
}

// share plans an allgather of some words, and then f.
func (g *WorkerGroup) share(mine []uint64, f func(all []uint64)) {
	n := 8 * len(mine)
	buf := g.temp(n * g.size)
	_, _ = binary.Encode(buf[g.me*n:], binary.LittleEndian, mine) // it fits
	g.bruckAllgather(&g.team, buf, func(i int) int { return i * n })
	g.then(func() {
		all := make([]uint64, len(mine)*g.size)
		_, _ = binary.Decode(buf, binary.LittleEndian, all)
		f(all)
	})
}

// Split ends r once *part is the group of the ranks that gave this colour, in the order of
// their keys and then of their ranks here. For a negative colour it is nil. It is collective.
func (g *WorkerGroup) Split(colour, key int, part **WorkerGroup, r *events.Request) error {
	e := g.engine
	e.worker.Enter()
	defer e.worker.Leave()
	if part == nil {
		return g.refuse(fmt.Errorf("%w: Split needs a group to set", hal.ErrInvalid))
	}
	var made *WorkerGroup
	op := g.newOperation()
	op.kind = kindSplit
	op.custom = func(p *plan) {
		g.share([]uint64{uint64(colour), uint64(key), e.newID()}, func(all []uint64) {
			var members []int
			for i := 0; i < g.size && colour >= 0; i++ {
				if int(all[3*i]) == colour {
					members = append(members, i)
				}
			}
			slices.SortStableFunc(members, func(a, b int) int { return cmp.Compare(int(all[3*a+1]), int(all[3*b+1])) })
			if me := slices.Index(members, g.me); me >= 0 {
				id := all[3*members[0]+2]
				for i, member := range members {
					members[i] = g.at(member)
				}
				made = e.newGroup(id, team{ranks: members, size: len(members), me: me, standIn: -1})
			}
			g.barrier() // so that no message comes for a group that is not yet known
			p.then(func() { *part = made })
		})
	}
	op.undo = func() {
		if made != nil {
			made.fail(g.err)
			delete(e.groups, made.header.group)
		}
	}
	return g.start(op, r)
}
