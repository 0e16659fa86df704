package dma_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"sync"
	"testing"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func TestFenceCoversEveryWindowAndOnlyItsRank(t *testing.T) {
	const size = 300_000
	Both(t, 3, func(r *Rank) {
		s := r.API.Sync()
		Expect(s.Fence(1).Ended() && s.FenceAll().Ended(), "a fence with nothing under way did not end within its call")
		Is(s.Fence(3).Wait(r.Ctx), doorbell.ErrRange)
		win := Must(r.NewWindow(r.Ctx, size))
		heap, heaps := r.Expose("registered", size)
		release := func() {}
		if r.Rank() == 2 {
			release = win.HoldLock(0, 2)
		}
		if r.Sync(); r.Rank() == 0 {
			stuck := r.API.Memory(win.At(2)).Start(dma.Add(doorbell.Strided(0, 8), dma.ValuesOf([]int{9}), 1))
			OK(errors.Join(r.API.Memory(win.At(1)).PostPut(0, Pattern(size, 1)), r.API.Memory(heaps[1]).PostPut(0, Pattern(size, 2)), s.Fence(1).Wait(r.Ctx)))
			Is(s.FenceAll().Wait(r.Soon()), context.DeadlineExceeded)
			Expect(!stuck.Ended(), "cancelling a fence ended an operation")
		}
		r.Sync()
		Expect(r.Rank() != 1 || bytes.Equal(win.Bytes(), Pattern(size, 1)) && bytes.Equal(heap, Pattern(size, 2)), "the puts had not landed")
		release()
		OK(s.FenceAll().Wait(r.Ctx))
		r.Sync()
		Expect(r.Rank() != 2 || win.Bytes()[0] == 9, "the accumulate had not landed")
	})
}

func TestNotificationsFollowTheirPuts(t *testing.T) {
	const size, count = 70_000, 3
	eachKind(t, 3, func(r *Rank, kind string) {
		mine, all := r.Expose(kind, size*count)
		s, next, previous := r.API.Sync(), (r.Rank()+1)%3, (r.Rank()+2)%3
		var sent []either.Pending
		for i := range count {
			OK(r.API.Memory(all[next]).PostPut(i*size, Pattern(size, i)))
			sent = append(sent, s.Notify(next))
		}
		for i := range count {
			OK(s.WaitNotified(previous, uint64(i+1)).Wait(r.Ctx))
			Expect(bytes.Equal(mine[i*size:][:size], Pattern(size, i)), "put %d was not there when its notification came", i)
		}
		for _, p := range sent {
			OK(p.Wait(r.Ctx))
		}
		Is(s.WaitNotified(next, 1).Wait(r.Soon()), context.DeadlineExceeded)
		Expect(s.Notified(previous) == count && s.Notified(next) == 0, "the counts are %d and %d", s.Notified(previous), s.Notified(next))
		r.Sync()
	})
}

func TestAFailedPutIsNeverNotified(t *testing.T) {
	Both(t, 2, func(r *Rank) {
		region, s := Must(r.Register(make([]byte, 8), doorbell.ReadWrite)), r.API.Sync()
		keys := Must(r.Allgather(r.Ctx, Must(region.Key())))
		OK(region.Withdraw())
		if r.Sync(); r.Rank() == 1 {
			OK(r.API.Memory(Must(r.Import(r.Ctx, keys[0]))).PostPut(0, []byte{1}))
			Is(s.Notify(0).Wait(r.Ctx), doorbell.ErrKey)
			OK(s.Notify(0).Wait(r.Ctx))
			return
		}
		Says(s.WaitNotified(1, 2).Wait(r.Ctx), doorbell.ErrPeerLost, "rank 1")
		OK(s.WaitNotified(1, 1).Wait(r.Ctx))
		Is(s.WaitNotified(2, 1).Wait(r.Ctx), doorbell.ErrRange)
	})
}

func TestUnlockAndNotifyLeaveAnErrorForTheFlush(t *testing.T) {
	Both(t, 1, func(r *Rank) {
		region, s := Must(r.Register(make([]byte, 8), doorbell.ReadWrite)), r.API.Sync()
		m, mutex := r.API.Memory(Must(r.Import(r.Ctx, Must(region.Key())))), s.Mutex(0, 0)
		OK(errors.Join(region.Withdraw(), m.PostPut(0, []byte{1})))
		for _, want := range []error{doorbell.ErrKey, nil} {
			OK(mutex.Lock().Wait(r.Ctx))
			Is(mutex.Unlock().Wait(r.Ctx), want)
			Is(s.Notify(0).Wait(r.Ctx), want)
		}
		Is(m.Flush(r.Ctx), doorbell.ErrKey)
		OK(s.FenceAll().Wait(r.Ctx))
	})
}

// The owner of the memory is stopped, so rank 0's put is on its way when it is cancelled.
func TestACancelledPutNeverLandsUnderTheNextHolder(t *testing.T) {
	const size = 1 << 20
	Processes(t, 3, func(r *Rank) {
		mine, all := r.Expose("registered", size)
		s := r.Job.Sync()
		mutex := s.Mutex(0, 1)
		if OK(all[1].Get(r.Ctx, 0, make([]byte, 1))); r.Rank() == 0 {
			OK(mutex.Lock(r.Ctx))
		}
		switch r.SyncBeforeFault(); r.Rank() {
		case 0:
			r.Procs[1].Stop()
			put, notify := all[1].StartPut(0, bytes.Repeat([]byte{'A'}, size)), s.StartNotify(1)
			err, unlock := put.Wait(r.Soon()), mutex.StartUnlock()
			<-r.Soon().Done()
			r.Procs[1].Continue()
			OK(unlock.Wait(r.Ctx))
			Expect((notify.Wait(r.Ctx) == nil) == (err == nil), "the put ended with %v, and its notification with %v", err, notify.Err())
		case 2:
			OK(mutex.Lock(r.Ctx))
			for at := 0; at < size; at += size / 16 {
				all[1].StartPut(at, []byte{'B'})
			}
			OK(mutex.Unlock(r.Ctx))
		}
		r.Sync()
		<-r.Soon().Done()
		Expect(r.Rank() != 1 || bytes.Count(mine, []byte{'B'}) == 16, "%d of the next holder's 16 bytes are left", bytes.Count(mine, []byte{'B'}))
		r.Sync()
	})
}

