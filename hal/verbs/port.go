//go:build cgo

package verbs

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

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

	// memory is a page that peers read to flush their puts, then what the device
	// writes: a word that those reads land in, atomics' results, and receive buffers.
	memory          []byte
	public, private ibv.MR
	words, buffers  []byte
	freeWords       []int
	lent, spent     []uint64 // receive buffers with the owner, and to be posted again
}

func (p *wirePort) setUp() (err error) {
	if p.queues != nil {
		return nil
	}
	d, page := p.device, os.Getpagesize()
	receives := min(d.options[receiveBuffers], d.context.Attr.MaxReceives)
	words := 8 * (1 + atomicWords)
	size := page + rcwire.FrameSize*(2+receives)
	if p.memory, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, p.tearDown())
		}
	}()
	p.words, p.buffers = p.memory[page:][:words], p.memory[page+2*rcwire.FrameSize:]
	if p.public, err = d.context.Register(p.memory[:page], ibv.RemoteRead); err != nil {
		return err
	}
	if p.private, err = d.context.Register(p.memory[page:], ibv.LocalWrite); err != nil {
		return err
	}
	if p.queues, err = d.context.NewQueues(receives, receives+d.options[connections]*sendDepth, p.bell.Ring); err != nil {
		return err
	}
	for word := range atomicWords {
		p.freeWords = append(p.freeWords, 1+word)
	}
	for i := range uint64(receives) {
		p.spent = append(p.spent, i)
	}
	for len(p.spent) > 0 {
		p.reap()
	}
	p.bell.Ring() // the owner may have armed when there was nothing to arm
	return nil
}

func (p *wirePort) tearDown() error {
	var errs []error
	if p.queues != nil {
		errs = append(errs, p.queues.Close())
	}
	for _, mr := range []ibv.MR{p.public, p.private} {
		if mr != (ibv.MR{}) {
			errs = append(errs, mr.Deregister())
		}
	}
	if p.memory != nil {
		errs = append(errs, unix.Munmap(p.memory))
	}
	p.queues, p.public, p.private, p.memory = nil, ibv.MR{}, ibv.MR{}, nil
	return errors.Join(errs...)
}

func (p *wirePort) buffer(id uint64) []byte {
	return p.buffers[id*rcwire.FrameSize:][:rcwire.FrameSize]
}
func (p *wirePort) word(i int) []byte { return p.words[8*i:][:8] }

func (p *wirePort) Poll(out []hal.Completion) (n int) {
	p.mu.Lock()
	if p.cq.Len() == 0 {
		if len(p.lent) > 0 {
			p.spent, p.lent = append(p.spent, p.lent...), p.lent[:0]
		}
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
	for n := len(p.spent) - 1; n >= 0 && p.queues.Receive(p.spent[n], p.buffer(p.spent[n]), p.private.LKey); n-- {
		p.spent = p.spent[:n]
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
	case c == nil || c.broken:
	case status != ibv.Success:
		p.fail(c, p.explain(wc))
	default:
		n, imm, write := wc.Arrival()
		if write {
			p.cq.Raise(imm)
			break
		}
		p.cq.Push(hal.Completion{Kind: hal.Message, Conn: c.id, Imm: imm, Data: p.buffer(wc.ID())[:n]})
		p.lent = append(p.lent, wc.ID())
		return
	}
	p.spent = append(p.spent, wc.ID())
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
	if p.cq.Len()+len(p.spent) > 0 {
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
	return p.queues.Arm() == nil && p.reap() == 0 && p.cq.Len()+len(p.lent)+len(p.spent) == 0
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
