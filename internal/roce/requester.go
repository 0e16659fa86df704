package roce

import (
	"bytes"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/kernel"
)

const (
	// MaxMessage bounds the Data of a Work.
	MaxMessage = 1 << 20

	// These bound the send queue, and so the copies that Abandon makes.
	maxWorks = 256
	maxBytes = 8 << 20

	// askEvery is the most packets between two that ask for an acknowledgement, and
	// the most that one read request asks for.
	askEvery = 32
)

// Work is a send, a write (hal.OpPut), a read (hal.OpGet) or an atomic.
type Work struct {
	Op     hal.Op
	HasImm bool
	Urgent bool // ask for its acknowledgement at once
	Imm    uint32
	RKey   uint32
	Data   []byte // the queue pair's until Done

	Addr, Operand, Compare uint64

	Ticket hal.Ticket // the caller's own
}

// span is a run of packets. The requester counts them from 0, and so never wraps.
type span struct{ first, end int64 }

type work struct {
	Work
	span
	size int
}

// requester is the half of a queue pair that sends requests. After a loss it goes back
// to the oldest packet that is not acknowledged, since a responder keeps none out of order.
type requester struct {
	works  fifo.Queue[work]
	cursor int              // the work that holds next
	asks   fifo.Queue[span] // the read and atomic requests that have been sent and not answered

	// All before acked is done, next is sent next, none from high on has ever been sent, and end is yet to be posted.
	acked, next, high, end int64
	unasked                int // packets since one asked for an acknowledgement

	window    window
	roundTrip roundTrip
	timed     int64 // the packet whose round trip is being timed, or -1
	timedAt   Time

	deadline Time
	paused   bool          // until deadline, by an RNR NAK
	silence  time.Duration // the sum of the timeouts since the peer last answered; a stopped process adds none
	repeated bool          // it has gone back, and nothing has been acknowledged since
	stray    int64         // the last answer that came beyond the gap
}

// Room reports whether Post may be called. A queue pair that has failed has none.
func (q *QP) Room() bool {
	return q.in.halted == 0 && q.out.works.Len() < maxWorks && (q.out.end-q.out.acked)*int64(q.MTU) < maxBytes
}

// Post queues w.
func (q *QP) Post(now Time, w *Work) {
	r := &q.out
	if r.acked == r.end {
		r.deadline = now + r.roundTrip.timeout(q.MinTimeout)
	}
	first := r.end
	r.end += int64(q.packets(len(w.Data)))
	r.works.Push(work{*w, span{first, r.end}, len(w.Data)})
}

// Abandon lets go of the Data of the work with that cookie, and returns its ticket, or nil.
// The work still runs, since its packets have their numbers.
func (q *QP) Abandon(cookie uint64) *hal.Ticket {
	for i := range q.out.works.Len() {
		if w := q.out.works.At(i); w.Ticket.Cookie == cookie && w.Ticket.Owed != 0 {
			if w.Op == hal.OpGet {
				w.Data = nil
			}
			w.Data = bytes.Clone(w.Data)
			return &w.Ticket
		}
	}
	return nil
}

// request sets p to the next request, if one may be sent.
func (q *QP) request(now Time, p *Packet) bool {
	r := &q.out
	room := r.acked + int64(r.window.size) - r.next
	if r.next == r.end || room <= 0 || r.paused {
		return false
	}
	w := r.works.At(r.cursor)
	offset, count := int(r.next-w.first)*q.MTU, int64(1)
	*p = Packet{PSN: q.SendPSN + uint32(r.next), Addr: w.Addr + uint64(offset), RKey: w.RKey, Imm: w.Imm, Operand: w.Operand, Compare: w.Compare}
	if w.Op <= hal.OpPut {
		last := r.next+1 == w.end
		p.Opcode, p.Length, p.Payload = segment(w, offset == 0, last), uint32(w.size), w.Data[offset:min(offset+q.MTU, w.size)]
		r.unasked++
		p.AckReq = last && w.Urgent || room == 1 || r.unasked >= min(r.window.size/2, askEvery) ||
			r.next+1 == r.end && (!q.AcksUnasked || r.next < r.high)
	} else {
		if count = q.ask(w, room); count == 0 {
			return false
		}
		p.Opcode = [...]Opcode{hal.OpGet: opReadRequest, hal.OpFetchAdd: opFetchAdd, hal.OpCompareSwap: opCompareSwap}[w.Op]
		p.Length, p.AckReq = uint32(min(int(count)*q.MTU, w.size-offset)), true
	}
	if p.AckReq {
		if r.unasked = 0; r.timed < 0 && r.next >= r.high {
			r.timed, r.timedAt = r.next, now
		}
	}
	if r.next < r.high {
		q.Resent++
	}
	if r.next += count; r.next == w.end {
		r.cursor++
	}
	r.high = max(r.high, r.next)
	return true
}

// segment returns the opcode of a packet of a send or a write.
func segment(w *work, first, last bool) Opcode {
	o := SendMiddle
	switch {
	case first && last:
		o = opSendOnly
	case first:
		o = opSendFirst
	case last:
		o = opSendLast
	}
	if last && w.HasImm {
		o++
	}
	if w.Op == hal.OpPut {
		o += opWriteFirst
	}
	return o
}

