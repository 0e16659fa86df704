//go:build cgo

package verbs

import (
	"encoding/binary"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/rcwire"
)

// The id of a receive is its buffer's. That of a send is this bit, its connection, and its number.
const sendBit = 1 << 63

// work is a request in a send queue.
type work struct {
	ticket    hal.Ticket
	op        hal.Op
	signalled bool
	word      int // where an atomic's result lands
}

func (p *wirePort) Post(batch []hal.Descriptor) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.queues == nil {
		return len(batch)
	}
	for ; n < len(batch); n++ {
		if p.queues.Room() < 2 {
			p.queues.Post(p.refused)
		}
		if !p.prepare(&batch[n], rcwire.Covered(batch[n:])) {
			break
		}
	}
	p.queues.Post(p.refused)
	return n
}

// prepare adds the requests for d, or reports false if there is no room.
func (p *wirePort) prepare(d *hal.Descriptor, covered bool) bool {
	c := p.conn(d.Conn)
	if c == nil || c.broken {
		return true
	}
	// The third place is kept for destroy.
	if c.works.Len()+3 > c.depth || d.Atomic() && len(p.freeWords) == 0 {
		return false
	}
	addr, rkey, err := rcwire.Target(d, &c.peer)
	if err != nil {
		p.cq.Reject(d, err)
		return true
	}
	r := ibv.Request{Local: d.Data, Imm: d.Imm, Operand: d.Operand, Compare: d.Compare, Remote: addr, RKey: rkey}
	w := work{ticket: d.Ticket(), op: d.Op}
	if d.Region != nil {
		r.LKey = ibv.LocalKey(d.Region)
	}
	if d.Op <= hal.OpPut && len(d.Data) <= p.device.info.Limits.Inline && len(d.Data) > 0 {
		r.Flags = ibv.Inline
	}
	if d.Flags&hal.SignalLocal != 0 || d.Flags&hal.SignalRemote != 0 && d.Op != hal.OpPut {
		r.Flags |= ibv.Signaled
	}
	switch d.Op {
	case hal.OpSend:
		r.Opcode = ibv.SendImm
	case hal.OpGet:
		r.Opcode = ibv.Read
	case hal.OpPut:
		if r.Opcode = ibv.Write; d.Flags&hal.RaiseEvent != 0 {
			r.Opcode = ibv.WriteImm
		}
	default:
		if r.Opcode = ibv.FetchAdd; d.Op == hal.OpCompareSwap {
			r.Opcode = ibv.CompareSwap
		}
		last := len(p.freeWords) - 1
		w.word, p.freeWords = p.freeWords[last], p.freeWords[:last]
		r.Local, r.LKey = p.word(w.word), p.words.LKey
	}

	flush := rcwire.Awaited(d)
	if flush && c.peer.FlushAddr == 0 {
		if flush = false; !covered || c.works.Len()+4 > c.depth {
			r.Flags |= ibv.Signaled
		}
	}
	if flush && r.Opcode == ibv.Write && len(d.Data) == 0 {
		w.op = hal.OpGet // the read alone will do
	} else if p.add(c, &r, w); !flush || covered && c.works.Len()+3 <= c.depth {
		return true
	} else {
		w = work{op: hal.OpGet}
	}
	p.add(c, &ibv.Request{
		Opcode: ibv.Read, Flags: ibv.Signaled, Local: p.word(0)[:1], LKey: p.words.LKey, Remote: c.peer.FlushAddr, RKey: c.peer.FlushKey,
	}, w)
	return true
}

// add signals often enough for the send queue never to fill with requests that will not complete.
func (p *wirePort) add(c *conn, r *ibv.Request, w work) {
	if c.quiet++; r.Flags&ibv.Signaled != 0 || c.quiet >= c.depth/4 {
		r.Flags, c.quiet, w.signalled = r.Flags|ibv.Signaled, 0, true
		c.signalled++
	}
	r.ID = sendBit | uint64(c.id)<<32 | uint64(c.oldest+uint32(c.works.Len()))
	c.works.Push(w)
	p.queues.Add(c.qp, r)
}

func (p *wirePort) postFailed(id uint64, err error) {
	p.fail(p.conn(hal.Conn(id&^sendBit>>32)), err.Error())
}

// sent takes the completion of a request, and so of all before it.
func (p *wirePort) sent(wc *ibv.Completion) {
	c := p.byQP[wc.QP()]
	if c == nil {
		return
	}
	before := int(uint32(wc.ID()) - c.oldest)
	if before >= c.works.Len() {
		return
	}
	if status, _ := wc.Status(); status != ibv.Success && !c.broken {
		if status == ibv.AccessDenied {
			p.cq.Finish(&c.works.At(before).ticket, 0, rcwire.ErrRefused)
		}
		p.fail(c, p.explain(wc))
	}
	p.retire(c, before+1)
}

// retire ends the n oldest works.
func (p *wirePort) retire(c *conn, n int) {
	for ; n > 0; n, c.oldest = n-1, c.oldest+1 {
		w := c.works.Pop()
		if w.signalled {
			c.signalled--
		}
		var value uint64
		if w.word != 0 {
			value = binary.NativeEndian.Uint64(p.word(w.word))
			p.freeWords = append(p.freeWords, w.word)
		}
		if !c.broken {
			c.ledger.Retire(&p.cq, &c.peer, w.op, &w.ticket, value)
		}
	}
}
