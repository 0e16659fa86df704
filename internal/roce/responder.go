package roce

import (
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/kernel"
)

const (
	// ackDelay is how long an acknowledgement that nobody asked for waits for more to cover.
	ackDelay = 500 * time.Microsecond

	// notReady asks for a pause of 640 µs.
	notReady = syndromeRNR | 12
)

// responder is the half of a queue pair that serves requests.
type responder struct {
	expected uint32 // the next PSN
	messages uint32 // how many have ended: the MSN

	// The send or write that has begun.
	within, writing bool
	buffer          []byte
	filled          int
	addr            uint64
	rkey, left      uint32

	replies fifo.Queue[reply]
	results []result // of the last ReadsIn atomics, for a requester that asks again
	oldest  int      // of those

	// One acknowledgement, after the replies, covers all that has come. It names the last packet of a send
	// or a write: soft-RoCE takes one that names a read or an atomic for its end, with or without the data.
	plain  uint32
	owed   bool
	says   Syndrome
	ackDue Time

	gap    bool     // a NAK has been made, and the packet that it names has not come
	halted Syndrome // once the connection has ended, the answer to any new request
}

// reply is a read whose data has yet to leave, an atomic's result, or the NAK of a repeated read.
type reply struct {
	opcode     Opcode // of its next packet
	says       Syndrome
	psn, msn   uint32
	rkey, left uint32
	addr       uint64 // or the result
}

type result struct {
	psn   uint32
	value uint64
}

func (r *responder) acknowledge(s Syndrome) {
	if !r.owed || r.says.OK() { // a NAK acknowledges as much
		r.says = s
	}
	r.owed, r.ackDue = true, Never
}

// dropReplies keeps the n oldest.
func (r *responder) dropReplies(keep int) {
	for i := range r.replies.Len() {
		if oldest := r.replies.Pop(); i < keep {
			r.replies.Push(oldest)
		}
	}
}

// requested takes a packet of a request.
func (q *QP) requested(now Time, p *Packet) {
	r := &q.in
	switch ahead := distance(p.PSN, r.expected); {
	case ahead < 0:
		q.repeated(p, -ahead)
	case r.halted != 0:
		r.acknowledge(r.halted)
	case ahead > 0 && !r.gap:
		r.gap = true
		r.acknowledge(nakSequence)
	case ahead > 0, p.Opcode.Is(bare) && r.replies.Len() >= 2*ReadsIn: // as if it were lost
	default:
		r.gap, r.says = false, syndromeAck
		switch s := q.execute(p); {
		case s == notReady:
			r.gap = true
			r.acknowledge(s)
		case s != syndromeAck:
			q.fail(s, nil, "its request, %v, was refused: %v", p.Opcode, s)
			r.acknowledge(s)
		case p.Opcode.Is(bare): // its reply acknowledges all before it
			r.owed, r.ackDue = false, Never
		case p.AckReq:
			r.acknowledge(syndromeAck)
		case !r.owed:
			r.ackDue = min(r.ackDue, now+ackDelay)
		}
	}
}

// execute runs the packet that is due, or returns why not.
func (q *QP) execute(p *Packet) (s Syndrome) {
	r, o, count := &q.in, p.Opcode, 1
	writes := o >= opWriteFirst
	switch n := len(p.Payload); {
	case o > opFetchAdd, o.Is(isFirst) == r.within, r.within && writes != r.writing, n > q.MTU, n < q.MTU && !o.Is(isLast):
		return nakInvalid
	case o == opReadRequest:
		if count = q.packets(int(p.Length)); count >= 1<<23 {
			return nakInvalid
		}
		s = q.read(p, r.messages+1)
	case o.Is(hasOperands):
		s = q.atomic(p)
	case writes:
		s = q.write(p)
	default:
		s = q.send(p)
	}
	if s == syndromeAck {
		if !o.Is(bare) {
			r.plain = r.expected
		}
		if r.expected, r.within, r.writing = r.expected+uint32(count), !o.Is(isLast), writes; !r.within {
			r.messages++
		}
	}
	return s
}

func (q *QP) send(p *Packet) Syndrome {
	r := &q.in
	if p.Opcode.Is(isFirst) {
		if r.buffer, r.filled = q.host.Buffer(), 0; r.buffer == nil {
			return notReady
		}
	}
	if len(p.Payload) > len(r.buffer)-r.filled {
		return nakInvalid
	}
	if r.filled += copy(r.buffer[r.filled:], p.Payload); p.Opcode.Is(isLast) {
		q.host.Message(r.buffer[:r.filled], p.Imm)
		r.buffer = nil
	}
	return syndromeAck
}

