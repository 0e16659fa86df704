// Package spin decides how long to poll before sleeping, and who polls when the
// program does not.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Roomy is how many empty polls pass before a waiter offers its core to
	// others: a few microseconds, which covers a round trip between cores.
	Roomy = 512

	// patience is how long a waiter then keeps polling. It is about the cost of
	// a sleep and a wake-up.
	patience = 50 * time.Microsecond

	// A yield that took longer than switched has let another thread run. One that took longer than
	// hogged has met a thread that does not yield in turn, which only a sleeper can get ahead of.
	switched = 2 * time.Microsecond
	hogged   = 1200 * time.Microsecond // less than a time slice

	// memory is how many quick yields in a row show that the core is no longer shared.
	memory = 8
)

// crowded is above zero while this process takes turns on its cores with others that wait too, as with
// more ranks than cores. The awaited peer may then need this very core, and polling only keeps it off.
var crowded atomic.Int32

// Brief returns how many empty polls are worth making before the first yield.
func Brief() int {
	if crowded.Load() > 0 {
		return 1
	}
	return Roomy
}

var origin = time.Now()

// Backoff paces a loop of empty polls. The zero Backoff is at the start.
type Backoff struct {
	polls       int
	last, spent time.Duration // when the last yield ended; the time since the first, but for that of other threads
	alone       bool          // GOMAXPROCS is 1
}

// Reset starts over, after a poll that found work.
func (b *Backoff) Reset() { b.polls = 0 }

// SkipBrief is for a caller that has already polled Brief times.
func (b *Backoff) SkipBrief() { b.polls = Roomy }

// Wait pauses after an empty poll. It reports false once it is time to sleep.
func (b *Backoff) Wait() bool {
	if b.polls++; b.polls <= Brief() {
		return true
	}
	if b.polls <= Roomy+1 {
		b.polls, b.last, b.spent, b.alone = Roomy+1, time.Since(origin), 0, runtime.GOMAXPROCS(0) == 1
	}
	// With more than one P, Gosched wakes an idle thread, which then takes a
	// core from the very peer that is awaited.
	if b.alone {
		runtime.Gosched()
	}
	start, end := offer()
	b.spent, b.last = b.spent+start-b.last+min(end-start, switched), end
	return b.spent < patience && end-start <= hogged
}

// Pace is for a loop that never sleeps, after so many empty polls in a row.
func Pace(polls uint) {
	if polls%(64*Roomy) == 0 {
		runtime.Gosched()
	}
	if polls%(4*Roomy) == 0 || polls%16 == 0 && crowded.Load() > 0 {
		offer()
	}
}

// offer yields, and learns from how long that takes.
func offer() (start, end time.Duration) {
	start = time.Since(origin)
	Yield()
	end = time.Since(origin)
	switch took, was := end-start, crowded.Load(); {
	case took > hogged:
		crowded.Store(max(0, was-memory/2))
	case took > switched && was != memory:
		crowded.Store(memory)
	case took <= switched && was > 0:
		crowded.Store(was - 1)
	}
	return start, end
}

// Yield offers the core to other threads.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