// Ranks ask in turn while rank 0 holds the mutex, and rank 2 gives up.
func TestMutexIsFair(t *testing.T) {
	Both(t, 5, func(r *Rank) {
		win, s := Must(r.NewWindow(r.Ctx, 8)), r.API.Sync()
		mutex, other := s.Mutex(4, 1), s.Mutex(4, 2)
		Is(mutex.Unlock().Wait(r.Ctx), doorbell.ErrInvalid)
		Is(s.Mutex(5, 1).Lock().Wait(r.Ctx), doorbell.ErrRange)
		var asked either.Pending
		for _, rank := range []int{0, 3, 2, 4, 1} {
			if r.Rank() == rank {
				asked = mutex.Lock()
				OK(other.Lock().Wait(r.Ctx)) // this request follows that one
				OK(other.Unlock().Wait(r.Ctx))
				Expect(asked.Ended() == (rank == 0), "rank %d has the mutex: %v", rank, asked.Ended())
			}
			r.Sync()
		}
		if r.Rank() == 2 {
			asked.Cancel()
			Is(asked.Wait(r.Ctx), context.Canceled)
		}
		if r.Sync(); r.Rank() != 2 {
			OK(asked.Wait(r.Ctx))
			m, order := r.API.Memory(win.At(0)), make([]byte, 8)
			OK(m.Get(r.Ctx, 0, order))
			OK(m.PostPut(bytes.IndexByte(order, 0), []byte{'0' + byte(r.Rank())}))
			OK(mutex.Unlock().Wait(r.Ctx))
		}
		r.Sync()
		Expect(r.Rank() != 0 || string(win.Bytes()[:4]) == "0341", "the holders were %q", win.Bytes())
	})
}

// A cancel meets the grant on its way, now and then.
func TestGoroutinesThatGiveUpLeaveTheMutexFree(t *testing.T) {
	Run(t, 2, func(r *Rank) {
		mutex, errs, inside := r.Job.Sync().Mutex(0, 0), make([]error, 4), 0
		var group sync.WaitGroup
		for g := range errs {
			group.Go(func() {
				for i := 0; i < 50 && errs[g] == nil; i++ {
					lock := mutex.StartLock()
					if i%2 == 0 {
						lock.Cancel()
					}
					if err := lock.Wait(r.Ctx); !errors.Is(err, context.Canceled) {
						inside += i % 2
						errs[g] = errors.Join(err, mutex.Unlock(r.Ctx))
					}
				}
			})
		}
		group.Wait()
		Expect(errors.Join(errs...) == nil && inside == 100, "%d of 100 got in: %v", inside, errs)
		r.Sync()
	})
}

func TestAHoldersDeathIsAnErrorToTheNext(t *testing.T) {
	Processes(t, 4, func(r *Rank) {
		survivors := Must(r.World().Split(r.Ctx, r.Rank()/2, 0))
		held, waitedFor := r.Job.Sync().Mutex(1, 7), r.Job.Sync().Mutex(1, 8)
		if r.Rank() == 2 {
			OK(held.Lock(r.Ctx))
		} else if r.Rank() == 0 {
			OK(waitedFor.Lock(r.Ctx))
		}
		if r.Sync(); r.Rank() == 3 {
			waitedFor.StartLock()
		}
		if r.SyncBeforeFault(); r.Rank() >= 2 {
			<-r.Ctx.Done()
		}
		next := held.StartLock()
		if r.Rank() == 0 {
			r.Procs[2].Kill()
			r.Procs[3].Kill()
		}
		Says(next.Wait(r.Ctx), doorbell.ErrAbandoned, "mutex 7 on rank 1", "rank 2")
		Is(held.Lock(r.Ctx), doorbell.ErrPeerLost)
		if OK(survivors.Barrier(r.Ctx)); r.Rank() == 1 {
			<-Must(r.PeerContext(3)).Done()
			OK(errors.Join(held.Recover(r.Ctx), held.Unlock(r.Ctx)))
		}
		if OK(survivors.Barrier(r.Ctx)); r.Rank() == 0 {
			OK(waitedFor.Unlock(r.Ctx))
		}

		// A waiter's death does no harm.
		for _, mutex := range slices.Repeat([]*dma.Mutex{held, waitedFor}, 2) {
			OK(errors.Join(mutex.Lock(r.Ctx), mutex.Unlock(r.Ctx)))
		}
		OK(survivors.Barrier(r.Ctx))
	})
}

func TestClosingEndsTheWaits(t *testing.T) {
	Both(t, 1, func(r *Rank) {
		s := r.API.Sync()
		OK(s.Mutex(0, 0).Lock().Wait(r.Ctx))
		waits := []either.Pending{s.Mutex(0, 0).Lock(), s.WaitNotified(0, 1)}
		OK(r.Close())
		for _, p := range append(waits, s.Notify(0), s.Mutex(0, 1).Lock(), s.FenceAll()) {
			Is(p.Wait(r.Ctx), doorbell.ErrClosed)
		}
	})
}
