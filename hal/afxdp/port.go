package afxdp

import (
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/rcwire"
	"github.com/doorbell/doorbell/internal/roce"
)

// port is a completion queue and receive buffers. The engine's lock guards it.
type port struct {
	device *device
	engine *engine
	bell   hal.Bell
	asleep fifo.Elem[*port]
	worked bool // a packet of its connections has come or gone since it was polled
	conns  map[hal.Conn]*conn
	cq     hal.CQ

	buffers    int // how many it has made
	free, lent [][]byte
	filled     fifo.Queue[hal.Completion] // the messages that wait in cq
}

func (p *port) wake() {
	if p.asleep.Listed() {
		p.asleep.Remove()
		p.bell.Ring()
	}
}

func (p *port) Post(batch []hal.Descriptor) (n int) {
	e := p.engine
	e.mu.Lock()
	for e.now = 0; n < len(batch); n++ {
		if c := p.conns[batch[n].Conn]; c != nil && !c.broken {
			if !c.qp.Room() {
				break
			}
			c.post(e.clock(), &batch[n], rcwire.Covered(batch[n:]))
			e.stir(c)
		}
	}
	e.transmit()
	e.mu.Unlock()
	return n
}

func (c *conn) post(now roce.Time, d *hal.Descriptor, covered bool) {
	addr, rkey, err := rcwire.Target(d, &c.peer)
	if err != nil {
		c.port.cq.Reject(d, err)
		return
	}
	// A send that only frees its buffer can wait for an acknowledgement that covers many.
	w := roce.Work{
		Op: d.Op, Data: d.Data, Addr: addr, RKey: rkey, Imm: d.Imm, Operand: d.Operand, Compare: d.Compare, Ticket: d.Ticket(),
		HasImm: d.Op == hal.OpSend || d.Flags&hal.RaiseEvent != 0, Urgent: d.Op == hal.OpSend && d.Flags&hal.SignalRemote != 0,
	}
	flush := rcwire.Awaited(d) && !covered
	w.Urgent = w.Urgent || flush && c.peer.FlushAddr == 0
	if c.qp.Post(now, &w); flush && c.peer.FlushAddr != 0 {
		c.qp.Post(now, &roce.Work{Op: hal.OpGet, Data: c.flushed[:], Addr: c.peer.FlushAddr, RKey: c.peer.FlushKey})
	}
}

func (p *port) Poll(out []hal.Completion) (n int) {
	p.engine.mu.Lock()
	if len(p.lent) > 0 {
		p.free, p.lent = append(p.free, p.lent...), p.lent[:0]
	}
	if p.asleep.Remove(); p.cq.Len() == 0 {
		p.engine.step()
	}
	if p.cq.Len() > 0 {
		n = p.cq.Drain(out)
		for i := range n {
			if out[i].Kind == hal.Message {
				p.lent = append(p.lent, p.filled.Pop().Data)
			}
		}
	} else if p.worked && len(out) > 0 {
		n, out[0] = 1, hal.Completion{Kind: hal.Progress}
	}
	p.worked = false
	p.engine.mu.Unlock()
	return n
}

func (p *port) Retries(id hal.Conn) uint64 {
	p.engine.mu.Lock()
	defer p.engine.mu.Unlock()
	if c := p.conns[id]; c != nil && c.qp != nil {
		return c.qp.Resent
	}
	return 0
}

// Cancel needs no answer from the peer, which may be stopped.
func (p *port) Cancel(id hal.Conn, cookie uint64) {
	p.engine.mu.Lock()
	defer p.engine.mu.Unlock()
	if c := p.conns[id]; c != nil {
		if t := c.qp.Abandon(cookie); t != nil {
			p.cq.Finish(t, 0, hal.ErrCanceled)
		}
	}
}

func (p *port) Arm() bool {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if p.cq.Len()+len(p.lent) > 0 || !e.arm() || p.cq.Len() > 0 {
		return false
	}
	if e.sleeper = p; !p.asleep.Listed() {
		e.asleep.Push(&p.asleep)
	}
	return true
}

func (p *port) Close() error {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, c := range p.conns {
		p.disconnect(c)
	}
	p.asleep.Remove()
	p.cq, e.sleeper = hal.CQ{}, nil
	e.wakeOne() // this one may have been running the engine for it
	return nil
}
