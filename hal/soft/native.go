package soft

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/kernel"
)

// A transfer is a one-sided operation that the wire does itself, in pieces. Data
// in a user's region goes as it is. Other data goes through slots if it is small,
// and is otherwise registered a piece at a time, or goes through slots if that fails.
const (
	registerFrom = 64 << 10
	maxPiece     = 1 << 20

	// These bound what a connection has with the wire, and so what a cancelled
	// transfer must wait for and how much memory is pinned.
	pieceWindow = 64
	byteWindow  = 4 << 20
)

type transfer struct {
	ticket hal.Ticket
	d      hal.Descriptor // what is left to cut into pieces
	lease  *lease
	cut    bool // nothing is left
	urgent bool // it is there to end lazy pieces
	orphan bool // it has been cancelled
	bounce bool // registering has failed
	pieces int  // with the wire
	holds  int  // of those, how many use the caller's memory
	value  uint64
	err    error
	place  fifo.Elem[*transfer]
}

type piece struct {
	transfer *transfer // nil once it has completed
	size     int
	slot     *slot
	sink     []byte      // where a get's slot is copied to
	region   *hal.Region // registered for this piece
	borrowed *pin        // or else a user's
	holds    bool
}

// mover is the half of a connection that makes transfers.
type mover struct {
	transfers fifo.List[*transfer] // all that have not ended
	uncut     fifo.Queue[*transfer]
	pieces    fifo.Queue[piece]
	first     uint64 // the number of the oldest piece
	orphans   int    // cancelled transfers that have not ended
	moving    int    // bytes in pieces
	lazy      bool   // the newest piece may not complete unprompted
	hurry     bool   // and should be prompted

	// A cancelled transfer takes its memory back by force when this has passed.
	deadline, reminded time.Time
}

// native reports whether the wire should do d itself.
func (c *conn) native(d *hal.Descriptor) bool {
	if d.Op == hal.OpServe {
		return false
	}
	need := [...]hal.Caps{hal.OpPut: hal.CapPut, hal.OpGet: hal.CapGet, hal.OpFetchAdd: hal.CapAtomics, hal.OpCompareSwap: hal.CapAtomics}[d.Op]
	if d.Op == hal.OpPut && d.Flags&hal.RaiseEvent != 0 {
		need |= hal.CapEvents
	}
	if d.Atomic() && d.Remote.Access != hal.DeviceAtomics {
		need |= hal.CapCoherent
	}
	if c.caps&need != need || d.Remote == nil {
		return c.caps&need == need
	}
	region, ok := d.Remote.Handle.(*imported)
	return ok && region.native != nil && !region.stale.Load() && (len(d.Data) > 0 || d.Op != hal.OpGet)
}

// packs reports whether d, which the wire could do, should share a packet instead. The first after
// a poll has no company. A put that goes this way still has the lazy ones before it ended.
func (p *Port) packs(c *conn, d *hal.Descriptor) bool {
	if len(d.Data) >= p.device.bare.Pack || c.sentAfter != p.polls || c.uncut.Len() > 0 || d.Atomic() && c.caps&hal.CapCoherent == 0 {
		return false
	}
	c.hurry = c.hurry || c.lazy && d.Op == hal.OpPut && d.Flags&hal.Lazy == 0
	return true
}

// move takes a native descriptor, or reports false if there is no room or no lease yet.
func (p *Port) move(c *conn, d *hal.Descriptor) bool {
	copied := d.Op == hal.OpPut && len(d.Data) <= p.limits.Inline
	if c.uncut.Len() >= maxRequests || copied && (c.uncut.Len() > 0 || !p.roomForPiece(c)) {
		return false
	}
	var l *lease
	var remote *hal.Remote
	if d.Remote != nil {
		region := d.Remote.Handle.(*imported)
		if l, remote = p.leaseFor(c, region), region.native; l == nil {
			return false
		}
		l.transfers++
	}
	p.begin(c, d, remote, l)
	c.unconfirmed = true
	p.cutPieces(c)
	p.schedule(c)
	return true
}

func (p *Port) begin(c *conn, d *hal.Descriptor, remote *hal.Remote, l *lease) *transfer {
	t := p.transfers.Get()
	if t == nil {
		t = new(transfer)
	}
	*t = transfer{ticket: d.Ticket(), d: *d, lease: l}
	t.d.Remote, t.d.Region, t.place.Value = remote, nil, t
	c.transfers.Push(&t.place)
	c.uncut.Push(t)
	return t
}

