// Package soft supplies in software, once for all backends, the primitives that
// a NIC lacks: put, get, atomics and destination events, over reliable sends.
//
// The work at a target belongs to its port's responder. A Poll runs the
// responder, and a goroutine does when nobody polls, so that one-sided
// operations complete while the target's program computes or sleeps.
package soft

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/spin"
)

const (
	// maxRequests is how many requests may await an answer on one connection. It
	// bounds the answers that a target holds, so a target never stops receiving.
	maxRequests = 256

	// pollRounds bounds the batches that one Poll serves, so that a stream of
	// requests cannot capture the port's owner.
	pollRounds = 8

	// coolPolls is how many idle polls end Busy.
	coolPolls = 256
)

// Port does puts, gets and atomics over a wire that only sends.
type Port struct {
	mu      sync.Mutex // the responder's lock; it guards the wire and all below
	wire    hal.Port
	limits  hal.Limits
	regions *Regions
	bell    hal.Bell
	standby spin.Standby

	cq      hal.CQ
	conns   map[hal.Conn]*conn
	sending fifo.List[*conn] // connections that wait for room on the wire
	armed   bool
	refused bool // the owner has a descriptor to offer again
	retry   bool // and there may be room for it now
	closed  bool

	busy atomic.Bool
	idle int // polls since there last was work

	batch  [64]hal.Completion
	send   [1]hal.Descriptor
	header [Overhead]byte
}

type conn struct {
	id      hal.Conn
	err     error // set once broken
	sending fifo.Elem[*conn]
	origin
	target
}

// NewPort returns a port that serves regions and rings bell. It calls open for
// its wire, whose sends must arrive in order and whose Post must copy up to
// inline bytes.
func NewPort(regions *Regions, bell hal.Bell, inline int, open func(hal.Bell) (hal.Port, error)) (*Port, error) {
	wireBell := hal.NewBell()
	wire, err := open(wireBell)
	if err != nil {
		return nil, err
	}
	p := &Port{
		wire: wire, regions: regions, bell: bell, conns: make(map[hal.Conn]*conn),
		limits: hal.Limits{Inline: inline - Overhead},
	}
	p.standby.Start((*responder)(p), wireBell)
	return p, nil
}

// Busy reports, without the lock, whether a Poll is likely to find work. An
// owner with a faster port beside this one may poll rarely while it is false.
func (p *Port) Busy() bool { return p.busy.Load() }

// Connect implements hal.Port.
func (p *Port) Connect(ctx context.Context, id hal.Conn, h hal.Handshake) error {
	c := &conn{id: id}
	c.sending.Value = c
	p.mu.Lock()
	taken, closed := p.conns[id] != nil, p.closed
	if !taken && !closed {
		p.conns[id] = c
	}
	p.mu.Unlock()
	switch {
	case closed:
		return errClosed
	case taken:
		return fmt.Errorf("%w: connection %d is in use", hal.ErrInvalid, id)
	}
	err := p.wire.Connect(ctx, id, h)
	if err != nil {
		p.mu.Lock()
		delete(p.conns, id)
		p.mu.Unlock()
	}
	return err
}

var errClosed = fmt.Errorf("connection: %w", hal.ErrClosed)

// Disconnect implements hal.Port.
func (p *Port) Disconnect(id hal.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conns[id]; c != nil {
		p.serve() // a peer that has left may have sent events just before
		p.end(c, errClosed)
		p.wire.Disconnect(id)
		delete(p.conns, id)
		p.cq.Forget(id)
		p.touch()
	}
}

// end fails all that c has outstanding.
func (p *Port) end(c *conn, err error) {
	c.err = err
	c.sending.Remove()
	for c.requests.Len() > 0 {
		r := c.requests.Pop()
		p.cq.Finish(&r.ticket, 0, err)
	}
	c.origin, c.target = origin{}, target{}
}

// Post implements hal.Port.
func (p *Port) Post(batch []hal.Descriptor) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.touch()
	p.standby.Disarmed()
	for i := range batch {
		if p.cq.Full() || !p.post(&batch[i]) {
			p.refused = true
			return i
		}
	}
	return len(batch)
}

func (p *Port) post(d *hal.Descriptor) bool {
	c := p.conns[d.Conn]
	switch err := d.Check(&p.limits); {
	case err != nil:
		p.cq.Reject(d, err)
	case c == nil:
		p.cq.Reject(d, errClosed)
	case c.err != nil:
		return p.cq.Fail(d, c.err)
	default:
		return p.request(c, d)
	}
	return true
}

// touch notes that the owner has reason to poll.
func (p *Port) touch() {
	p.idle = 0
	if !p.busy.Load() {
		p.busy.Store(true)
	}
}

// Poll implements hal.Port.
func (p *Port) Poll(out []hal.Completion) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.armed = false
	p.serve()
	if p.cq.Len() > 0 {
		p.touch()
		return p.cq.Drain(out)
	}
	if p.idle++; p.idle == coolPolls {
		p.busy.Store(false)
	}
	return 0
}

func (p *Port) serve() {
	p.standby.Polled()
	for range pollRounds {
		if received, _ := p.step(); received == 0 {
			return
		}
	}
}

// step serves one batch from the wire, then sends what is waiting.
func (p *Port) step() (received int, worked bool) {
	if p.closed {
		return 0, false
	}
	received = p.wire.Poll(p.batch[:])
	var faulty []hal.Conn
	for i := range p.batch[:received] {
		in := &p.batch[i]
		c := p.conns[in.Conn]
		if c == nil || c.err != nil {
			continue
		}
		err := in.Err
		if in.Kind == hal.Message {
			err = p.receive(c, in)
		}
		if err != nil {
			p.end(c, err)
			p.cq.Push(hal.Completion{Kind: hal.Broken, Conn: c.id, Err: err})
			faulty = append(faulty, c.id)
		}
	}
	for _, id := range faulty {
		p.wire.Disconnect(id) // only now, since it ends the loan of the batch
	}

	worked = received > 0
	for e := p.sending.Front(); e != nil; {
		c := e.Value
		e = e.Next()
		worked = p.sendAnswers(c) || worked
		worked = p.sendRequests(c) || worked
		if c.answers.Len() == 0 && c.sent == c.requests.Len() {
			c.sending.Remove()
		}
	}
	if worked {
		p.touch()
		p.refused, p.retry = false, p.retry || p.refused
	}
	return received, worked
}

func (p *Port) receive(c *conn, in *hal.Completion) error {
	var f frame
	if err := f.decode(in.Imm, in.Data); err != nil {
		return err
	}
	if f.kind >= kindAck {
		return p.answered(c, &f)
	}
	return p.requested(c, &f)
}

// emit offers one frame to the wire.
func (p *Port) emit(c *conn, f *frame) bool {
	d := &p.send[0]
	d.Conn = c.id
	f.encode(d, &p.header)
	taken := p.wire.Post(p.send[:]) == 1
	d.Data = nil
	return taken
}

// schedule has step send what c holds.
func (p *Port) schedule(c *conn) {
	if !c.sending.Listed() {
		p.sending.Push(&c.sending)
	}
}

// Arm implements hal.Port.
func (p *Port) Arm() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cq.Len() > 0 || p.retry {
		p.retry = false
		return false
	}
	p.armed = true
	p.standby.TakeOver()
	return true
}

// Close implements hal.Port.
func (p *Port) Close() error {
	p.standby.Stop()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed {
		return nil
	}
	p.closed = true
	for id, c := range p.conns {
		p.end(c, errClosed)
		p.cq.Forget(id)
	}
	clear(p.conns)
	p.touch()
	return p.wire.Close()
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
