//go:build !race

package doorbell_test

import (
	"fmt"
	"runtime"
	"runtime/debug"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/queue"
)

// Both ranks are in this process, so the count covers the target's side too.
// The race detector is left out, since it makes sync.Pool drop what it is given.
func TestNoAllocationPerOperation(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1))
	const rounds = 500
	for _, kind := range Kinds {
		for _, size := range []int{8, 100, 70_000} {
			t.Run(fmt.Sprint(kind, " ", size), func(t *testing.T) {
				Both(t, 2, func(r *Rank) {
					_, all := r.Expose(kind, size)
					m, data, buf := r.API.Memory(all[1-r.Rank()]), make([]byte, size), make([]byte, size)
					event, q := Must(r.API.NewEvent(0)), Must(r.API.NewQueue("q", queue.Config{SlotSize: size}))
					s := Must(r.API.OpenQueue(r.Ctx, r.At(1-r.Rank()), "q"))
					var before, after runtime.MemStats
					for round := range 2 * rounds {
						if round == rounds {
							runtime.ReadMemStats(&before)
						}
						OK(m.Put(r.Ctx, 0, data))
						OK(m.PostPut(0, data))
						OK(m.PostGet(0, buf))
						OK(m.Flush(r.Ctx))
						OK(m.Get(r.Ctx, 0, buf))
						Must(m.FetchAdd(r.Ctx, 0, 1))
						Must(m.CompareSwap(r.Ctx, 0, 1, 2))
						OK(m.PutEvent(r.Ctx, 0, data, event.ID()))
						event.Rearm(1)
						OK(event.Wait(r.Ctx))
						OK(s.Send(r.Ctx, data))
						Must(q.Recv(r.Ctx, buf))
						r.Sync()
					}
					runtime.ReadMemStats(&after)
					Expect(after.Mallocs-before.Mallocs < rounds/2, "%d rounds made %d allocations", rounds, after.Mallocs-before.Mallocs)
				})
			})
		}
	}
}

// It counts wake-ups and not only time, so that a slow machine cannot fail it nor a fast one hide polling.
func TestIdleJobSleeps(t *testing.T) {
	Processes(t, 2, func(r *Rank) {
		r.API = Must(either.New(r.Job, either.Worker))
		exchange(r, 100)
		q := Must(r.API.NewQueue("idle", queue.Config{}))
		if r.Rank() == 0 {
			s := Must(r.OpenQueueAt(r.Ctx, r.At(1), "idle"))
			time.Sleep(2 * time.Second)
			OK(s.Send(r.Ctx, nil))
			return
		}
		var before, after unix.Rusage
		time.AfterFunc(500*time.Millisecond, func() { _ = unix.Getrusage(unix.RUSAGE_SELF, &before) })
		Must(q.Recv(r.Ctx, nil))
		OK(unix.Getrusage(unix.RUSAGE_SELF, &after))
		used := time.Duration(after.Utime.Nano() + after.Stime.Nano() - before.Utime.Nano() - before.Stime.Nano())
		Expect(used < 150*time.Millisecond && after.Nvcsw-before.Nvcsw < 200, "idling took %v and %d wake-ups", used, after.Nvcsw-before.Nvcsw)
	})
}
