package soft

import (
	"encoding/binary"
	"fmt"
	"slices"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/kernel"
)

// On a network, frames travel as a stream of records, each the frame's immediate
// value and length, of 32 bits and little-endian, then its bytes. The value is inverted,
// since Wireshark takes two zeros there for a sign of Ethernet over RDMA. The stream is cut
// into packets, the wire's sends, whose immediate values count up from a
// handshake's. So small frames share a packet, and a large one spans several where
// the wire's are tiny.
const (
	recordHeader = 8
	maxRecord    = 64 << 10

	// packetWindow is how many packets a connection has queued or in flight. It is
	// also how far ahead of a late one the others can arrive.
	packetWindow = 64

	// postBatch is how many descriptors are worth a post before the next poll.
	postBatch = 16
)

// packer is the sending half of a connection's stream.
type packer struct {
	packetSize int
	open       *slot // the packet that is being filled
	filled     int
	packets    fifo.Queue[*slot] // the window; nil for those that the wire is done with
	oldest     uint32            // the number of the first of them

	outbox []hal.Descriptor // for the wire, which has yet to take them

	// The first send after each of the owner's polls leaves at once, and later ones
	// wait for company. This is the number of the poll before the last send.
	sentAfter uint64
}

// A cookie for the wire is a packet's number, or this bit and a piece's.
const pieceCookie = 1 << 63

// pack adds a record to the stream, or reports false if there is no room.
func (p *Port) pack(c *conn, imm uint32, header, data []byte) bool {
	n := recordHeader + len(header) + len(data)
	if c.open == nil || c.filled+n > c.packetSize {
		p.seal(c)
		need := (n + c.packetSize - 1) / c.packetSize
		if c.packets.Len()+need > packetWindow || p.pool.reserve(p.device, need) != nil {
			return false
		}
		c.open = p.pool.get()
	}
	var head [recordHeader]byte
	binary.LittleEndian.PutUint32(head[:], ^imm)
	binary.LittleEndian.PutUint32(head[4:], uint32(n-recordHeader))
	for _, part := range [...][]byte{head[:], header, data} {
		for len(part) > 0 {
			if c.filled == c.packetSize {
				p.seal(c)
				c.open = p.pool.get()
			}
			n := min(len(part), c.packetSize-c.filled)
			kernel.Copy(c.open.bytes[c.filled:], part[:n])
			c.filled, part = c.filled+n, part[n:]
		}
	}
	p.schedule(c)
	return true
}

// seal moves the open packet to the outbox.
func (p *Port) seal(c *conn) {
	if c.open == nil {
		return
	}
	number := c.oldest + uint32(c.packets.Len())
	d := hal.Descriptor{Conn: c.id, Imm: number, Cookie: uint64(number), Data: c.open.bytes[:c.filled], Region: c.open.region}
	switch {
	case c.caps&hal.CapOrder == 0 || c.parting:
		d.Flags = hal.SignalRemote
	case c.filled > p.device.bare.Inline:
		d.Flags = hal.SignalLocal
	}
	c.packets.Push(c.open)
	c.outbox, c.open, c.filled = append(c.outbox, d), nil, 0
}

// dispatch follows what the owner has posted on c, and sends it if it should not wait.
func (p *Port) dispatch(c *conn) {
	if c.sentAfter != p.polls {
		c.sentAfter = p.polls
		p.seal(c)
		p.flush(c)
	} else if len(c.outbox) >= postBatch || len(c.outbox)*c.packetSize >= 2*maxRecord {
		p.flush(c)
	}
}

// flush offers the outbox to the wire, and reports whether it took any.
func (p *Port) flush(c *conn) bool {
	if len(c.outbox) == 0 {
		return false
	}
	n := p.wire.Post(c.outbox)
	for i := range c.outbox[:n] {
		if d := &c.outbox[i]; d.Op == hal.OpSend && d.Flags&hal.Signals == 0 {
			p.packetDone(c, uint32(d.Cookie))
		} else {
			p.standby.Disarmed() // asking for a completion undoes the wire's Arm
		}
	}
	c.outbox = slices.Delete(c.outbox, 0, n)
	return n > 0
}

func (p *Port) packetDone(c *conn, number uint32) {
	if i := int(number - c.oldest); i < c.packets.Len() && *c.packets.At(i) != nil {
		p.pool.put(*c.packets.At(i))
		*c.packets.At(i) = nil
	}
	for ; c.packets.Len() > 0 && *c.packets.At(0) == nil; c.oldest++ {
		c.packets.Drop()
	}
}

// dropPackets frees the slots of a connection that the wire has let go of.
func (p *Port) dropPackets(c *conn) {
	for p.seal(c); c.packets.Len() > 0; {
		p.packetDone(c, c.oldest)
	}
	c.outbox = nil
}

// unpacker is the receiving half of a connection's stream.
type unpacker struct {
	expected uint32
	early    *[earlyWindow]*[]byte // copies of the packets that overtook it, by number; made for the first
	partial  []byte                // the start of a record that spans packets
}

const earlyWindow = 2 * packetWindow

// unpack takes a packet, and has each frame that it completes received.
func (p *Port) unpack(c *conn, number uint32, packet []byte) error {
	if number != c.expected {
		if c.early == nil {
			c.early = new([earlyWindow]*[]byte)
		}
		if number-c.expected >= earlyWindow || c.early[number%earlyWindow] != nil {
			return fmt.Errorf("%w: packet %d came where %d was due", hal.ErrProtocol, number, c.expected)
		}
		kept := p.early.Get()
		if kept == nil {
			kept = new(make([]byte, 0, c.packetSize))
		}
		*kept, c.early[number%earlyWindow] = append((*kept)[:0], packet...), kept
		return nil
	}
	err := p.unpackNext(c, packet)
	for c.expected++; err == nil && c.early != nil && c.early[c.expected%earlyWindow] != nil; c.expected++ {
		kept := c.early[c.expected%earlyWindow]
		err, c.early[c.expected%earlyWindow] = p.unpackNext(c, *kept), nil
		p.early.Put(kept)
	}
	return err
}

func (p *Port) unpackNext(c *conn, stream []byte) error {
	if len(c.partial) > 0 {
		c.partial = append(c.partial, stream...)
		stream = c.partial
	}
	for len(stream) >= recordHeader {
		imm, n := ^binary.LittleEndian.Uint32(stream), int(binary.LittleEndian.Uint32(stream[4:]))
		if n > maxRecord {
			return fmt.Errorf("%w: a frame of %d bytes, limit %d", hal.ErrProtocol, n, maxRecord)
		}
		if len(stream) < recordHeader+n {
			break
		}
		if err := p.receive(c, imm, stream[recordHeader:][:n]); err != nil {
			return err
		}
		stream = stream[recordHeader+n:]
	}
	if len(stream) != len(c.partial) || len(stream) > 0 && &stream[0] != &c.partial[0] {
		c.partial = append(c.partial[:0], stream...)
	}
	return nil
}
