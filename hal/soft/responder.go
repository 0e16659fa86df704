package soft

import (
	"fmt"

	"github.com/doorbell/doorbell/hal"
)

const (
	// maxRequests is how many requests may await an answer on one connection. It
	// bounds the answers that a target holds, so a target never stops receiving.
	maxRequests = 256

	// pollRounds bounds the batches that one Poll serves, so that a stream of
	// requests cannot capture the port's owner.
	pollRounds = 8
)

// serve is the responder's work within a call of the owner.
func (p *Port) serve() {
	p.standby.Polled()
	for range pollRounds {
		// Looking at a network again costs a system call, which news for the owner should not wait for.
		if received, _ := p.step(); received == 0 || p.device != nil && p.cq.Len() > 0 {
			return
		}
	}
	if p.cq.Len() == 0 {
		p.cq.Push(hal.Completion{Kind: hal.Progress})
	}
}

// step sends what is waiting, serves one batch from the wire, and sends what that calls for.
func (p *Port) step() (received int, worked bool) {
	if p.closed {
		return 0, false
	}
	worked = p.sending.Front() != nil && p.sendAll()
	received = p.wire.Poll(p.batch[:])
	var faulty []*conn
	for i := range p.batch[:received] {
		in := &p.batch[i]
		if c := p.conn(in.Conn); in.Kind == hal.Event {
			for range in.Value {
				p.cq.Raise(in.Imm)
			}
		} else if c != nil && c.err == nil && in.Kind != hal.Progress {
			if c.err = p.take(c, in); c.err != nil {
				faulty = append(faulty, c)
			}
		}
	}
	for _, c := range faulty {
		p.fail(c, c.err) // only now, since it ends the loan of the batch
	}
	// The poll may have made room even if it found nothing.
	if worked = p.sending.Front() != nil && p.sendAll() || worked || received > 0; worked {
		p.touch()
		p.refused, p.retry = false, p.retry || p.refused
	}
	return received, worked
}

func (p *Port) fail(c *conn, err error) {
	p.wire.Disconnect(c.id)
	p.end(c, err)
	p.cq.Push(hal.Completion{Kind: hal.Broken, Conn: c.id, Err: err})
}

// take handles one completion of the wire. An error breaks the connection.
func (p *Port) take(c *conn, in *hal.Completion) error {
	switch {
	case in.Kind == hal.Message && p.device == nil:
		return p.receive(c, in.Imm, in.Data)
	case in.Kind == hal.Message:
		return p.unpack(c, in.Imm, in.Data)
	case in.Kind == hal.Broken:
		return in.Err
	case in.Cookie&pieceCookie != 0:
		if p.pieceDone(c, in.Cookie&^pieceCookie, in.Value, in.Err); c.hurry {
			p.schedule(c)
		}
	case in.Err == nil: // else a Broken follows, after the peer's last messages
		p.packetDone(c, uint32(in.Cookie))
	}
	return nil
}

func (p *Port) receive(c *conn, imm uint32, data []byte) error {
	var f frame
	if err := f.decode(imm, data); err != nil {
		return err
	}
	switch f.kind {
	case kindMessage:
		return p.setAside(c, &f)
	case kindAck, kindValue, kindData:
		return p.answered(c, &f)
	case kindCredit:
		if f.args[0] > uint64(c.spent) {
			return fmt.Errorf("%w: it returns %d bytes of credit, of %d", hal.ErrProtocol, f.args[0], c.spent)
		}
		c.spent -= int(f.args[0])
	case kindRecall:
		return p.leaseRecalled(c, regionID(f.args[0]))
	case kindReturn:
		p.leaseReturned(c, regionID(f.args[0]))
	case kindGoodbye:
		return errGoodbye
	default:
		return p.requested(c, &f)
	}
	return nil
}

// sendAll sends what each connection has waiting, and reports whether anything moved.
func (p *Port) sendAll() (worked bool) {
	for e := p.sending.Front(); e != nil; {
		c := e.Value
		e = e.Next()
		if p.overdue(c) {
			p.fail(c, errReset)
			worked = true
			continue
		}
		if !c.parting {
			for _, moved := range [...]bool{p.sendCredit(c), p.sendAnswers(c), p.sendLeases(c), p.sendRequests(c), p.cutPieces(c)} {
				worked = worked || moved
			}
		}
		p.seal(c)
		if worked = p.flush(c) || worked; !c.hasWork() {
			c.sending.Remove()
		}
	}
	return worked
}

// emit offers one frame to the wire.
func (p *Port) emit(c *conn, f *frame) bool {
	imm, header := f.encode(&p.scratch)
	if p.device != nil {
		return p.pack(c, imm, header, f.payload)
	}
	d := &p.direct[0]
	d.Conn, d.Imm, d.Header, d.Data = c.id, imm, header, f.payload
	taken := p.wire.Post(p.direct[:]) == 1
	d.Data = nil
	return taken
}

// schedule has step send what c holds.
func (p *Port) schedule(c *conn) {
	if !c.sending.Listed() {
		p.sending.Push(&c.sending)
	}
}

// responder is the Port as its background goroutine sees it.
type responder Port

func (r *responder) TryLock() bool { return r.mu.TryLock() }
func (r *responder) Unlock()       { r.mu.Unlock() }
func (r *responder) Arm() bool     { return r.wire.Arm() }

func (r *responder) Step() bool {
	_, worked := (*Port)(r).step()
	if r.armed && (r.cq.Len() > 0 || r.retry) {
		r.armed = false
		r.bell.Ring()
	}
	return worked
}