// write checks all that is left of the message, so one that does not fit changes nothing.
func (q *QP) write(p *Packet) Syndrome {
	r, n := &q.in, uint32(len(p.Payload))
	if p.Opcode.Is(isFirst) {
		r.addr, r.rkey, r.left = p.Addr, p.RKey, p.Length
	}
	if n > r.left || (n == r.left) != p.Opcode.Is(isLast) {
		return nakInvalid
	}
	mem, ok := q.memory.find(hal.OpPut, r.rkey, r.addr, r.left)
	if !ok {
		return nakAccess
	}
	if kernel.Copy(mem, p.Payload); p.Opcode.Is(hasImm) && !q.host.Event(p.Imm) {
		return notReady
	}
	r.addr, r.left = r.addr+uint64(n), r.left-n
	return syndromeAck
}

func (q *QP) read(p *Packet, msn uint32) Syndrome {
	if _, ok := q.memory.find(hal.OpGet, p.RKey, p.Addr, p.Length); !ok {
		return nakAccess
	}
	q.in.replies.Push(reply{opReadFirst, syndromeAck, p.PSN, msn, p.RKey, p.Length, p.Addr})
	return syndromeAck
}

func (q *QP) atomic(p *Packet) Syndrome {
	r, op := &q.in, hal.OpFetchAdd
	if p.Opcode == opCompareSwap {
		op = hal.OpCompareSwap
	}
	if p.Addr%8 != 0 {
		return nakInvalid
	}
	word, ok := q.memory.find(op, p.RKey, p.Addr, 8)
	if !ok {
		return nakAccess
	}
	done := result{p.PSN, hal.Apply(op, word, p.Operand, p.Compare)}
	if len(r.results) < ReadsIn {
		r.results = append(r.results, done)
	} else {
		r.results[r.oldest], r.oldest = done, (r.oldest+1)%ReadsIn
	}
	r.replies.Push(reply{opcode: opAtomicAck, says: syndromeAck, psn: p.PSN, msn: r.messages + 1, addr: done.value})
	return syndromeAck
}

// repeated answers again a request that has run, which lies so many packets back. It may
// only have been long on its way, so nothing that is wrong with it ends the connection.
func (q *QP) repeated(p *Packet, behind int) {
	r := &q.in
	if !p.Opcode.Is(bare) {
		if p.AckReq || r.halted != 0 {
			r.acknowledge(syndromeAck)
		}
		return
	}
	// The requester has gone back, and will ask again for all that follows.
	keep := 0
	for keep < r.replies.Len() && distance(r.replies.At(keep).psn, p.PSN) < 0 {
		keep++
	}
	r.dropReplies(min(keep, 2*ReadsIn))
	switch {
	case r.halted != 0:
		r.replies.Push(reply{opcode: opAck, says: r.halted, psn: p.PSN, msn: r.messages})
	case p.Opcode != opReadRequest:
		// The newest counts: after a wrap, an older one may have the same number.
		for i := len(r.results) - 1; i >= 0; i-- {
			if done := r.results[(r.oldest+i)%len(r.results)]; done.psn == p.PSN {
				r.replies.Push(reply{opcode: opAtomicAck, says: syndromeAck, psn: p.PSN, msn: r.messages, addr: done.value})
				return
			}
		}
	case q.packets(int(p.Length)) <= behind && q.read(p, r.messages) != syndromeAck:
		r.replies.Push(reply{opcode: opAck, says: nakAccess, psn: p.PSN, msn: r.messages})
	}
}

// respond sets p to the next answer, if there is one.
func (q *QP) respond(p *Packet) bool {
	r := &q.in
	if r.replies.Len() == 0 {
		if !r.owed {
			return false
		}
		if *p = (Packet{Opcode: opAck, Syndrome: r.says, PSN: r.expected, MSN: r.messages}); r.says.OK() {
			p.PSN = r.plain
		}
		r.owed = false
		return true
	}
	a := r.replies.At(0)
	*p = Packet{Opcode: a.opcode, Syndrome: a.says, PSN: a.psn, MSN: a.msn, Operand: a.addr}
	if a.opcode < opAck {
		n := min(a.left, uint32(q.MTU))
		data, ok := q.memory.find(hal.OpGet, a.rkey, a.addr, n)
		switch p.Payload = data; {
		case !ok: // it has been withdrawn since
			p.Opcode, p.Syndrome = opAck, nakAccess
		case n < a.left:
			a.opcode, a.psn, a.addr, a.left = opReadMiddle, a.psn+1, a.addr+uint64(n), a.left-n
			return true
		case a.opcode == opReadFirst:
			p.Opcode = opReadOnly
		default:
			p.Opcode = opReadLast
		}
	}
	r.replies.Drop()
	return true
}
