//go:build cgo

package efa

import (
	"context"
	"encoding/binary"
	"errors"
	"math/rand/v2"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/ibv"
)

const (
	// A port has room for depth sends with the device, and as many reads and writes. When those
	// are all taken it adds more, up to maxDepth, with which the completion queue has 4,096 entries.
	depth, moreDepth, maxDepth = 256, 32, 1920

	// lookAgain is how often a sleeping port polls, on a driver without completion events.
	lookAgain = time.Millisecond
)

// port reaches all its peers from one queue pair, and they all reach it there. It takes
// no locked memory until its first connection.
//
// A device gives a request's memory back only by completing it, or by losing its queue pair. So
// a send is copied to the port's own memory, and reads and writes leave by a second
// queue pair, which no peer knows and which can be replaced.
type port struct {
	device *device
	bell   hal.Bell
	timer  *time.Timer
	stop   func() bool // the watch on the device

	mu      sync.Mutex // for Connect and the device's failure; the owner finds it free
	queues  *ibv.Queues
	polled  bool // there are no completion events
	qkey    uint32
	sends   lane
	moves   lane
	outbox  []ibv.Arena
	packets []packet // of the outbox, one for each slot of sends
	refused func(id uint64, err error)

	conns   map[hal.Conn]*conn
	byID    map[uint64]*conn // those that have ended too, until the device is done with them
	timed   fifo.List[*conn]
	failing []*conn // whose Broken waits for their last messages
	cq      hal.CQ
}

type packet struct {
	bytes []byte
	lkey  uint32
}

func (d *device) NewPort(bell hal.Bell) (hal.Port, error) {
	p := &port{device: d, bell: bell, conns: make(map[hal.Conn]*conn), byID: make(map[uint64]*conn)}
	p.timer, p.refused = time.AfterFunc(time.Hour, bell.Ring), p.postFailed
	p.timer.Stop()
	p.stop = context.AfterFunc(d.alive, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.failAll(context.Cause(d.alive))
		bell.Ring()
	})
	return p, nil
}

func (p *port) setUp() (err error) {
	d := p.device
	if d.alive.Err() != nil {
		return context.Cause(d.alive)
	} else if p.queues != nil {
		return p.openMoves()
	}
	defer func() {
		if err != nil {
			err = errors.Join(err, p.tearDown())
		}
	}()
	receives := min(d.receiveBuffers, d.attr.MaxReceives)
	if p.queues, err = d.context.NewQueues(p.entries(), p.bell.Ring); errors.Is(err, unix.EOPNOTSUPP) {
		p.polled = true
		p.queues, err = d.context.NewQueues(p.entries(), nil)
	}
	if err != nil {
		return err
	}
	p.qkey = rand.Uint32() >> 1 // the top bit is for privileged users
	if err = p.sends.open(p, sendsBit, receives); err == nil {
		err = p.openMoves()
	}
	if err != nil {
		return err
	}
	p.bell.Ring() // the owner may have armed when there was nothing to arm
	return p.queues.Stock(receives, d.packet)
}

// entries is the size of the completion queue.
func (p *port) entries() int { return 2*maxDepth + p.device.receiveBuffers }

func (p *port) openMoves() error {
	if p.moves.qp != nil || p.device.remote == 0 {
		return nil
	}
	return p.moves.open(p, movesBit, 0)
}

func (p *port) tearDown() error {
	err := errors.Join(p.sends.close(), p.moves.close())
	if p.queues != nil {
		err, p.queues = errors.Join(err, p.queues.Close()), nil
	}
	for i := range p.outbox {
		err = errors.Join(err, p.outbox[i].Close())
	}
	p.outbox, p.packets = nil, nil
	return err
}

func (p *port) Poll(out []hal.Completion) (n int) {
	p.mu.Lock()
	if p.cq.Len() == 0 && p.queues != nil {
		p.queues.TakeBack()
		if p.reap(); p.timed.Front() != nil {
			p.runTimers()
		}
	}
	if p.cq.Len() > 0 {
		n = p.cq.Drain(out)
	}
	p.mu.Unlock()
	return n
}

// reap takes a batch of the device's completions. Receives complete apart from sends, so after a
// failure it takes all, among which are the peer's last messages.
func (p *port) reap() (n int) {
	for more := true; more; {
		completions, err := p.queues.Poll(ibv.Batch)
		if err != nil {
			p.failAll(err)
		}
		failing := len(p.failing)
		p.take(completions)
		n, more = n+len(completions), len(p.failing) > failing || len(p.failing) > 0 && len(completions) == ibv.Batch && n < 2*p.entries()
	}
	for _, c := range p.failing {
		if p.conns[c.name] == c {
			p.cq.Push(hal.Completion{Kind: hal.Broken, Conn: c.name, Err: c.err})
		}
		c.reported = true
	}
	p.failing = p.failing[:0]
	return n
}

func (p *port) take(completions []ibv.Completion) {
	for i := range completions {
		if wc := &completions[i]; wc.ID()&(sendsBit|movesBit) != 0 {
			p.completed(wc)
		} else if !p.received(wc) {
			p.queues.Return(wc.ID())
		}
	}
}

// received reports whether it has lent the buffer.
func (p *port) received(wc *ibv.Completion) (lent bool) {
	n, imm, write := wc.Arrival()
	if status, _ := wc.Status(); status != ibv.Success {
		return false // its sender hears of it
	}
	if write {
		p.cq.Raise(imm)
		return false
	}
	if lent = p.deliver(p.queues.Buffer(wc.ID())[:n], imm); lent {
		p.queues.Lend(wc.ID())
	}
	return lent
}

// deliver acts on a packet, and reports whether a completion refers to its bytes.
func (p *port) deliver(packet []byte, imm uint32) bool {
	if len(packet) < headerSize {
		return false
	}
	header := binary.LittleEndian.Uint64(packet)
	c := p.byID[header&^kindMask]
	if c == nil {
		return false
	}
	if c.gone = c.gone || header&kindMask == kindHangUp; c.ended || c.reported {
		return false
	}
	switch c.answered = true; header & kindMask {
	case kindMessage:
		p.cq.Push(hal.Completion{Kind: hal.Message, Conn: c.name, Imm: imm, Data: packet[headerSize:]})
		return true
	case kindEvent:
		p.cq.Raise(imm)
	default:
		p.fail(c, errors.New(explain(codeUnknownPeer)))
	}
	return false
}

func (p *port) failAll(reason error) {
	for _, c := range p.conns {
		p.fail(c, reason)
	}
}

func (p *port) Arm() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.queues == nil {
		return true
	}
	if !p.polled && p.queues.Arm() != nil || p.reap() > 0 {
		return false
	}
	wait := p.runTimers()
	if p.polled {
		wait = min(wait, lookAgain)
	}
	if p.timer.Stop(); wait < never {
		p.timer.Reset(wait)
	}
	return p.cq.Len()+len(p.failing) == 0 && p.queues.Stocked()
}