func (p *Port) roomForPiece(c *conn) bool {
	return c.pieces.Len() < pieceWindow && c.moving < byteWindow && p.pool.reserve(p.device, 1) == nil
}

// cutPieces fills the outbox, and reports whether it added anything.
func (p *Port) cutPieces(c *conn) (worked bool) {
	for c.uncut.Len() > 0 || c.hurry && c.lazy {
		if c.uncut.Len() == 0 {
			p.begin(c, &hal.Descriptor{Op: hal.OpPut, Conn: c.id}, nil, nil).urgent = true
		}
		t := *c.uncut.At(0)
		if t.lease != nil && t.lease.recalled && t.err == nil {
			t.err = statusErrors[statusKey]
		}
		if t.cut = t.err != nil; !t.cut && (!p.roomForPiece(c) || !p.cutPiece(c, t)) {
			break
		}
		if worked = true; t.cut {
			c.hurry = c.hurry || t.err != nil
			c.uncut.Pop()
			p.settle(c, t)
		}
	}
	c.hurry = c.hurry && c.lazy
	return worked
}

// cutPiece reports false if the piece has to wait for those before it.
func (p *Port) cutPiece(c *conn, t *transfer) bool {
	d, device := t.d, p.device
	get := d.Op == hal.OpGet
	n := min(len(d.Data), maxPiece, device.bare.MaxTransfer)
	if d.Flags&hal.RaiseEvent != 0 && t.pieces > 0 && c.caps&hal.CapStrict == 0 {
		return false // the event goes with the last piece, which must not overtake
	}
	next := piece{transfer: t}
	if get && n > 0 || n > p.limits.Inline || n > 0 && t.pieces > 0 {
		if next.borrowed = device.pinned.borrow(d.Data[:n], get); next.borrowed != nil {
			d.Region = next.borrowed.Region
		}
	}
	if d.Region == nil && n >= registerFrom && !t.bounce {
		access := hal.Source
		if get {
			access = hal.Sink
		}
		next.region, _ = device.wire.Register(d.Data[:n], access) // slots will do instead
		d.Region, t.bounce = next.region, next.region == nil
	}
	if next.holds = d.Region != nil; next.holds {
		t.holds++
		d.Data = d.Data[:n]
	} else if n > 0 {
		next.slot = p.pool.get()
		if n = min(n, len(next.slot.bytes)); get {
			next.sink = d.Data[:n]
		} else {
			kernel.Copy(next.slot.bytes, d.Data[:n])
		}
		d.Data, d.Region = next.slot.bytes[:n], next.slot.region
	}

	next.size, t.d.Data, t.d.Offset = n, t.d.Data[n:], t.d.Offset+uint64(n)
	t.cut = len(t.d.Data) == 0
	d.Cookie, d.Flags = pieceCookie|(c.first+uint64(c.pieces.Len())), hal.SignalRemote
	if t.cut {
		d.Flags |= t.d.Flags & hal.RaiseEvent
	}
	// A piece can be lazy while the windows are sure to take the one that ends it.
	c.lazy = d.Op == hal.OpPut && c.caps&hal.CapStrict != 0 && !t.urgent &&
		(!t.cut || t.ticket.Owed == 0 || t.ticket.Owed == hal.SignalRemote && t.d.Flags&hal.Lazy != 0) &&
		!next.holds && c.pieces.Len()%(pieceWindow/2) != pieceWindow/2-1 && p.pool.spare > 0
	if c.lazy {
		d.Flags |= hal.Lazy
	}
	t.pieces++
	c.moving += n
	c.pieces.Push(next)
	c.outbox = append(c.outbox, d)
	return true
}

