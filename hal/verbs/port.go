//go:build cgo

package verbs

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/rcwire"
	"github.com/doorbell/doorbell/internal/spin"
)

// atomicWords is how many atomics a port can have under way.
const atomicWords = 1024

// wirePort is a completion queue, a shared receive queue, and a queue pair for each
// connection. It takes no locked memory until its first connection.
type wirePort struct {
	device  *device
	bell    hal.Bell
	refused func(id uint64, err error)

	mu     sync.Mutex // for Connect and the device's events; the owner finds it free
	queues *ibv.Queues
	conns  []*conn // by name
	byQP   map[uint32]*conn
	cq     hal.CQ

	public    ibv.Arena // what peers read to flush their puts
	words     ibv.Arena // one that those reads land in, and then atomics' results
	freeWords []int
	receives  int
}

func (p *wirePort) setUp() (err error) {
	if p.queues != nil {
		return nil
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, p.tearDown())
		}
	}()
	d := p.device
	p.receives = min(d.options[receiveBuffers], d.context.Attr.MaxReceives)
	if p.public, err = d.context.NewArena(os.Getpagesize(), ibv.RemoteRead); err != nil {
		return err
	}
	if p.words, err = d.context.NewArena(8*(1+atomicWords), ibv.LocalWrite); err != nil {
		return err
	}
	if p.queues, err = d.context.NewQueues(p.receives+d.options[connections]*sendDepth, p.bell.Ring); err != nil {
		return err
	}
	if err = p.queues.Share(p.receives); err != nil {
		return err
	}
	if err = p.queues.Stock(p.receives, rcwire.FrameSize); err != nil {
		return err
	}
	for word := range atomicWords {
		p.freeWords = append(p.freeWords, 1+word)
	}
	p.bell.Ring() // the owner may have armed when there was nothing to arm
	return nil
}

func (p *wirePort) tearDown() (err error) {
	if p.queues != nil {
		err, p.queues = p.queues.Close(), nil
	}
	return errors.Join(err, p.public.Close(), p.words.Close())
}

func (p *wirePort) word(i int) []byte { return p.words.Bytes[8*i:][:8] }

func (p *wirePort) Poll(out []hal.Completion) (n int) {
	p.mu.Lock()
	if p.cq.Len() == 0 && p.queues != nil {
		p.queues.TakeBack()
		p.reap()
	}
	if p.cq.Len() > 0 {
		n = p.cq.Drain(out)
	}
	p.mu.Unlock()
	if n == 0 && p.device.software {
		spin.Yield() // soft-RoCE works in kernel threads, which a spinning poller keeps from their core
	}
	return n
}

// reap posts spent buffers and moves a batch of the device's completions to cq.
func (p *wirePort) reap() int {
	if p.queues == nil {
		return 0
	}
	completions, err := p.queues.Poll(ibv.Batch)
	if err != nil {
		for _, c := range p.byQP {
			p.fail(c, err.Error())
		}
	}
	for i := range completions {
		if wc := &completions[i]; wc.ID()&sendBit != 0 {
			p.sent(wc)
		} else {
			p.received(wc)
		}
	}
	return len(completions)
}

func (p *wirePort) received(wc *ibv.Completion) {
	c := p.byQP[wc.QP()]
	switch status, _ := wc.Status(); {
	case p.queues.Stale(wc.ID()):
		if c != nil {
			p.fail(c, "a message stalled part of the way, and its buffer was given up")
		}
		return
	case c == nil || c.broken:
	case status != ibv.Success:
		p.fail(c, p.explain(wc))
	default:
		n, imm, write := wc.Arrival()
		if write {
			p.cq.Raise(imm)
			break
		}
		p.cq.Push(hal.Completion{Kind: hal.Message, Conn: c.id, Imm: imm, Data: p.queues.Buffer(wc.ID())[:n]})
		p.queues.Lend(wc.ID())
		return
	}
	p.queues.Return(wc.ID())
}

func (p *wirePort) explain(wc *ibv.Completion) string {
	switch status, vendor := wc.Status(); status {
	case ibv.RetryExceeded:
		return noAnswer(p.device.retryTime())
	case ibv.Flushed:
		return "the connection has failed at one end"
	default:
		return fmt.Sprintf("%v (vendor code %#x)", status, vendor)
	}
}

func (p *wirePort) fail(c *conn, reason string) {
	if !c.broken {
		c.broken = true
		p.cq.Push(hal.Completion{Kind: hal.Broken, Conn: c.id, Err: fmt.Errorf("%w: %s: %s", hal.ErrPeerLost, p.device.info.Name, reason)})
	}
}

// failWhere breaks connections from another goroutine, after what they have delivered.
func (p *wirePort) failWhere(affected func(*conn) bool, reason string) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for p.reap() == ibv.Batch {
	}
	for _, c := range p.byQP {
		if affected(c) {
			p.fail(c, reason)
		}
	}
	if p.cq.Len() > 0 || p.queues != nil && !p.queues.Stocked() {
		p.bell.Ring()
	}
}

func (p *wirePort) Cancel(hal.Conn, uint64) {}

func (p *wirePort) Arm() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.queues == nil {
		return true
	}
	return p.queues.Arm() == nil && p.reap() == 0 && p.cq.Len() == 0 && p.queues.Stocked()
}

func (p *wirePort) Close() error {
	p.device.mu.Lock()
	delete(p.device.ports, p)
	p.device.mu.Unlock()
	p.mu.Lock()
	defer p.mu.Unlock()
	var errs []error
	for _, c := range p.byQP {
		errs = append(errs, c.qp.Destroy())
	}
	p.conns, p.byQP, p.cq = nil, nil, hal.CQ{}
	return errors.Join(append(errs, p.tearDown())...)
}
