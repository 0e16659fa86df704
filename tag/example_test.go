package tag_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/tag"
)

// Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()
	tags := job.Tags(0)

	_ = tags.Send(ctx, 0, 1, []byte("first"))
	_ = tags.Send(ctx, 0, 2, []byte("second"))

	buf := make([]byte, 100)
	status, _ := tags.Recv(ctx, tag.Any, 2, buf)
	fmt.Printf("%s from %v\n", buf[:status.Size], status.From)
	// Output: second from rank 0
}
