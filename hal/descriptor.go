package hal

import (
	"fmt"
	"time"
)

const (
	// CancelTimeout bounds how long a port holds memory after Port.Cancel while
	// its device makes no progress.
	CancelTimeout = 100 * time.Millisecond

	// CloseTimeout bounds how long Port.Close waits for sends to arrive.
	CloseTimeout = 2 * time.Second
)

// Op is what a descriptor does.
type Op uint8

// Sends on one connection arrive in order. The other operations have no order,
// among themselves or with sends, and neither have the bytes within one.
const (
	OpSend        Op = iota // deliver Imm, Header and Data as one message
	OpPut                   // write Data at Offset of Remote
	OpGet                   // fill Data from Offset of Remote
	OpFetchAdd              // add Operand to the 64-bit word at Offset of Remote
	OpCompareSwap           // store Operand in that word if it equals Compare
	OpServe                 // have the Service of Remote's region fill Reply from Data
)

// Flags modify a descriptor.
type Flags uint8

// A descriptor gets exactly one completion for each level that it asks for,
// the local one first, whether it succeeds or fails, and on close too. Gets, atomics
// and services must ask for one; either level then means that the result is there.
const (
	SignalLocal  Flags = 1 << iota // ask for a LocalDone
	SignalRemote                   // ask for a RemoteDone

	// RaiseEvent makes a put raise the destination event Imm at the peer's port,
	// once its own data is visible there. With no Data it needs no Remote.
	RaiseEvent

	// Lazy lets the port put a put's RemoteDone off until that of a later put on
	// the connection that is not lazy. One with no Data and no Remote will do.
	Lazy

	// Signals is both levels.
	Signals = SignalLocal | SignalRemote
)

// Descriptor is one operation for Port.Post.
type Descriptor struct {
	Op     Op
	Flags  Flags
	Conn   Conn
	Imm    uint32 // a send's immediate value, or a put's destination event
	Cookie uint64 // comes back in the completions

	Header []byte  // sends only: at most MaxHeader bytes that go before Data
	Data   []byte  // the local memory
	Region *Region // the region that holds Data, or nil
	Reply  []byte  // OpServe only. It and Data have up to Limits.Inline bytes each.

	Remote           *Remote
	Offset           uint64
	Operand, Compare uint64
}

// MaxHeader bounds Descriptor.Header.
const MaxHeader = 320

// Atomic reports whether d is a fetch-add or a compare-swap.
func (d *Descriptor) Atomic() bool { return d.Op == OpFetchAdd || d.Op == OpCompareSwap }

// Check returns what is wrong with d on a device with those limits, or nil.
func (d *Descriptor) Check(limits *Limits) error {
	n := len(d.Header) + len(d.Data)
	switch {
	case d.Op > OpServe:
		return fmt.Errorf("%w: operation %d", ErrInvalid, d.Op)
	case d.Flags&Signals == 0 && (d.Op > OpPut || n > limits.Inline):
		return fmt.Errorf("%w: only sends and puts of up to %d bytes may go without a completion", ErrInvalid, limits.Inline)
	case d.Op == OpSend && len(d.Header) > MaxHeader:
		return fmt.Errorf("%w: header of %d bytes, limit %d", ErrTooLarge, len(d.Header), MaxHeader)
	case d.Op == OpSend && n > limits.MaxSend:
		return fmt.Errorf("%w: send of %d bytes, limit %d", ErrTooLarge, n, limits.MaxSend)
	case d.Op == OpSend, d.Op == OpPut && n == 0 && d.Remote == nil:
		return nil
	case d.Remote == nil:
		return fmt.Errorf("%w: no remote region", ErrInvalid)
	case d.Op == OpServe && max(n, len(d.Reply)) > limits.Inline:
		return fmt.Errorf("%w: a request of %d bytes and a reply of %d, limit %d", ErrTooLarge, n, len(d.Reply), limits.Inline)
	case d.Op == OpServe:
		return nil
	}
	return CheckAccess(d.Op, d.Offset, uint64(len(d.Data)), d.Remote.Size, d.Remote.Access)
}

// Kind says what a completion reports.
type Kind uint8

// The kinds of completion, with the fields that each sets.
const (
	// Message is a send from the peer: Conn, Imm and Data. Data is lent until the
	// next Poll. A peer that shares memory can change it meanwhile, so read each
	// field of a header once.
	Message Kind = iota

	// Event says that destination event Imm has risen by Value.
	Event

	// LocalDone says that a descriptor's Data is the caller's again: Conn, Cookie
	// and Err, and an atomic's former word in Value.
	LocalDone

	// RemoteDone is like LocalDone, and adds that the target's CPU sees the put,
	// or that the message is in the target's port.
	RemoteDone

	// Broken says that Conn has failed with Err. It comes once, after the
	// connection's last message, and the event of each put that had completed
	// remotely. Its descriptors fail from then on, and other connections go on. The caller still calls Disconnect.
	Broken

	// Progress says only that the port has worked for its peers, and may have more to report.
	Progress
)

// Completion is one result of Port.Poll.
type Completion struct {
	Kind   Kind
	Conn   Conn
	Imm    uint32
	Cookie uint64
	Value  uint64
	Data   []byte
	Err    error
}
