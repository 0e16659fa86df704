//go:build cgo

package verbs

import (
	"fmt"
	"time"

	"github.com/doorbell/doorbell/internal/ibv"
)

// Soft-RoCE spends a retry on each packet that comes out of order, even while the
// connection gets on, so 1% loss soon uses them up. It is told to retry for ever,
// and a connection fails instead when nothing has completed for this many timeouts.
const stallTimeouts = 3 * (ibv.Retries + 1)

const (
	stallChecks = 4

	// watchedTransfer is small enough to complete between two checks, under loss too.
	watchedTransfer = 64 << 10
)

func (d *device) stallTime() time.Duration { return (4096 << d.path.Timeout) * stallTimeouts }

// watch counts its own checks and not the clock, in case this process was stopped.
func (d *device) watch() {
	ticker := time.NewTicker(d.stallTime() / stallChecks)
	defer ticker.Stop()
	reason := noAnswer(d.stallTime())
	for {
		select {
		case <-d.closing:
			return
		case <-ticker.C:
		}
		d.mu.Lock()
		for p := range d.ports {
			p.failWhere(func(c *conn) bool {
				if c.stalls++; c.signalled == 0 || c.watched != c.oldest {
					c.stalls, c.watched = 0, c.oldest
				}
				return c.stalls > stallChecks
			}, reason)
		}
		d.mu.Unlock()
	}
}

func noAnswer(d time.Duration) string {
	return fmt.Sprintf("no answer for %v: the peer has gone, or the two NICs cannot reach each other", d.Round(100*time.Millisecond))
}
