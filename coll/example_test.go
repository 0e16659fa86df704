package coll_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
)

// Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()

	all, _ := job.Allgather(ctx, fmt.Append(nil, "from rank ", job.Rank()))
	fmt.Printf("%q\n", all)
	// Output: ["from rank 0"]
}
