package am_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/events"
)

// Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()
	w, _ := job.NewWorker()

	mux := am.New(w.Worker)
	channel, _ := mux.Handle("greetings", 100, 4)
	stream, _ := mux.Open(w.Endpoint(), "greetings", nil)
	_ = stream.Send([]byte("hello"), new(events.Request))

	_ = w.Until(ctx, func() bool { return channel.Len() > 0 })
	data, origin := channel.Front()
	fmt.Printf("%s from %v\n", data, origin)
	channel.Pop()
	// Output: hello from rank 0, worker 1
}
