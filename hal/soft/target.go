package soft

import (
	"fmt"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// target is the half of a connection that serves requests.
type target struct {
	answers fifo.Queue[answer]
	owed    int    // the requests that answers stands for
	due     bool   // they should not wait
	put     status // of the put whose frames are arriving
}

// answer is a reply that waits for the wire. A get's data is read only as it leaves.
type answer struct {
	kind   kind
	status status
	count  uint16

	value        uint64
	region       regionID
	offset, left uint64
	reply        *[]byte // a service's, in place of those
}

// requested runs one frame of a request.
func (p *Port) requested(c *conn, f *frame) error {
	id, offset := regionID(f.args[0]), f.args[1]
	a := answer{kind: kindAck, count: 1}
	switch f.kind {
	case kindPut:
		left := f.args[2]
		if uint64(len(f.payload)) > left {
			return fmt.Errorf("%w: a put of %d bytes carries %d", hal.ErrProtocol, left, len(f.payload))
		}
		if c.put == statusOK && f.flags&flagNoRegion == 0 {
			c.put = p.regions.write(id, offset, left, f.payload)
		}
		if uint64(len(f.payload)) < left {
			return nil
		}
		a.status = c.put
		if a.status == statusOK && f.flags&flagRaise != 0 && !p.cq.Raise(uint32(f.args[3])) {
			a.status = statusFull
		}
	case kindLease:
		a.status = p.grantLease(c, id)
	case kindGet:
		a.kind, a.region, a.offset, a.left = kindData, id, offset, f.args[2]
	case kindServe:
		if f.args[1] > uint64(p.limits.Inline) {
			return fmt.Errorf("%w: it asks for a reply of %d bytes, limit %d", hal.ErrProtocol, f.args[1], p.limits.Inline)
		}
		reply := p.newReply(int(f.args[1]))
		if a.status = p.regions.serve(id, f.payload, *reply); a.status == statusOK {
			a.kind, a.reply, a.left = kindData, reply, f.args[1]
		} else {
			p.replies.Put(reply)
		}
	case kindFetchAdd:
		a.value, a.status = p.regions.apply(hal.OpFetchAdd, id, offset, f.args[2], 0)
	case kindCompareSwap:
		a.value, a.status = p.regions.apply(hal.OpCompareSwap, id, offset, f.args[2], f.args[3])
	}
	if a.status == statusOK && (f.kind == kindFetchAdd || f.kind == kindCompareSwap) {
		a.kind = kindValue
	}
	c.put = statusOK
	return p.answer(c, a, f.kind == kindPut && f.flags&flagLazy != 0)
}

func (p *Port) newReply(n int) *[]byte {
	reply := p.replies.Get()
	if reply == nil {
		reply = new([]byte)
	}
	*reply = append((*reply)[:0], make([]byte, n)...)
	return reply
}

// answer queues a, merged with the one before it if both just acknowledge.
func (p *Port) answer(c *conn, a answer, lazy bool) error {
	if c.owed++; c.owed > maxRequests {
		return fmt.Errorf("%w: more than %d requests at once", hal.ErrProtocol, maxRequests)
	}
	if !lazy || c.owed >= maxRequests/2 {
		c.due = true
		p.schedule(c)
	}
	if n := c.answers.Len(); n > 0 && a.kind == kindAck {
		if last := c.answers.At(n - 1); last.kind == kindAck && last.status == a.status {
			last.count++
			return nil
		}
	}
	c.answers.Push(a)
	return nil
}

// sendAnswers sends waiting answers, and reports whether any frame left.
func (p *Port) sendAnswers(c *conn) (worked bool) {
	for c.due && p.sendAnswer(c, c.answers.At(0)) {
		worked = true
		if c.answers.At(0).left == 0 {
			c.owed -= int(c.answers.Pop().count)
			c.due = c.answers.Len() > 0
		}
	}
	return worked
}

// sendAnswer offers the next frame of a to the wire.
func (p *Port) sendAnswer(c *conn, a *answer) bool {
	var payload []byte
	if a.reply != nil {
		payload = *a.reply
	} else if a.kind == kindData {
		p.regions.mu.RLock()
		defer p.regions.mu.RUnlock()
		payload, a.status = p.regions.find(hal.OpGet, a.region, a.offset, a.left)
		payload = payload[:min(len(payload), p.limits.Inline)]
		if a.status != statusOK {
			a.kind, a.left = kindAck, 0
		}
	}
	if !p.emit(c, &frame{kind: a.kind, flags: uint8(a.status), count: a.count, args: [maxArgs]uint64{a.value}, payload: payload}) {
		return false
	}
	if a.reply != nil {
		p.replies.Put(a.reply)
	}
	a.offset += uint64(len(payload))
	a.left -= uint64(len(payload))
	return true
}
