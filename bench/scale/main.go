// Scale prints the time and the heap that each of many things takes, at a usual number of them and at ten times that:
//
//	go run ./cmd/doorbell-run -n 2 go run ./bench/scale
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"runtime"
	"runtime/debug"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/queue"
	"github.com/doorbell/doorbell/tag"
)

// trial is one rank's part in a load, which both ranks put on each other.
type trial struct {
	*doorbell.Job
	ctx     context.Context
	n, peer int

	heap   float64       // the most that was live
	paused time.Duration // to find that out
}

var loads = []struct {
	name  string
	usual int
	run   func(*trial)
}{
	{"allocated regions", 100, func(t *trial) {
		t.regions(func() (*dma.Region, error) { return t.Alloc(64, doorbell.ReadWrite) })
	}},
	{"registered regions", 2000, func(t *trial) {
		t.regions(func() (*dma.Region, error) { return t.Register(make([]byte, 64), doorbell.ReadWrite) })
	}},
	{"posted receives", 10_000, func(t *trial) { t.tagged(t.peer, true) }},
	{"posted receives from any rank", 10_000, func(t *trial) { t.tagged(tag.Any, true) }},
	{"tagged messages before their receives", 10_000, func(t *trial) { t.tagged(t.peer, false) }},
	{"messages in a queue", 100_000, func(t *trial) { t.queues(1, t.n) }},
	{"queues", 1000, func(t *trial) { t.queues(t.n, 1) }},
}

func must[T any](v T, err error) T {
	check(err)
	return v
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func main() {
	share := flag.Float64("share", 1, "of the usual numbers, up to 1")
	flag.Parse()
	ctx := context.Background()
	job := must(doorbell.Join(ctx))
	defer job.Close()
	if job.Size() != 2 || *share > 1 {
		log.Fatal("it takes two ranks, and a share of at most 1")
	}
	for _, load := range loads {
		line := fmt.Sprintf("%-38s", load.name)
		for i, times := range []float64{0.1, 1, 10} { // the first only connects
			t := &trial{Job: job, ctx: ctx, n: max(1, int(float64(load.usual)**share*times)), peer: 1 - job.Rank()}
			before := t.peak()
			debug.FreeOSMemory() // or else a small load would find its pages touched
			check(job.Barrier(ctx))
			start := time.Now()
			t.heap, t.paused = 0, 0
			load.run(t)
			if check(job.Barrier(ctx)); i > 0 {
				line += fmt.Sprintf("  %7d: %6.2f us %5.0f B", t.n, (time.Since(start)-t.paused).Seconds()*1e6/float64(t.n), (t.heap-before)/float64(t.n))
			}
		}
		if job.Rank() == 0 {
			fmt.Println(line)
		}
	}
}

// peak notes the live heap, while neither rank does anything else.
func (t *trial) peak() float64 {
	check(t.Barrier(t.ctx))
	start := time.Now()
	var stats runtime.MemStats
	runtime.GC()
	runtime.ReadMemStats(&stats)
	check(t.Barrier(t.ctx))
	t.heap, t.paused = float64(stats.HeapAlloc), t.paused+time.Since(start)
	return t.heap
}

// regions has each be imported, put into, added to and closed.
func (t *trial) regions(create func() (*dma.Region, error)) {
	mine, theirs := make([]*dma.Region, t.n), make([]*dma.Remote, t.n)
	var keys []byte
	for i := range mine {
		mine[i] = must(create())
		keys = append(keys, must(mine[i].Key())...)
	}
	both, size := make([]byte, 2*len(keys)), len(keys)/t.n
	check(t.World().Do(t.ctx, coll.Allgather(both, keys)))
	for i := range theirs {
		theirs[i] = must(t.Import(t.ctx, both[t.peer*len(keys)+i*size:][:size]))
		check(theirs[i].Put(t.ctx, 0, []byte{1}))
		check(theirs[i].Do(t.ctx, dma.Add(doorbell.Strided(8, 8), dma.ValuesOf([]int64{1}), 1)))
	}
	t.peak()
	for i := range mine {
		if b := mine[i].Bytes(); b[0] != 1 || b[8] != 1 {
			log.Fatalf("region %d holds %v", i, b)
		}
		check(theirs[i].Close())
		check(mine[i].Close())
	}
}

// tagged matches its messages in the reverse of their order.
func (t *trial) tagged(from int, postFirst bool) {
	tags, words := t.Tags(0), make([]byte, 8*t.n)
	var requests []*events.SharedRequest
	steps := [2]func(i int) *events.SharedRequest{
		func(i int) *events.SharedRequest { return tags.StartSend(t.peer, uint64(t.n-1-i), []byte("12345678")) },
		func(i int) *events.SharedRequest { return tags.StartRecv(from, uint64(i), words[8*i:][:8], nil) },
	}
	if postFirst {
		steps[0], steps[1] = steps[1], steps[0]
	}
	for s, step := range steps {
		for i := range t.n {
			requests = append(requests, step(i))
		}
		if s == 0 {
			t.peak()
		}
	}
	for _, r := range requests {
		check(r.Await(t.ctx))
	}
}

func (t *trial) queues(n, each int) {
	mine := make([]*queue.Queue, n)
	for i := range mine {
		mine[i] = must(t.NewQueue(fmt.Sprint(t.n, "/", i), queue.Config{SlotSize: 8, Slots: each}))
	}
	for i := range mine {
		sender := must(t.OpenQueue(t.ctx, t.peer, fmt.Sprint(t.n, "/", i)))
		defer sender.Close()
		for range each {
			check(sender.Send(t.ctx, []byte("12345678")))
		}
	}
	t.peak()
	buf := make([]byte, 8)
	for _, q := range mine {
		for range each {
			must(q.Recv(t.ctx, buf))
		}
		check(q.Close())
	}
}
