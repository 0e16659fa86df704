// Perpeer is doorbell's side of `bench -memory`. It does what bench/peers/perpeer.c does.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"runtime/debug"
	"strings"

	"github.com/doorbell/doorbell"
)

const messages = 100

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

// resident returns this process's share of the memory that it maps, in KiB, while no rank does anything else.
func resident(ctx context.Context, job *doorbell.Job) (kib float64, err error) {
	err = job.Barrier(ctx)
	debug.FreeOSMemory()
	text, readErr := os.ReadFile("/proc/self/smaps_rollup")
	_, rest, _ := strings.Cut(string(text), "\nPss:")
	_, scanErr := fmt.Sscan(rest, &kib)
	return kib, errors.Join(err, readErr, scanErr, job.Barrier(ctx))
}

func run(ctx context.Context) error {
	job, err := doorbell.Join(ctx)
	if err != nil {
		return err
	}
	defer job.Close()
	n, me, tags, word := job.Size(), job.Rank(), job.Tags(0), make([]byte, 8)
	var before, after float64
	for step := 1; step < n && err == nil; step++ {
		if step == 2 { // so that what the first peer alone costs does not count
			before, err = resident(ctx, job)
		}
		for i := 0; i < messages && err == nil; i++ {
			err = tags.Send(ctx, (me+step)%n, 0, word)
		}
		for i := 0; i < messages && err == nil; i++ {
			_, err = tags.Recv(ctx, (me+n-step)%n, 0, word)
		}
	}
	if err == nil {
		after, err = resident(ctx, job)
	}
	if err == nil {
		fmt.Printf("{\"value\": %f, \"unit\": \"before\"}\n{\"value\": %f, \"unit\": \"after\"}\n", before, after)
	}
	return err
}
