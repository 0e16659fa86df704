package soft

import (
	"fmt"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/kernel"
)

// origin is the half of a connection that makes requests.
type origin struct {
	requests fifo.Queue[request] // all that await an answer, the oldest first
	sent     int                 // how many of them are wholly on the wire
	spare    []byte              // an inline put that found the wire full of other frames
}

type request struct {
	ticket hal.Ticket
	frame  frame  // the next frame to send
	data   []byte // the caller's memory that is still to be sent or filled
	left   int    // the bytes that a get or a service still expects, cancelled or not
}

// request takes d, or reports false if there is no room.
func (p *Port) request(c *conn, d *hal.Descriptor) bool {
	if c.requests.Len() == maxRequests || d.Op == hal.OpServe && c.orphans > 0 {
		return false
	}
	r := request{ticket: d.Ticket(), data: d.Data}
	f := &r.frame
	if d.Remote == nil {
		f.flags = flagNoRegion
	} else if region, ok := d.Remote.Handle.(*imported); ok {
		f.args[0], f.args[1] = uint64(region.id), d.Offset
	} else {
		p.cq.Reject(d, fmt.Errorf("%w: the region was imported by another backend", hal.ErrKey))
		return true
	}
	switch d.Op {
	case hal.OpPut:
		f.kind, f.args[3] = kindPut, uint64(d.Imm)
		if d.Flags&hal.RaiseEvent != 0 {
			f.flags |= flagRaise
		}
		// The put that would end the wait must be sure to come this way too.
		if d.Flags&hal.Lazy != 0 && c.caps&hal.CapPut == 0 && p.device != nil {
			f.flags |= flagLazy
		}
	case hal.OpGet:
		f.kind, f.args[2], r.left = kindGet, uint64(len(d.Data)), len(d.Data)
	case hal.OpServe:
		f.kind, f.args[1], f.payload, r.data, r.left = kindServe, uint64(len(d.Reply)), d.Data, d.Reply, len(d.Reply)
	case hal.OpFetchAdd:
		f.kind, f.args[2] = kindFetchAdd, d.Operand
	default:
		f.kind, f.args[2], f.args[3] = kindCompareSwap, d.Operand, d.Compare
	}

	switch {
	case c.sent == c.requests.Len() && p.sendRequest(c, &r):
		c.sent++
	case d.Op == hal.OpPut && len(d.Data) <= p.limits.Inline && (c.requests.Len() > 0 || p.device != nil):
		return false // it cannot be copied now
	case d.Op == hal.OpPut && len(d.Data) <= p.limits.Inline:
		c.spare = append(c.spare[:0], d.Data...)
		r.data = c.spare
		fallthrough
	default:
		p.schedule(c)
	}
	c.requests.Push(r)
	c.unconfirmed = true
	return true
}

// sendRequests sends waiting requests, and reports whether any frame left.
func (p *Port) sendRequests(c *conn) (worked bool) {
	for c.sent < c.requests.Len() {
		r := c.requests.At(c.sent)
		before := len(r.data)
		if !p.sendRequest(c, r) {
			return worked || len(r.data) < before
		}
		c.sent++
		worked = true
	}
	return worked
}

// sendRequest sends as much of r as the wire takes, and reports whether that was all.
func (p *Port) sendRequest(c *conn, r *request) bool {
	if r.frame.kind != kindPut {
		return p.emit(c, &r.frame)
	}
	for {
		f := r.frame
		f.args[2], f.payload = uint64(len(r.data)), r.data[:min(len(r.data), p.limits.Inline)]
		if !p.emit(c, &f) {
			return false
		}
		r.frame.args[1] += uint64(len(f.payload))
		if r.data = r.data[len(f.payload):]; len(r.data) == 0 {
			r.data = nil
			p.cq.Reusable(&r.ticket)
			return true
		}
	}
}

// answered applies an answer to the oldest requests.
func (p *Port) answered(c *conn, f *frame) error {
	if c.sent < max(1, int(f.count)) {
		return fmt.Errorf("%w: an answer to no request", hal.ErrProtocol)
	}
	r := c.requests.At(0)
	switch {
	case f.kind == kindAck && status(f.flags) < statuses:
		for range f.count {
			if r = c.requests.At(0); f.flags == 0 && (r.left > 0 || r.atomic()) {
				return fmt.Errorf("%w: an answer without its result", hal.ErrProtocol)
			}
			p.finish(c, 0, statusErrors[f.flags])
		}
	case f.kind == kindValue && r.atomic():
		p.finish(c, f.args[0], nil)
	case f.kind == kindData && (r.frame.kind == kindGet || r.frame.kind == kindServe) && len(f.payload) <= r.left:
		if r.data != nil {
			kernel.Copy(r.data[len(r.data)-r.left:], f.payload)
		}
		if r.left -= len(f.payload); r.left == 0 {
			p.finish(c, 0, nil)
		}
	default:
		return fmt.Errorf("%w: an answer of kind %d does not fit a request of kind %d", hal.ErrProtocol, f.kind, r.frame.kind)
	}
	return nil
}

func (r *request) atomic() bool {
	return r.frame.kind == kindFetchAdd || r.frame.kind == kindCompareSwap
}

func (p *Port) finish(c *conn, value uint64, err error) {
	r := c.requests.Pop()
	if c.sent--; r.frame.kind == kindLease {
		c.leaseAnswered(regionID(r.frame.args[0]), err == nil)
	}
	p.cq.Finish(&r.ticket, value, err)
}

// cancelRequests gives memory back at once, since only this process touches it.
// A request keeps its place, to absorb its answer.
func (p *Port) cancelRequests(c *conn, cookie uint64) {
	for i := range c.requests.Len() {
		r := c.requests.At(i)
		if r.ticket.Cookie != cookie || r.ticket.Owed == 0 {
			continue
		}
		p.cq.Finish(&r.ticket, 0, hal.ErrCanceled)
		r.data = nil
		if i >= c.sent {
			r.frame, r.left = frame{kind: kindAbort}, 0
		}
	}
}
