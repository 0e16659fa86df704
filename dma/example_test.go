package dma_test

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

	// The owner exposes a slice, and passes its key to a peer by any means.
	region, _ := job.Register([]byte("any slice will do"), doorbell.ReadOnly)
	key, _ := region.Key()

	remote, _ := job.Import(ctx, key)
	buf := make([]byte, 5)
	err := remote.Get(ctx, 4, buf)
	fmt.Println(string(buf), err)
	fmt.Println(remote.Get(ctx, 15, buf))
	// Output:
	// slice <nil>
	// rank 0: out of range: 5 bytes at offset 15 of a region of 17 bytes
}