// pieceDone takes the wire's completion of a piece.
func (p *Port) pieceDone(c *conn, number, value uint64, err error) {
	i := number - c.first
	if i >= uint64(c.pieces.Len()) || c.pieces.At(int(i)).transfer == nil {
		return
	}
	done := c.pieces.At(int(i))
	t := done.transfer
	if t.value = value; t.err == nil {
		t.err = err
	}
	if err != nil { // it may not have ended the lazy pieces before it
		c.lazy, c.hurry = c.caps&hal.CapStrict != 0, true
	}
	if done.borrowed != nil {
		done.borrowed.users.Add(-1)
	}
	if done.sink != nil && t.err == nil {
		kernel.Copy(done.sink, done.slot.bytes[:done.size])
	}
	if done.slot != nil {
		p.pool.put(done.slot)
	}
	if done.region != nil {
		t.err = errors.Join(t.err, p.device.wire.Deregister(done.region))
	}
	if t.pieces--; done.holds {
		t.holds--
	}
	c.moving -= done.size
	for *done = (piece{}); c.pieces.Len() > 0 && c.pieces.At(0).transfer == nil; c.first++ {
		c.pieces.Drop()
	}
	if !c.deadline.IsZero() {
		c.deadline = time.Now().Add(hal.CancelTimeout)
	}
	p.settle(c, t)
}

// settle reports what has become true of t.
func (p *Port) settle(c *conn, t *transfer) {
	switch {
	case t.holds > 0:
	case t.err != nil && (t.pieces == 0 || errors.Is(t.err, hal.ErrCanceled)), t.cut && t.pieces == 0:
		p.cq.Finish(&t.ticket, t.value, t.err)
	case t.cut && t.err == nil && t.d.Op == hal.OpPut:
		p.cq.Reusable(&t.ticket)
	}
	if t.cut && t.pieces == 0 {
		if t.place.Remove(); t.lease != nil {
			t.lease.transfers--
		}
		if t.orphan {
			c.orphans--
		}
		*t = transfer{}
		p.transfers.Put(t)
	}
}

// cancelTransfers gives back at once what the wire does not hold.
func (p *Port) cancelTransfers(c *conn, cookie uint64) {
	for e := c.transfers.Front(); e != nil; {
		t := e.Value
		if e = e.Next(); t.ticket.Cookie != cookie || t.ticket.Owed == 0 {
			continue
		}
		if !t.orphan {
			t.orphan, c.orphans, c.hurry = true, c.orphans+1, true
		}
		if t.err = hal.ErrCanceled; t.holds > 0 && c.deadline.IsZero() {
			c.deadline = time.Now().Add(hal.CancelTimeout)
		}
		p.settle(c, t)
		p.recallPieces(c, t)
		p.schedule(c)
	}
}

// recallPieces drops t's pieces that the wire has yet to take, and asks it for the others.
func (p *Port) recallPieces(c *conn, t *transfer) {
	for number := c.first + uint64(c.pieces.Len()); number > c.first; {
		if number--; c.pieces.At(int(number-c.first)).transfer != t {
			continue
		}
		i := slices.IndexFunc(c.outbox, func(d hal.Descriptor) bool { return d.Cookie == pieceCookie|number })
		if i < 0 {
			p.wire.Cancel(c.id, pieceCookie|number)
			continue
		}
		c.outbox = slices.Delete(c.outbox, i, i+1)
		p.pieceDone(c, number, 0, hal.ErrCanceled)
	}
}

var errReset = fmt.Errorf("%w: the connection was reset, to take back the memory of a cancelled transfer that had stalled", hal.ErrPeerLost)

// overdue reports whether a cancelled transfer's memory must be taken back by force.
func (p *Port) overdue(c *conn) bool {
	if c.deadline.IsZero() {
		return false
	}
	for e := c.transfers.Front(); e != nil; e = e.Next() {
		if t := e.Value; t.holds > 0 && errors.Is(t.err, hal.ErrCanceled) {
			if c.reminded != c.deadline {
				c.reminded = c.deadline
				time.AfterFunc(hal.CancelTimeout+time.Millisecond, p.standby.TakeOver) // in case the responder sleeps
			}
			return time.Now().After(c.deadline)
		}
	}
	c.deadline = time.Time{}
	return false
}

// dropTransfers ends the transfers of a connection that the wire has let go of.
func (p *Port) dropTransfers(c *conn, err error) {
	for c.pieces.Len() > 0 {
		p.pieceDone(c, c.first, 0, err)
	}
	for c.uncut.Len() > 0 {
		t := c.uncut.Pop()
		t.cut, t.err = true, cmp.Or(t.err, err)
		p.settle(c, t)
	}
}
