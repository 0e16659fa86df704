package doorbell_test

import (
	"context"
	"fmt"
	"log"

	"github.com/doorbell/doorbell"
)

func Example() {
	ctx := context.Background()
	job, err := doorbell.Join(ctx) // alone, a job of one
	if err != nil {
		log.Fatal(err)
	}
	defer job.Close()
	win, err := job.NewWindow(ctx, 1<<20)
	if err != nil {
		log.Fatal(err)
	}
	next := (job.Rank() + 1) % job.Size()
	if err := win.Put(ctx, next, 4096, []byte("hello")); err != nil {
		log.Fatal(err)
	}
	if err := job.Barrier(ctx); err != nil {
		log.Fatal(err)
	}
	fmt.Printf("%s\n", win.Bytes()[4096:][:5])
	// Output: hello
}