// ask returns how many packets the next request of a read or an atomic is for, or 0 if it must wait.
// A responder answers as fast as it can, so a read is cut to fit the window. A request
// that is repeated ends where it first did, since a NIC checks it against that.
func (q *QP) ask(w *work, room int64) int64 {
	r := &q.out
	for i := 0; r.next < r.high; i++ {
		if end := r.asks.At(i).end; r.next < end {
			return end - r.next
		}
	}
	count := min(w.end-r.next, int64(max(1, r.window.size/4)), askEvery)
	if count > room || r.asks.Len() >= q.ReadsOut {
		return 0
	}
	r.asks.Push(span{r.next, r.next + count})
	return count
}

// answered takes an acknowledgement, an atomic's result or a read's data.
func (q *QP) answered(now Time, p *Packet) {
	r := &q.out
	n := r.acked + int64(distance(p.PSN, q.SendPSN+uint32(r.acked)))
	if n < r.acked || n >= r.high {
		return
	}
	through := n // any answer acknowledges all before it
	if p.Opcode == opAck && p.Syndrome.OK() {
		through++
	}
	if r.asks.Len() > 0 { // but cannot stand in for data
		q.advance(now, min(through, r.asks.At(0).first), 0)
	} else {
		q.advance(now, through, 0)
	}
	switch s := p.Syndrome; {
	case !s.OK() && !s.notReady() && s != nakSequence:
		var refused *Work
		if r.seek(n); s == nakAccess {
			refused = &r.works.At(r.cursor).Work
		}
		if s == nakOperation {
			q.fail(nakOperation, nil, "the connection has ended at the other end")
		} else {
			q.fail(nakOperation, refused, "the other end has refused a request: %v", s)
		}
	case r.acked < through || s == nakSequence:
		r.goBack(n)
	case s.notReady():
		q.RNR++
		r.seek(n)
		r.paused, r.deadline, r.silence, r.timed = true, now+notReadyDelay(s), 0, -1
	case p.Opcode != opAck:
		q.deliver(now, p)
	}
}

// deliver takes the answer that is due. Its opcode's place in the message does not count, since
// responders differ in how they start a read that is repeated.
func (q *QP) deliver(now Time, p *Packet) {
	r := &q.out
	w := r.works.At(0)
	offset := int(r.acked-w.first) * q.MTU
	if w.Op <= hal.OpPut || (w.Op == hal.OpGet) == (p.Opcode == opAtomicAck) || len(p.Payload) != min(q.MTU, w.size-offset) {
		q.fail(nakOperation, nil, "its answer, %v with %d bytes, does not fit the request", p.Opcode, len(p.Payload))
		return
	}
	if w.Data != nil {
		kernel.Copy(w.Data[offset:], p.Payload)
	}
	if r.asks.At(0).end == r.acked+1 {
		r.asks.Drop()
	}
	q.advance(now, r.acked+1, p.Operand)
}

// advance counts all before that packet as done.
func (q *QP) advance(now Time, to int64, value uint64) {
	r := &q.out
	if to <= r.acked {
		return
	}
	if r.timed >= 0 && r.timed < to {
		r.roundTrip.sample(now - r.timedAt)
		r.timed = -1
	}
	r.window.grow(int(to-r.acked), int(r.next-r.acked))
	r.acked, r.silence, r.repeated, r.paused = to, 0, false, false
	for ; r.works.Len() > 0 && r.works.At(0).end <= to; r.cursor-- {
		w := r.works.At(0)
		q.host.Done(&w.Work, value)
		w.Data = nil
		r.works.Drop()
	}
	if r.next < to && r.window.before > 0 {
		// The peer has more than was sent again, so it was only late.
		r.window.restore()
		r.seek(r.high)
	} else if r.next < to {
		r.seek(to)
	}
	if r.window.before, r.deadline = 0, Never; to < r.end {
		r.deadline = now + r.roundTrip.timeout(q.MinTimeout)
	}
}

// seek makes that packet the next.
func (r *requester) seek(packet int64) {
	for r.next, r.cursor = packet, 0; r.cursor < r.works.Len() && r.works.At(r.cursor).end <= packet; {
		r.cursor++
	}
}

// goBack follows an answer that shows a gap. All the answers that were on their way show
// it too; only one that starts over shows that the repeat was lost as well.
func (r *requester) goBack(answer int64) {
	if !r.repeated || answer < r.stray {
		r.window.lose(r.acked, r.high)
		r.seek(r.acked)
		r.repeated, r.timed = true, -1
	}
	r.stray = answer
}

func (q *QP) timeOut(now Time) {
	r := &q.out
	if !r.paused {
		if r.silence += r.roundTrip.timeout(q.MinTimeout); r.silence >= q.GiveUp {
			q.fail(nakOperation, nil, "no answer for %v: the peer has gone, or the path drops UDP port %d or packets of %d bytes", q.GiveUp, Port, q.MTU)
			return
		}
		q.Timeouts++
		r.roundTrip.doublings++
		r.window.collapse(r.acked, r.high)
		r.seek(r.acked)
	}
	r.paused, r.repeated, r.timed, r.deadline = false, false, -1, now+r.roundTrip.timeout(q.MinTimeout)
}
