package soft

import (
	"fmt"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/kernel"
)

// On a network, messages share the stream with requests. The responder copies them
// aside for the port's owner, so that they hold nothing up. A sender has a credit
// of bytes for that, which returns as the owner polls.
const (
	messageCredit = 4 << 20
	messageCharge = 64 // for each message, beyond its bytes
	arenaSize     = 256 << 10
)

// mailbox is a connection's share of the messages.
type mailbox struct {
	spent int // of this side's credit
	held  int // of the peer's: set aside, or taken by the owner and not yet given back
	taken int
}

// send packs a message, or reports false if there is no room or no credit.
func (p *Port) send(c *conn, d *hal.Descriptor) bool {
	f := frame{kind: kindMessage, args: [maxArgs]uint64{uint64(d.Imm)}, header: d.Header, payload: d.Data}
	charge := len(d.Header) + len(d.Data) + messageCharge
	acknowledged := d.Flags&hal.SignalRemote != 0
	if acknowledged {
		f.flags = flagAcknowledge
	}
	if c.spent+charge > messageCredit || acknowledged && (c.sent < c.requests.Len() || c.sent == maxRequests) || !p.emit(c, &f) {
		return false
	}
	c.spent += charge
	c.unconfirmed = true
	if d.Flags&hal.Signals == 0 {
		return true
	}
	ticket := d.Ticket()
	if p.cq.Reusable(&ticket); acknowledged {
		c.requests.Push(request{ticket: ticket, frame: frame{kind: kindMessage}})
		c.sent++
	}
	return true
}

// setAside keeps a message for the owner's next Poll.
func (p *Port) setAside(c *conn, f *frame) error {
	n := len(f.payload)
	if c.held += n + messageCharge; c.held > messageCredit || p.device == nil {
		return fmt.Errorf("%w: a message beyond its sender's credit", hal.ErrProtocol)
	}
	if len(p.arena)+n > cap(p.arena) {
		// The messages in the old one keep it alive.
		p.arena = make([]byte, 0, min(max(arenaSize, 2*cap(p.arena)), 2*messageCredit))
	}
	data := p.arena[len(p.arena):][:n:n]
	p.arena = p.arena[:len(p.arena)+n]
	kernel.Copy(data, f.payload)
	p.cq.Push(hal.Completion{Kind: hal.Message, Conn: c.id, Imm: uint32(f.args[0]), Data: data})
	if f.flags&flagAcknowledge != 0 {
		return p.answer(c, answer{kind: kindAck, count: 1}, false)
	}
	return nil
}

// handOut accounts for the messages that a Poll gives to the owner.
func (p *Port) handOut(out []hal.Completion) {
	var c *conn
	for i := range out {
		if m := &out[i]; m.Kind == hal.Message {
			if c == nil || c.id != m.Conn {
				c = p.conn(m.Conn)
			}
			if c.taken += len(m.Data) + messageCharge; c.taken >= messageCredit/4 && c.err == nil {
				p.schedule(c)
				p.standby.Disarmed()
			}
		}
	}
}

// sendCredit reports whether it gave credit back.
func (p *Port) sendCredit(c *conn) bool {
	if c.taken < messageCredit/4 || !p.emit(c, &frame{kind: kindCredit, args: [maxArgs]uint64{uint64(c.taken)}}) {
		return false
	}
	c.held, c.taken = c.held-c.taken, 0
	return true
}
