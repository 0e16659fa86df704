package am_test

import (
	"bytes"
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/am"
)

// Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()

	const shout am.ID = 1
	job.Messages().Handle(shout, func(m *am.Message) error {
		return m.Reply(bytes.ToUpper(m.Data))
	})
	reply, _ := job.Messages().Call(ctx, doorbell.Endpoint{Rank: 0}, shout, nil, []byte("hello"), nil)
	fmt.Printf("%s\n", reply)
	// Output: HELLO
}
