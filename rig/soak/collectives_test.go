package soak_test

import (
	"slices"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
)

// collective runs one. Every member knows all members' inputs, and works its own result out.
func (e *epoch) collective() error {
	n, me, root := len(e.members), e.group.Rank(), e.plan.IntN(len(e.members))
	block, first := upTo(e.plan, largest/16/ranks), e.plan.IntN(starts/8-ranks)
	input := func(rank int) []int64 { return numbers(text{8 * (first + rank), 8 * n * block}.bytes()) }
	part := func(all []int64, rank int) []int64 { return all[rank*block:][:block] }
	gathered := func(which int) (all []int64) {
		for rank := range n {
			all = append(all, part(input(rank), which)...)
		}
		return all
	}
	op, combine := coll.Sum, func(x, y int64) int64 { return x + y }
	if e.plan.IntN(2) == 0 {
		op, combine = coll.Min, func(x, y int64) int64 { return min(x, y) }
	}
	reduced := func() []int64 {
		all := slices.Clone(input(0))
		for rank := 1; rank < n; rank++ {
			for i, y := range input(rank) {
				all[i] = combine(all[i], y)
			}
		}
		return all
	}

	var call coll.Call
	var want []int64
	src, dst := slices.Clone(input(me)), make([]int64, n*block)
	kind := coll.KindBroadcast + coll.Kind(e.plan.IntN(8))
	switch kind {
	case coll.KindBroadcast:
		call, dst, want = coll.Broadcast(src, root), src, input(root)
	case coll.KindScatter:
		call, want = coll.Scatter(dst[:block], src, root), part(input(root), me)
	case coll.KindGather:
		call, want = coll.Gather(dst, src[:block], root), gathered(0)
	case coll.KindReduce:
		call, want = coll.Reduce(dst, src, op, root), reduced()
	case coll.KindAllreduce:
		call, want = coll.Allreduce(dst, src, op), reduced()
	case coll.KindReduceScatter:
		call, want = coll.ReduceScatter(dst[:block], src, op), part(reduced(), me)
	case coll.KindAllgather:
		call, want = coll.Allgather(dst, src[:block]), gathered(0)
	case coll.KindAlltoall:
		call, want = coll.Alltoall(dst, src), gathered(me)
	}
	if me != root && (kind == coll.KindGather || kind == coll.KindReduce) {
		want = nil
	}

	var err error
	if p := e.group.Start(call); e.rash(40) {
		err = e.hurry(e.everyone, p.Wait)
	} else {
		err = p.Wait(e.everyone)
	}
	if err == nil {
		same(doorbell.AsBytes(dst[:len(want)]), doorbell.AsBytes(want), "lane %d: %v among %v", e.number, kind, e.members)
		e.count("collective", 1)
	}
	return e.returned.take(doorbell.AsBytes(src), e.returned.take(doorbell.AsBytes(dst), err))
}
