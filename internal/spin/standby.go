package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/doorbell/doorbell/internal/order"
)

const (
	// nap bounds how long work waits after the program stops polling.
	nap = time.Millisecond

	// busyPolls is how many polls in one nap show that the program needs no help.
	busyPolls = 64
)

// Duty is work that somebody must keep polling.
type Duty interface {
	TryLock() bool
	Unlock()

	// Step polls once, under the lock, and reports whether it found work.
	Step() bool

	// Arm, under the lock, asks for the bell to ring when there is work. It
	// reports false if there is some already.
	Arm() bool
}

// Standby is a goroutine that does a Duty while the program does not. While the
// program polls it leaves the Duty unarmed, so that peers pay for no wake-ups.
type Standby struct {
	duty    Duty
	bell    chan struct{}
	polls   uint64 // written under the Duty's lock
	seen    atomic.Uint64
	asleep  atomic.Bool // only the bell will wake the goroutine
	stopped atomic.Bool
	done    chan struct{}
}

// Start starts the goroutine. The bell has a capacity of one.
func (s *Standby) Start(duty Duty, bell chan struct{}) {
	s.duty, s.bell, s.done = duty, bell, make(chan struct{})
	go s.run()
}

// Stop ends the goroutine and waits for it. The caller must not hold the lock.
func (s *Standby) Stop() {
	s.stopped.Store(true)
	s.ring()
	<-s.done
}

// Polled notes, under the lock, that the program polled and so disarmed the Duty.
func (s *Standby) Polled() {
	order.StoreRelease(&s.polls, s.polls+1)
	s.Disarmed()
}

// Disarmed notes that the bell can no longer be relied on.
func (s *Standby) Disarmed() {
	if s.asleep.Load() && s.asleep.Swap(false) {
		s.ring()
	}
}

// TakeOver tells the goroutine that the program has stopped polling.
func (s *Standby) TakeOver() {
	s.seen.Store(atomic.LoadUint64(&s.polls))
	s.ring()
}

func (s *Standby) ring() {
	select {
	case s.bell <- struct{}{}:
	default:
	}
}

func (s *Standby) run() {
	defer close(s.done)
	timer := time.NewTimer(nap)
	defer timer.Stop()
	for !s.stopped.Load() {
		armed := s.serve()
		s.seen.Store(atomic.LoadUint64(&s.polls))
		if armed {
			timer.Stop()
		} else {
			timer.Reset(nap)
		}
		select {
		case <-s.bell:
		case <-timer.C:
		}
	}
}

// serve does the Duty until it is idle and armed (true), or until the program
// is seen to be doing it (false).
func (s *Standby) serve() (armed bool) {
	var backoff Backoff
	backoff.SkipBrief()
	for sleepy := false; ; {
		if seen := s.seen.Load(); atomic.LoadUint64(&s.polls)-seen >= busyPolls || s.stopped.Load() {
			return false
		}
		if !s.duty.TryLock() {
			if !backoff.Wait() {
				return false
			}
			continue
		}
		worked := s.duty.Step()
		armed = !worked && sleepy && s.duty.Arm()
		if armed || s.asleep.Load() {
			s.asleep.Store(armed)
		}
		s.duty.Unlock()
		switch {
		case armed:
			return true
		case worked:
			// A goroutine that the work has woken is next in line on this thread.
			runtime.Gosched()
			backoff.Reset()
			sleepy = false
		default:
			sleepy = !backoff.Wait()
		}
	}
}
