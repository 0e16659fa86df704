package soak_test

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// recipe is a collective with all members' inputs, from which each works its own result out.
type recipe struct {
	Kind               coll.Kind
	Root, Block, First int64
	Min                bool
}

// share is one member's part in a recipe.
type share struct {
	recipe
	call           coll.Call
	src, dst, want []int64
}

func newRecipe(plan *rand.Rand, kind coll.Kind, size, block int) recipe {
	return recipe{kind, plan.Int64N(int64(size)), int64(upTo(plan, block)), plan.Int64N(starts/8 - ranks), plan.IntN(2) == 0}
}

func (r recipe) shareOf(me, n int) *share {
	root, block := int(r.Root), int(r.Block)
	input := func(rank int) []int64 { return numbers(text{8 * (int(r.First) + rank), 8 * n * block}.bytes()) }
	part := func(all []int64, rank int) []int64 { return all[rank*block:][:block] }
	gathered := func(which int) (all []int64) {
		for rank := range n {
			all = append(all, part(input(rank), which)...)
		}
		return all
	}
	op, combine := coll.Sum, func(x, y int64) int64 { return x + y }
	if r.Min {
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

	var call coll.Call // a barrier
	var want []int64
	src, dst := slices.Clone(input(me)), make([]int64, n*block)
	switch r.Kind {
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
	if me != root && (r.Kind == coll.KindGather || r.Kind == coll.KindReduce) {
		want = nil
	}
	return &share{r, call, src, dst, want}
}

// check takes the buffers back from a call that has ended with err, which it returns.
func (s *share) check(q *quarantine, err error, where string) error {
	if err == nil {
		same(doorbell.AsBytes(s.dst[:len(s.want)]), doorbell.AsBytes(s.want), "%s: %+v", where, s.recipe)
	}
	return q.take(doorbell.AsBytes(s.src), q.take(doorbell.AsBytes(s.dst), err))
}

// team is a group, with a plan that its members alone follow.
type team struct {
	*epoch
	group either.Group
	plan  *rand.Rand
	name  string
}

// collective runs one of any kind and size.
func (t *team) collective() error {
	n := t.group.Size()
	s := newRecipe(t.plan, coll.KindBroadcast+coll.Kind(t.plan.IntN(8)), n, largest/16/ranks).shareOf(t.group.Rank(), n)
	return t.counted("collective", s.check(&t.returned, t.risk(t.everyone, 40, t.group.Start(s.call).Wait), t.name))
}

// series runs enough small calls for a group on one host to get a board, and some that are just too
// large for that. None may end on a member before it has begun on all.
func (t *team) series() (err error) {
	kinds := []coll.Kind{coll.KindBarrier, coll.KindAllreduce, coll.KindBroadcast}
	if t.plan.IntN(2) == 0 {
		kinds = kinds[t.plan.IntN(len(kinds)):][:1]
	}
	n, calls, depth := t.group.Size(), 24+upTo(t.plan, t.Run), 1+t.rng.IntN(2)*t.rng.IntN(4)
	shares, pending := make([]*share, calls), make([]either.Pending, calls)
	for i := range shares {
		shares[i] = newRecipe(t.plan, kinds[t.plan.IntN(len(kinds))], n, 6400/8/n).shareOf(t.group.Rank(), n)
	}
	begun, ended := make([]int64, calls), make([]int64, calls)
	for i, next := 0, 0; i < next || err == nil && i < calls; i++ {
		for ; err == nil && next < min(i+depth, calls); next++ {
			begun[next] = now()
			pending[next] = t.group.Start(shares[next].call)
		}
		result := t.risk(t.everyone, 20*calls, pending[i].Wait)
		ended[i] = now()
		err = cmp.Or(err, shares[i].check(&t.returned, result, t.name))
	}
	if err == nil {
		err = t.group.Start(coll.Allreduce(begun, begun, coll.Max)).Wait(t.everyone)
	}
	for i := 0; i < calls && err == nil; i++ {
		Expect(ended[i] >= begun[i], "%s: %+v ended %d ns before its last member began it", t.name, shares[i].recipe, begun[i]-ended[i])
	}
	return t.counted("series", err)
}

// now reads a clock that all ranks share, for every rig has them under one kernel.
func now() int64 {
	var t unix.Timespec
	OK(unix.ClockGettime(unix.CLOCK_MONOTONIC, &t))
	return t.Nano()
}
