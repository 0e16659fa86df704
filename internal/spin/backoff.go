// Package spin decides how long to poll before sleeping, and who polls when the
// program does not.
package spin

import (
	"runtime"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// Brief is how many empty polls pass before a waiter offers its core to
	// others: a few microseconds, which covers a round trip between cores.
	Brief = 512

	// patience is how long a waiter then keeps polling. It is about the cost of
	// a sleep and a wake-up.
	patience = 50 * time.Microsecond
)

// Backoff paces a loop of empty polls. The zero Backoff is at the start.
type Backoff struct {
	polls int
	since time.Time
	alone bool // GOMAXPROCS is 1
}

// Reset starts over, after a poll that found work.
func (b *Backoff) Reset() { b.polls = 0 }

// SkipBrief is for a caller that has already polled Brief times.
func (b *Backoff) SkipBrief() { b.polls = Brief }

// Wait pauses after an empty poll. It reports false once it is time to sleep.
func (b *Backoff) Wait() bool {
	b.polls++
	if b.polls <= Brief {
		return true
	}
	if b.polls == Brief+1 {
		b.since, b.alone = time.Now(), runtime.GOMAXPROCS(0) == 1
	}
	// With more than one P, Gosched wakes an idle thread, which then takes a
	// core from the very peer that is awaited.
	if b.alone {
		runtime.Gosched()
	}
	Yield()
	return time.Since(b.since) < patience
}

// Yield offers the core to other threads: with more ranks than cores, the
// awaited peer may need this one.
func Yield() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
