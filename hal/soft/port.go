package soft

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/spin"
)

// coolPolls is how many idle polls end Busy.
const coolPolls = 256

// Port is a hal.Port over a wire that may only send.
type Port struct {
	mu      sync.Mutex // the responder's lock; it guards the wire and all below
	wire    hal.Port
	limits  hal.Limits
	regions *Regions
	bell    hal.Bell
	standby spin.Standby

	cq      hal.CQ
	replies fifo.Free[[]byte]
	conns   []*conn          // by name
	sending fifo.List[*conn] // those with something to send
	polls   uint64           // by the owner
	armed   bool
	refused bool // the owner has a descriptor to offer again
	retry   bool // and there may be room for it now
	closed  bool

	busy atomic.Bool
	idle int // polls since there last was work

	// These are for a wrapped device. Without one, each frame is one send of the wire.
	device    *device
	pool      pool
	transfers fifo.Free[transfer]
	early     fifo.Free[[]byte] // for packets that come out of order
	arena     []byte            // the messages that have been set aside

	batch   [64]hal.Completion
	direct  [1]hal.Descriptor
	scratch [Overhead + hal.MaxHeader]byte
}

// NewPort returns a port for one-sided operations alone, for a backend that has
// a faster way for messages; others call Wrap. It serves regions and rings bell. It
// calls open for its wire, whose sends must arrive in order, take a Header, and be
// copied by Post up to inline bytes.
func NewPort(regions *Regions, bell hal.Bell, inline int, open func(hal.Bell) (hal.Port, error)) (*Port, error) {
	return newPort(regions, nil, bell, hal.Limits{Inline: inline - Overhead}, open)
}

func newPort(regions *Regions, d *device, bell hal.Bell, limits hal.Limits, open func(hal.Bell) (hal.Port, error)) (*Port, error) {
	wireBell := hal.NewBell()
	wire, err := open(wireBell)
	if err != nil {
		return nil, err
	}
	p := &Port{wire: wire, regions: regions, device: d, bell: bell, limits: limits, polls: 1}
	p.standby.Start((*responder)(p), wireBell)
	return p, nil
}

// Busy reports, without the lock, whether a Poll is likely to find work. An
// owner with a faster port beside this one may poll rarely while it is false.
func (p *Port) Busy() bool { return p.busy.Load() }

// Retries implements hal.Retrier, if the wire does.
func (p *Port) Retries(conn hal.Conn) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	if r, ok := p.wire.(hal.Retrier); ok && !p.closed {
		return r.Retries(conn)
	}
	return 0
}

var errClosed = fmt.Errorf("connection: %w", hal.ErrClosed)

// Post implements hal.Port.
func (p *Port) Post(batch []hal.Descriptor) (n int) {
	p.mu.Lock()
	p.touch()
	var last *conn
	for ; n < len(batch) && !p.cq.Full(); n++ {
		d := &batch[n]
		c := p.conn(d.Conn)
		if last != c && last != nil {
			p.posted(last)
		}
		if last = c; !p.post(c, d) {
			break
		}
	}
	if last != nil {
		p.posted(last)
	}
	if p.refused = p.refused || n < len(batch); p.refused || p.sending.Front() != nil {
		p.standby.Disarmed()
	}
	p.mu.Unlock()
	return n
}

func (p *Port) post(c *conn, d *hal.Descriptor) bool {
	switch err := d.Check(&p.limits); {
	case err != nil:
		p.cq.Reject(d, err)
	case c == nil:
		p.cq.Reject(d, errClosed)
	case c.err != nil:
		return p.cq.Fail(d, c.err)
	case d.Op == hal.OpSend:
		return p.send(c, d)
	case c.native(d) && !p.packs(c, d):
		return p.move(c, d)
	default:
		return p.request(c, d)
	}
	return true
}

// posted follows a run of descriptors on c.
func (p *Port) posted(c *conn) {
	if p.device != nil && c.err == nil {
		if p.dispatch(c); !c.hasWork() {
			c.sending.Remove()
		}
	}
}

// touch notes that the owner has reason to poll.
func (p *Port) touch() {
	p.idle = 0
	if !p.busy.Load() {
		p.busy.Store(true)
	}
}

// Poll implements hal.Port.
func (p *Port) Poll(out []hal.Completion) (n int) {
	p.mu.Lock()
	p.armed = false
	p.polls++
	if p.cq.Len() == 0 {
		p.arena = p.arena[:0] // no message is waiting, or on loan any more
	}
	p.serve()
	if p.cq.Len() > 0 {
		p.touch()
		n = p.cq.Drain(out)
		p.handOut(out[:n])
	} else if p.idle++; p.idle == coolPolls {
		p.busy.Store(false)
	}
	p.mu.Unlock()
	return n
}

// Cancel implements hal.Port.
func (p *Port) Cancel(id hal.Conn, cookie uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conn(id); c != nil && c.err == nil {
		p.cancelRequests(c, cookie)
		p.cancelTransfers(c, cookie)
		p.touch()
		p.standby.Disarmed()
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
	p.part()
	p.closed = true
	err := p.wire.Close()
	for _, c := range p.conns {
		if c != nil {
			p.end(c, errClosed)
			p.cq.Forget(c.id)
		}
	}
	p.conns = nil
	p.touch()
	return errors.Join(err, p.pool.close())
}
