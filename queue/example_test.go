package queue_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/queue"
)

// Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx)
	defer job.Close()

	q, _ := job.NewQueue("words", queue.Config{SlotSize: 64})
	sender, _ := job.OpenQueue(ctx, 0, "words")
	for _, word := range []string{"one", "two", ""} {
		_ = sender.Send(ctx, []byte(word))
	}
	for m, err := range q.All(ctx) {
		if err != nil || len(m.Data) == 0 {
			break
		}
		fmt.Printf("%s from %v\n", m.Data, m.From())
	}
	// Output:
	// one from rank 0
	// two from rank 0
}
