package soft

import (
	"context"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/spin"
)

type conn struct {
	id      hal.Conn
	caps    hal.Caps // what both ends' wires do themselves
	err     error    // set once broken
	sending fifo.Elem[*conn]

	unconfirmed bool // something has been posted that its poster may not wait for
	parting     bool // the goodbye has been packed

	origin
	target
	mailbox
	packer
	unpacker
	mover
	leases
}

// hasWork reports whether c belongs in Port.sending.
func (c *conn) hasWork() bool {
	return c.due || c.sent < c.requests.Len() || c.open != nil || len(c.outbox) > 0 || c.uncut.Len() > 0 ||
		c.taken >= messageCredit/4 || len(c.recalls)+len(c.recalled) > 0 || c.hurry || !c.deadline.IsZero()
}

func (p *Port) conn(id hal.Conn) *conn {
	if int(id) < len(p.conns) {
		return p.conns[id]
	}
	return nil
}

// greeting is what two wrapped devices swap before their wires connect.
type greeting struct {
	Version     uint8
	Caps        hal.Caps
	PacketSize  uint32
	FirstPacket uint32
}

const greetingVersion = 1

// minPacket keeps a record within the window.
const minPacket = 64

// Connect implements hal.Port.
func (p *Port) Connect(ctx context.Context, id hal.Conn, h hal.Handshake) error {
	c := &conn{id: id}
	c.sending.Value = c
	if p.device != nil {
		if err := p.device.greet(ctx, c, h); err != nil {
			return err
		}
	}
	if err := p.add(c); err != nil {
		return err
	}
	err := p.wire.Connect(ctx, id, h)
	if err != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.remove(c)
	}
	return err
}

func (d *device) greet(ctx context.Context, c *conn, h hal.Handshake) error {
	// The first number is just short of the wrap, so that every connection tries it.
	mine := greeting{greetingVersion, d.info.Native, uint32(min(d.bare.MaxSend, maxRecord)), -rand.Uint32N(100)}
	encoded, _ := binary.Append(nil, binary.LittleEndian, mine) // its size is fixed
	encoded, err := h.Swap(ctx, encoded)
	if err != nil {
		return err
	}
	var theirs greeting
	if _, err := binary.Decode(encoded, binary.LittleEndian, &theirs); err != nil || theirs.Version != greetingVersion {
		return fmt.Errorf("%w: its greeting is not of version %d", hal.ErrProtocol, greetingVersion)
	}
	c.caps, c.packetSize = mine.Caps&theirs.Caps, int(min(mine.PacketSize, theirs.PacketSize))
	c.oldest, c.expected = mine.FirstPacket, theirs.FirstPacket
	if c.packetSize < minPacket || c.packetSize*packetWindow < 2*d.info.Limits.Inline {
		return fmt.Errorf("%w: sends of %d bytes are too small", hal.ErrUnusable, c.packetSize)
	}
	return nil
}

func (p *Port) add(c *conn) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	switch {
	case p.closed:
		return errClosed
	case p.conn(c.id) != nil:
		return fmt.Errorf("%w: connection %d is in use", hal.ErrInvalid, c.id)
	}
	if p.device != nil && len(p.pool.slabs) == 0 {
		if err := p.pool.reserve(p.device, slabSlots); err != nil {
			return err
		}
	}
	p.conns = append(p.conns, make([]*conn, max(0, int(c.id)+1-len(p.conns)))...)
	p.conns[c.id] = c
	return nil
}

// Disconnect implements hal.Port.
func (p *Port) Disconnect(id hal.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.conn(id)
	if c == nil {
		return
	}
	// A peer that has left may have sent events just before.
	if p.serve(); c.err == nil {
		p.sayGoodbye(c)
		p.wire.Disconnect(id)
	}
	p.remove(c)
}

func (p *Port) remove(c *conn) {
	p.end(c, errClosed)
	p.conns[c.id] = nil
	p.cq.Forget(c.id)
	p.touch()
}

// end fails all that c has outstanding. The wire has let go of it.
func (p *Port) end(c *conn, err error) {
	c.err = err
	c.sending.Remove()
	for c.requests.Len() > 0 {
		r := c.requests.Pop()
		p.cq.Finish(&r.ticket, 0, err)
	}
	p.dropTransfers(c, err)
	p.dropPackets(c)
	for id := range c.given {
		p.leaseReturned(c, id)
	}
	c.origin, c.target, c.unpacker, c.leases = origin{}, target{}, unpacker{}, leases{}
}

var errGoodbye = fmt.Errorf("%w: it has hung up", hal.ErrPeerLost)

// sayGoodbye tells the peer of the end, which some wires do not.
func (p *Port) sayGoodbye(c *conn) {
	if p.device != nil && !c.parting && p.emit(c, &frame{kind: kindGoodbye}) {
		c.parting = true
		p.seal(c)
		p.flush(c)
	}
}

// part gives what has been posted time to arrive, before Close.
func (p *Port) part() {
	if p.device == nil {
		return
	}
	var backoff spin.Backoff
	for start := time.Now(); time.Since(start) < hal.CloseTimeout; {
		waiting := slices.DeleteFunc(slices.Clone(p.conns), func(c *conn) bool {
			if c == nil || c.err != nil {
				return true
			}
			// Transfers whose poster waits for them end with the port, and do not hold it up.
			for e := c.transfers.Front(); e != nil; e = e.Next() {
				if e.Value.ticket.Owed == 0 && e.Value.err == nil && c.caps&hal.CapStrict == 0 {
					return false
				}
			}
			p.sayGoodbye(c)
			return !c.unconfirmed || c.parting && c.packets.Len() == 0
		})
		if len(waiting) == 0 {
			return
		}
		if _, worked := p.step(); worked {
			backoff.Reset()
		} else if !backoff.Wait() {
			time.Sleep(100 * time.Microsecond)
		}
	}
}
