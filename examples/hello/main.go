// Hello moves data between the ranks of a job by put, get, an atomic and a queue:
//
//	doorbell-run -n 4 go run ./examples/hello
package main

import (
	"bytes"
	"context"
	"fmt"
	"log"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/queue"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) error {
	job, err := doorbell.Join(ctx)
	if err != nil {
		return err
	}
	defer job.Close()
	win, err := job.NewWindow(ctx, 1<<20)
	if err != nil {
		return err
	}

	// Leave a greeting with the next rank, and count it on rank 0.
	next := (job.Rank() + 1) % job.Size()
	if err := win.Put(ctx, next, 4096, fmt.Appendf(nil, "hello from rank %d", job.Rank())); err != nil {
		return err
	}
	if _, err := win.FetchAdd(ctx, 0, 0, 1); err != nil {
		return err
	}
	if err := job.Barrier(ctx); err != nil {
		return err
	}

	// Read it back, and report to rank 0's queue.
	greeting := make([]byte, 64)
	if err := win.Get(ctx, next, 4096, greeting); err != nil {
		return err
	}
	var reports *queue.Queue
	if job.Rank() == 0 {
		if reports, err = job.NewQueue("reports", queue.Config{}); err != nil {
			return err
		}
	}
	sender, err := job.OpenQueue(ctx, 0, "reports")
	if err != nil {
		return err
	}
	if err := sender.Send(ctx, fmt.Appendf(nil, "rank %d holds %q", next, bytes.TrimRight(greeting, "\x00"))); err != nil {
		return err
	}
	if job.Rank() != 0 {
		return nil
	}

	for range job.Size() {
		m, err := reports.Recv(ctx, nil)
		if err != nil {
			return err
		}
		fmt.Printf("%v says: %s\n", m.From(), m.Data)
	}
	greetings, err := win.FetchAdd(ctx, 0, 0, 0)
	if err != nil {
		return err
	}
	fmt.Println(greetings, "greetings in all")
	return nil
}
