package events_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/events"
)

// Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()
	win, _ := job.NewWindow(ctx, 64)

	w, _ := job.NewWorker()
	landed, _ := w.NewEvent(2)
	var puts events.Counter
	_ = win.On(w).PutEvent(0, 0, []byte("left "), landed.ID(), puts.Request())
	_ = win.On(w).PutEvent(0, 5, []byte("right"), landed.ID(), puts.Request())

	_ = w.WaitCounter(ctx, &puts, 2) // as the origin
	_ = landed.Wait(ctx)             // as the target
	fmt.Printf("%s\n", win.Bytes()[:10])
	// Output: left right
}
