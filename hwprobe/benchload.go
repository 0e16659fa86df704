package hwprobe

import (
	"container/list"
	"context"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/doorbell/doorbell"
)

// These give a trial the surroundings of a real program: idle peers, and garbage collection.

// connectAll has every pair of ranks exchange a message, in a job that is small enough for that.
func connectAll(ctx context.Context, job *doorbell.Job, worker *doorbell.Worker) (err error) {
	const most = 128
	c := (&trial{ctx: ctx, job: job, worker: worker}).newTagged(0, 0)
	for step, n := 1, job.Size(); step < n && n <= most && err == nil; step++ {
		c.peer = (job.Rank() + step) % n
		if err = c.send(0, nil); err == nil {
			c.peer = (job.Rank() + n - step) % n
			err = c.recv(0, nil)
		}
	}
	return err
}

// collect runs one collection after another until stop is called.
func collect() (stop func()) {
	var stopped atomic.Bool
	var collector sync.WaitGroup
	live := list.New()
	for range 100_000 {
		live.PushBack(nil)
	}
	collector.Go(func() {
		for !stopped.Load() {
			runtime.GC()
		}
		runtime.KeepAlive(live)
	})
	return func() {
		stopped.Store(true)
		collector.Wait()
	}
}
