package coll_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
)

// Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()

	totals := []float64{1.5, float64(job.Rank())}
	_ = job.World().Do(ctx, coll.Allreduce(totals, totals, coll.Sum))
	fmt.Println(totals)
	// Output: [1.5 0]
}

func ExampleCall_Invite() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()

	// Every rank says how loaded it is whenever one of them asks.
	const askLoad = 1
	world, load := job.World(), []int{3}
	world.Handle(askLoad, func(in *coll.Invitation) (coll.Call, error) {
		return coll.Reduce(nil, load, coll.Max, in.Root), nil
	})
	worst := []int{0}
	_ = world.Do(ctx, coll.Reduce(worst, load, coll.Max, world.Rank()).Invite(askLoad, nil))
	fmt.Println(worst)
	// Output: [3]
}
