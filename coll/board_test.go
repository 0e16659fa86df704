package coll_test

import (
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/events"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// onABoard runs body with Workers whose next barrier is their first on a board.
func onABoard(t *testing.T, n int, body func(r *Rank, w *doorbell.Worker, barrier func())) {
	if hosts, _ := testproc.Hosts(); len(hosts) > 0 {
		t.Skip("a board is for one host")
	}
	Run(t, n, func(r *Rank) {
		if Must(r.Route(r.Rank())).Backend != "shm" {
			return
		}
		w := Must(r.NewWorker())
		var request events.Request
		barrier := func() {
			OK(w.Barrier(&request))
			OK(w.Wait(r.Ctx, &request))
		}
		for range 16 {
			barrier()
		}
		body(r, w, barrier)
		OK(r.Barrier(r.Ctx))
	})
}

// reaches waits for a count without advancing any Worker.
func reaches(count *atomic.Int64, want int) bool {
	for start := time.Now(); count.Load() < int64(want); time.Sleep(50 * time.Microsecond) {
		if time.Since(start) > 5*time.Second {
			return false
		}
	}
	return true
}

// The last rank has had no message for some of the others, so it has no link to them yet.
func TestTheLastOnANewBoardWakesAllBeforeItLeaves(t *testing.T) {
	for _, n := range []int{2, 4, 6, 8} {
		t.Run(fmt.Sprint(n, " ranks"), func(t *testing.T) {
			var entered, left atomic.Int64
			onABoard(t, n, func(r *Rank, w *doorbell.Worker, barrier func()) {
				if r.Rank() != n-1 {
					entered.Add(1)
					barrier()
					left.Add(1)
					return
				}
				for entered.Load() < int64(n-1) && r.Ctx.Err() == nil {
					w.Advance()
				}
				time.Sleep(200 * time.Millisecond)
				barrier()
				Expect(reaches(&left, n-1), "the barrier has ended here, and only %d of the %d others have left it", left.Load(), n-1)
			})
		})
	}
}

// A rank that is always last never has to poll, yet its wake-ups take credit that comes back by a poll.
func TestARankThatIsAlwaysLastKeepsWakingTheOther(t *testing.T) {
	if testing.Short() {
		t.Skip("it takes more wake-ups than a stream has credit for")
	}
	var left atomic.Int64
	onABoard(t, 2, func(r *Rank, _ *doorbell.Worker, barrier func()) {
		for round := 1; round <= 20_000; round++ {
			if r.Rank() == 0 {
				barrier()
				left.Add(1)
				continue
			}
			_ = unix.Nanosleep(&unix.Timespec{Nsec: 150_000}, nil) // time.Sleep would take a millisecond
			barrier()
			Expect(reaches(&left, round), "barrier %d has ended here, and the other rank sleeps on in it", round)
		}
	})
}

// The ranks take turns to be last, and so to end the call at its start.
func TestEveryKindOfRequestOnABoard(t *testing.T) {
	var started atomic.Int64
	onABoard(t, 2, func(r *Rank, w *doorbell.Worker, barrier func()) {
		barrier()
		var counter events.Counter
		for round := range 16 {
			if round%2 == r.Rank() {
				for started.Load() <= int64(round) && r.Ctx.Err() == nil {
					w.Advance()
				}
			}
			sums, calls := make([]int, []int{0, 1, 2, 775}[round/4]), ""
			for i := range sums {
				sums[i] = round + i
			}
			request := &events.Request{
				OnReusable: func(*events.Request) { calls += "reusable " },
				OnDone:     func(*events.Request) { calls += "done" },
			}
			counted, before := round/2%2 == 0, counter.Value()
			if counted {
				request = counter.Request()
			}
			OK(w.World().Start(coll.Allreduce(sums, sums, coll.Sum), request))
			Expect(calls == "", "the start of round %d ran callbacks: %s", round, calls)
			if round%2 != r.Rank() {
				started.Add(1)
			}
			if counted {
				OK(w.WaitCounter(r.Ctx, &counter, before+1))
				Expect(counter.Value() == before+1 && counter.Pending() == 0, "round %d counted %d", round, counter.Value()-before)
			} else {
				OK(w.Wait(r.Ctx, request))
				Expect(calls == "reusable done", "round %d ran the callbacks %q", round, calls)
			}
			for i, sum := range sums {
				Expect(sum == 2*(round+i), "round %d has the sum %d at %d", round, sum, i)
			}
		}
		OK(w.Close())
		err := w.Barrier(new(events.Request))
		Expect(errors.Is(err, doorbell.ErrClosed), "a closed Worker's barrier gave %v", err)
	})
}
