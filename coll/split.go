package coll

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
)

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
