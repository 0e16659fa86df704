package roce

import "time"

// Sizes of the congestion window, in packets.
const (
	firstWindow = 32
	minWindow   = 4 // after a loss: enough for the next loss to show as a gap, and not as silence
	maxWindow   = 512
)

// window is how many packets may be unacknowledged, a read's answers among them. It doubles
// in each round trip up to threshold, then grows by one, and a loss halves it.
type window struct {
	size, threshold int
	credit          int   // packets acknowledged towards the next one
	calm            int64 // losses before this packet have been paid for
	before          int   // the size before a timeout that may yet prove needless
}

func newWindow() window { return window{size: firstWindow, threshold: maxWindow} }

// grow counts n acknowledged packets, of so many that were in flight.
func (w *window) grow(n, flight int) {
	switch {
	case 2*flight < w.size: // the path has not been tried at this size
	case w.size < w.threshold:
		w.size = min(w.size+n, w.threshold)
	default:
		if w.credit += n; w.credit >= w.size {
			w.size, w.credit = min(w.size+1, maxWindow), w.credit-w.size
		}
	}
}

// lose counts the loss of a packet, once for all up to high.
func (w *window) lose(packet, high int64) {
	if packet >= w.calm {
		w.size = max(w.size/2, minWindow)
		w.threshold, w.credit, w.calm = w.size, 0, high
	}
}

// collapse leaves room for one packet, to ask whether the peer is there.
func (w *window) collapse(packet, high int64) {
	if w.before == 0 {
		w.before = w.size
		w.lose(packet, high)
	}
	w.size = 1
}

// restore undoes collapse.
func (w *window) restore() { w.size, w.threshold, w.calm = w.before, max(w.threshold, w.before), 0 }

// maxTimeout bounds the doubling of the timeout, so that a link that heals is soon used.
const maxTimeout = 250 * time.Millisecond

// roundTrip estimates the path's delay as TCP does (RFC 6298).
type roundTrip struct {
	mean, spread time.Duration
	doublings    int
}

func (r *roundTrip) sample(d time.Duration) {
	if r.mean == 0 {
		r.mean, r.spread = d, d/2
	}
	r.spread += ((r.mean - d).Abs() - r.spread) / 4
	r.mean += (d - r.mean) / 8
	r.doublings = 0
}

func (r *roundTrip) timeout(least time.Duration) time.Duration {
	plain := least + r.mean + 4*r.spread
	return min(plain<<min(r.doublings, 12), max(plain, maxTimeout))
}

// notReadyDelay returns the wait that the five bits of an RNR NAK stand for: 10, 20, 30, 40,
// 60, 80, 120 µs and so on. Zero is the longest.
func notReadyDelay(s Syndrome) time.Duration {
	switch code := s & 0x1f; code {
	case 0:
		return 655360 * time.Microsecond
	case 1:
		return 10 * time.Microsecond
	default:
		return time.Duration(2+code%2) * 10 * time.Microsecond << (code/2 - 1)
	}
}
