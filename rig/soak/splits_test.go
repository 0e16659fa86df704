package soak_test

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"slices"

	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func membersOf(g either.Group) (members []int) {
	for i := range g.Size() {
		members = append(members, g.JobRank(i))
	}
	return members
}

// split makes groups of the team's members, and uses them. Each member closes its own as soon as its
// last call has ended, which must not fail that call on the others, and must end their waits after trouble.
func (t *team) split() error {
	var colours, keys [ranks]int
	for rank := range ranks {
		colours[rank], keys[rank] = min(t.plan.IntN(6), t.plan.IntN(2)+1)-1, t.plan.IntN(3)-1
	}
	colour, seed := colours[t.Rank()], t.plan.Uint64()
	want := slices.DeleteFunc(membersOf(t.group), func(rank int) bool { return colours[rank] != colour })
	slices.SortStableFunc(want, func(a, b int) int { return cmp.Compare(keys[a], keys[b]) })

	var group either.Group
	err := t.risk(t.everyone, 20, func(ctx context.Context) (err error) {
		group, err = t.group.Split(ctx, colour, keys[t.Rank()])
		return err
	})
	if Expect((group != nil) == (err == nil && colour >= 0), "%s: a split with colour %d gave %v and %v", t.name, colour, group, err); group == nil {
		return err
	}
	defer func() { OK(group.Close()) }()
	Expect(slices.Equal(membersOf(group), want) && group.JobRank(group.Rank()) == t.Rank(),
		"%s: colours %v and keys %v made this rank number %d of %v", t.name, colours, keys, group.Rank(), membersOf(group))

	part := &team{t.epoch, group, rand.New(rand.NewPCG(seed, uint64(colour))), fmt.Sprint(t.name, ", part ", want)}
	uses := []func() error{part.collective, part.collective, part.series, part.series, part.split}
	for n := part.plan.IntN(3); n > 0 && err == nil; n-- {
		err = uses[part.plan.IntN(len(uses))]()
	}
	return t.counted("split", err)
}
