package coll_test

import (
	"bytes"
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func TestNobodyLeavesABarrierEarly(t *testing.T) {
	for _, n := range []int{1, 2, 3, 5, 8} {
		t.Run(fmt.Sprint(n, " ranks"), func(t *testing.T) {
			Both(t, n, func(r *Rank) {
				count := r.API.Memory(Must(r.NewWindow(r.Ctx, 8)).At(0))
				for round := 1; round <= 50; round++ {
					Must(count.FetchAdd(r.Ctx, 0, 1))
					r.Sync()
					entries := Must(count.FetchAdd(r.Ctx, 0, 0))
					Expect(entries >= uint64(round*n), "round %d ended with %d entries", round, entries)
				}
			})
		})
	}
}

func TestAllgather(t *testing.T) {
	for _, n := range []int{1, 2, 3, 4, 7} {
		t.Run(fmt.Sprint(n, " ranks"), func(t *testing.T) {
			Run(t, n, func(r *Rank) {
				early := r.StartBarrier()
				for _, unit := range []int{0, 1, 100_000} {
					all := Must(r.Allgather(r.Ctx, Pattern(r.Rank()*unit, r.Rank())))
					Expect(len(all) == n, "got %d values", len(all))
					for rank, value := range all {
						Expect(bytes.Equal(value, Pattern(rank*unit, rank)), "the value of rank %d is wrong", rank)
					}
				}
				OK(early.Wait(r.Ctx))
				if r.Rank() == 0 {
					Is(Err(r.Allgather(r.Ctx, make([]byte, coll.MaxValue+1))), doorbell.ErrTooLarge)
				}
				Is(Err(r.Allgather(r.Ctx, nil)), doorbell.ErrBroken)
			})
		})
	}
}

func TestRanksThatDisagreeGetAnError(t *testing.T) {
	Run(t, 5, func(r *Rank) {
		var err error
		if r.Rank() == 3 {
			_, err = r.NewWindow(r.Ctx, 8)
		} else {
			err = r.Barrier(r.Ctx)
		}
		Is(err, doorbell.ErrBroken)
		Is(r.Barrier(r.Ctx), doorbell.ErrBroken)
		Expect(strings.Contains(err.Error(), "NewWindow"), "%q does not say what differs", err)
		time.Sleep(200 * time.Millisecond) // a rank that left would be another cause
	})
}

func TestCancellingBreaksTheGroup(t *testing.T) {
	Run(t, 3, func(r *Rank) {
		cancelled := Must(r.NewEvent(1))
		win := Must(r.NewWindow(r.Ctx, 0))
		if r.Rank() == 0 {
			ctx, cancel := context.WithTimeout(r.Ctx, 20*time.Millisecond)
			defer cancel()
			Is(r.Barrier(ctx), context.DeadlineExceeded)
			for rank := range r.Size() {
				OK(win.PutEvent(r.Ctx, rank, 0, nil, cancelled.ID()))
			}
		}
		OK(cancelled.Wait(r.Ctx))
		_ = r.Barrier(r.Ctx) // rank 0 did enter this one, so it may succeed
		Is(r.Barrier(r.Ctx), doorbell.ErrBroken)
	})
}

func TestARankThatLeftFailsTheBarrier(t *testing.T) {
	Run(t, 4, func(r *Rank) {
		if r.Rank() != 2 {
			Is(r.Barrier(r.Ctx), doorbell.ErrPeerLost)
		}
	})
}
