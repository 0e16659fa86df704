package spin

import (
	"time"

	"github.com/doorbell/doorbell/internal/order"
)

const (
	restLengths = 8  // from no pause to seven
	restRun     = 32 // rests are timed in runs of so many
	restTrial   = 16 // one run in so many tries another length
)

// Rest is a pause between a write to a cache line and the first look for an answer in that same line.
// A look too soon takes the line from under the peer that is about to answer, and it moves twice more.
// The best length depends on the CPU and on the peer's work, so a Rest keeps to the one that has lately
// made its caller's loop the quickest. The zero Rest is ready.
type Rest struct {
	pauses int
	count  uint
	since  time.Duration              // the start of this run
	costs  [restLengths]time.Duration // of a run, by length
}

// Take pauses.
func (r *Rest) Take() {
	for range r.pauses {
		order.Pause()
	}
	if r.count++; r.count%restRun == 0 {
		r.choose(time.Since(origin))
	}
}

// choose ends a run. A cost rises only by steps, since any run may meet an interrupt.
func (r *Rest) choose(now time.Duration) {
	took, cost := now-r.since, &r.costs[r.pauses]
	if r.since = now; *cost != 0 {
		took = (*cost + min(took, *cost+*cost/8)) / 2
	}
	*cost = took
	if run := r.count / restRun; run%restTrial == 0 {
		r.pauses = int(run / restTrial % restLengths)
		return
	}
	for pauses, cost := range r.costs {
		if cost < r.costs[r.pauses] {
			r.pauses = pauses
		}
	}
}
