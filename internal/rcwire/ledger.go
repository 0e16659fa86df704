package rcwire

import (
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// Ledger completes a connection's descriptors as their requests end, in order. A write's
// end says that the far NIC has it, and only a read after it says that the far CPU sees it.
type Ledger struct{ unflushed fifo.Queue[hal.Ticket] }

// Retire reports what the end of a request to that peer has made true.
func (l *Ledger) Retire(cq *hal.CQ, peer *Address, op hal.Op, t *hal.Ticket, value uint64) {
	if op == hal.OpPut && peer.FlushAddr != 0 {
		if cq.Reusable(t); t.Owed != 0 {
			l.unflushed.Push(*t)
		}
		return
	}
	for op != hal.OpSend && l.unflushed.Len() > 0 {
		cq.Finish(l.unflushed.At(0), 0, nil)
		l.unflushed.Drop()
	}
	cq.Finish(t, value, nil)
}

// Awaited reports whether d is a put whose poster waits to learn that it is visible.
func Awaited(d *hal.Descriptor) bool {
	return d.Op == hal.OpPut && d.Flags&(hal.SignalRemote|hal.Lazy) == hal.SignalRemote
}

// Covered reports whether the first of batch can leave that to the put after it, since one read makes
// all the puts before it visible. A large one cannot, so that its progress shows.
func Covered(batch []hal.Descriptor) bool {
	return len(batch) > 1 && len(batch[0].Data) <= FrameSize && batch[1].Conn == batch[0].Conn && Awaited(&batch[1])
}
