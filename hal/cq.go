package hal

import "slices"

// Limits of a CQ.
const (
	// CQDepth is how many unpolled completions make a CQ full.
	CQDepth = 4096

	// MaxRaised is how many different destination events a CQ holds unpolled.
	MaxRaised = 1 << 20
)

// Ticket is what a backend keeps of a descriptor in order to complete it.
type Ticket struct {
	Cookie uint64
	Conn   Conn
	Owed   Flags // the levels still to be reported
}

// Ticket returns the ticket for d.
func (d *Descriptor) Ticket() Ticket { return Ticket{d.Cookie, d.Conn, d.Flags & Signals} }

// CQ is a completion queue for backends to reuse. It reports each level of a
// ticket exactly once, and merges the rises of a destination event. It grows
// rather than overflow; a port bounds it by refusing descriptors while it is
// Full. The zero CQ is empty. It is not safe for concurrent use.
type CQ struct {
	entries []Completion
	head    int
	raised  map[uint32]uint64 // the counts of the Event entries
}

// Len returns the number of completions waiting.
func (q *CQ) Len() int { return len(q.entries) - q.head }

// Full reports whether the port should refuse descriptors until the next Poll.
func (q *CQ) Full() bool { return q.Len()-len(q.raised) >= CQDepth }

// Push adds a completion.
func (q *CQ) Push(c Completion) {
	if len(q.entries) == cap(q.entries) && q.head > len(q.entries)/2 {
		n := copy(q.entries, q.entries[q.head:])
		clear(q.entries[n:])
		q.entries, q.head = q.entries[:n], 0
	}
	q.entries = append(q.entries, c)
}

// Reusable reports the local level of t, if that is still owed.
func (q *CQ) Reusable(t *Ticket) {
	if t.Owed&SignalLocal != 0 {
		t.Owed &^= SignalLocal
		q.Push(Completion{Kind: LocalDone, Conn: t.Conn, Cookie: t.Cookie})
	}
}

// Finish reports every level of t that is still owed.
func (q *CQ) Finish(t *Ticket, value uint64, err error) {
	if t.Owed&SignalLocal != 0 {
		q.Push(Completion{Kind: LocalDone, Conn: t.Conn, Cookie: t.Cookie, Value: value, Err: err})
	}
	if t.Owed&SignalRemote != 0 {
		q.Push(Completion{Kind: RemoteDone, Conn: t.Conn, Cookie: t.Cookie, Value: value, Err: err})
	}
	t.Owed = 0
}

// Reject completes a descriptor that was wrong. One that asked for no
// completion gets a RemoteDone, so that the mistake is not lost.
func (q *CQ) Reject(d *Descriptor, err error) {
	t := d.Ticket()
	if t.Owed == 0 {
		t.Owed = SignalRemote
	}
	q.Finish(&t, 0, err)
}

// Fail completes a descriptor whose connection has failed, and reports whether
// it is taken: one that asked for no completion is not.
func (q *CQ) Fail(d *Descriptor, err error) bool {
	t := d.Ticket()
	q.Finish(&t, 0, err)
	return d.Flags&Signals != 0
}

// Raise counts one rise of a destination event. It reports false, and does
// nothing, if MaxRaised other events are waiting.
func (q *CQ) Raise(event uint32) bool {
	n := q.raised[event]
	if n == 0 {
		if len(q.raised) >= MaxRaised {
			return false
		}
		if q.raised == nil {
			q.raised = make(map[uint32]uint64)
		}
		q.Push(Completion{Kind: Event, Imm: event})
	}
	q.raised[event] = n + 1
	return true
}

// Forget drops the messages and the Broken of a connection that has been
// disconnected, since its name may be given to another.
func (q *CQ) Forget(conn Conn) {
	rest := slices.DeleteFunc(q.entries[q.head:], func(c Completion) bool {
		return c.Conn == conn && (c.Kind == Message || c.Kind == Broken)
	})
	q.entries = q.entries[:q.head+len(rest)]
}

// Drain moves the oldest completions to out and returns how many.
func (q *CQ) Drain(out []Completion) int {
	n := copy(out, q.entries[q.head:])
	clear(q.entries[q.head : q.head+n])
	if q.head += n; q.head == len(q.entries) {
		q.entries, q.head = q.entries[:0], 0
	}
	for i := 0; i < n && len(q.raised) > 0; i++ {
		if c := &out[i]; c.Kind == Event {
			c.Value = q.raised[c.Imm]
			delete(q.raised, c.Imm)
		}
	}
	return n
}
