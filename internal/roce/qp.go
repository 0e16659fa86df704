package roce

import (
	"fmt"
	"math"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// Time is the caller's clock, which starts anywhere from 0 and never goes back.
type Time = time.Duration

// Never is the deadline of a queue pair that waits for nothing.
const Never Time = math.MaxInt64

// ReadsIn is how many reads and atomics a queue pair serves at once.
const ReadsIn = 64

// Config is what the two ends have agreed on, and this end's patience.
type Config struct {
	PeerQP              uint32
	SendPSN, ReceivePSN uint32
	MTU                 int
	ReadsOut            int // the peer's ReadsIn

	// AcksUnasked says that the peer acknowledges within a moment what does not ask
	// for it, as this package does. Otherwise the last packet of every burst asks.
	AcksUnasked bool

	// A lost packet is sent again after MinTimeout beyond the round trip's time. The
	// connection fails when nothing has been acknowledged for GiveUp.
	MinTimeout, GiveUp time.Duration
}

// Host is what a queue pair reports to. Its methods do not call the queue pair.
type Host interface {
	// Buffer lends memory for the next message, or returns nil if it has none for now.
	Buffer() []byte

	// Message gives that back, cut to the message's size.
	Message(data []byte, imm uint32)

	// Event reports a write with an immediate, or returns false if it cannot take one now.
	Event(imm uint32) bool

	// Done reports each Work in order, with an atomic's former word.
	Done(w *Work, value uint64)

	// Failed reports the end of the connection, once. If the peer has refused the key,
	// the range or the access of a Work, that comes with it.
	Failed(err error, refused *Work)
}

// Stats counts a queue pair's troubles.
type Stats struct {
	Resent   uint64 // packets
	Timeouts uint64
	RNR      uint64 // the times that the peer had no buffer
}

// QP is one end of a reliable connection. It is not safe for concurrent use.
type QP struct {
	Config
	Stats
	host   Host
	memory *Memory
	out    requester
	in     responder
	turn   bool // of the requester, so that neither half starves the other
}

// NewQP returns a queue pair that is ready to send and receive.
func NewQP(config Config, host Host, memory *Memory) *QP {
	return &QP{
		Config: config, host: host, memory: memory,
		out: requester{window: newWindow(), deadline: Never, timed: -1},
		in:  responder{expected: config.ReceivePSN, plain: config.ReceivePSN - 1, ackDue: Never},
	}
}

// Receive takes a packet whose ICRC, source and queue pair are right. It does not keep it.
func (q *QP) Receive(now Time, p *Packet) {
	switch {
	case p.Opcode >= otherTransports || p.PKey|0x8000 != defaultPKey: // the top bit says only that it is a full member
	case p.Opcode >= opReadFirst && p.Opcode <= opAtomicAck:
		q.answered(now, p)
	default:
		q.requested(now, p)
	}
}

// Next reports whether there is a packet to send, and sets p to it. The payload is
// good until the next call of the queue pair or its Memory.
func (q *QP) Next(now Time, p *Packet) bool {
	if q.turn = !q.turn; q.turn && q.request(now, p) || q.respond(p) || !q.turn && q.request(now, p) {
		p.QP, p.PKey = q.PeerQP, defaultPKey
		return true
	}
	return false
}

// Deadline returns when Expire is next due.
func (q *QP) Deadline() Time { return min(q.out.deadline, q.in.ackDue) }

// Expire runs the timers that are due. Hand over the packets that have come first.
func (q *QP) Expire(now Time) {
	if now >= q.in.ackDue {
		q.in.acknowledge(syndromeAck)
	}
	if now >= q.out.deadline {
		q.timeOut(now)
	}
}

// Close drops all work, and returns the buffer of a message that had begun, if any. From then on
// the queue pair calls no Host and touches no memory. It can still be kept for a while: it
// repeats a lost last acknowledgement, and tells a peer that sends more of the end.
func (q *QP) Close() (buffer []byte) {
	q.halt(nakOperation)
	buffer, q.in.buffer = q.in.buffer, nil
	return buffer
}

func (q *QP) halt(answer Syndrome) {
	if q.in.halted == 0 {
		q.out, q.in.halted = requester{deadline: Never}, answer
		q.in.dropReplies(0)
	}
}

func (q *QP) fail(answer Syndrome, refused *Work, format string, args ...any) {
	q.host.Failed(fmt.Errorf("%w: %s", hal.ErrPeerLost, fmt.Sprintf(format, args...)), refused)
	q.halt(answer)
}

// packets returns how many packets carry n bytes.
func (q *QP) packets(n int) int { return max(1, (n+q.MTU-1)/q.MTU) }
