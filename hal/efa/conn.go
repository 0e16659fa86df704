//go:build cgo

package efa

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/spin"
)

// A peer that had no receive is left alone for a time that doubles between these.
const (
	firstPause = 50 * time.Microsecond
	lastPause  = 50 * time.Millisecond

	never time.Duration = math.MaxInt64
)

// conn is only state here: the device knows nothing of it.
type conn struct {
	name   hal.Conn
	id     uint64
	peer   address
	to     ibv.Peer
	flying int // requests with the device
	moving int // the reads and writes among them

	parked   []hal.Descriptor // that found no receive, and wait for resume
	pause    time.Duration
	resume   time.Time
	answered bool
	deadline time.Time // for its first answer
	timed    fifo.Elem[*conn]

	err      error
	reported bool // as Broken
	gone     bool // the peer needs no telling of the end
	ended    bool // by Disconnect
}

func (p *port) Connect(ctx context.Context, name hal.Conn, h hal.Handshake) error {
	c := &conn{name: name, id: rand.Uint64() &^ kindMask}
	c.timed.Value = c
	p.mu.Lock()
	mine, err := address{Version: version, GID: p.device.gid, ID: c.id}, p.setUp()
	if err == nil {
		mine.QP, mine.QKey = p.sends.qp.Number, p.qkey
	}
	p.mu.Unlock()
	if err != nil {
		return fmt.Errorf("%s: %w", p.device.info.Name, err)
	}
	encoded, err := h.Swap(ctx, mine.encode())
	if err != nil {
		return err
	}
	if c.peer, err = decodeAddress(encoded); err != nil {
		return err
	}
	c.to = ibv.Peer{QP: c.peer.QP, QKey: c.peer.QKey}
	if c.to.Handle, err = p.device.reach(c.peer.GID); err != nil {
		return fmt.Errorf("%s: %w", p.device.info.Name, err)
	}
	p.mu.Lock()
	p.conns[name], p.byID[c.id] = c, c
	p.mu.Unlock()
	if _, err = h.Swap(ctx, nil); err != nil { // nothing is sent until both ends know the other
		p.mu.Lock()
		defer p.mu.Unlock()
		p.disconnect(c)
	}
	return err
}

func (p *port) fail(c *conn, reason error) {
	if c.err == nil {
		c.err = fmt.Errorf("%w: %s, to %v: %w", hal.ErrPeerLost, p.device.info.Name, netip.AddrFrom16(c.peer.GID), reason)
		c.parked, p.failing = nil, append(p.failing, c)
	}
}

// park keeps a request that the peer was not ready for. Those that were with it share one pause.
func (p *port) park(c *conn, d *hal.Descriptor) {
	if len(c.parked) == 0 {
		c.pause = min(max(2*c.pause, firstPause), lastPause)
		c.resume = time.Now().Add(c.pause/2 + rand.N(c.pause/2)) // so that many senders do not return together
	}
	c.parked = append(c.parked, *d)
	p.watch(c)
}

func (p *port) watch(c *conn) {
	if !c.timed.Listed() {
		p.timed.Push(&c.timed)
	}
}

// runTimers returns how long it is until the next. What lacks only room is tried again after a completion.
func (p *port) runTimers() (wait time.Duration) {
	wait = never
	for place, now := p.timed.Front(), time.Now(); place != nil; {
		c := place.Value
		switch place = place.Next(); {
		case c.ended:
			p.hangUp(c)
		case c.err != nil, c.answered && len(c.parked) == 0:
			c.timed.Remove()
		case !c.answered && now.After(c.deadline):
			p.fail(c, fmt.Errorf("no answer for %v: %s", p.device.firstAnswer, securityGroup))
		case !c.answered:
			wait = min(wait, c.deadline.Sub(now))
		case now.Before(c.resume):
			wait = min(wait, c.resume.Sub(now))
		default:
			n := 0
			for n < len(c.parked) && p.start(c, &c.parked[n]) {
				n++
			}
			c.parked = c.parked[:copy(c.parked, c.parked[n:])]
		}
	}
	p.queues.Post(p.refused)
	return wait
}

// Cancel can give back only what is parked. The device completes the rest without the peer's process.
func (p *port) Cancel(name hal.Conn, cookie uint64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	c := p.conns[name]
	if c == nil {
		return
	}
	for i := range p.moves.slots {
		if s := &p.moves.slots[i]; s.conn == c && s.Cookie == cookie {
			s.cancelled = true
		}
	}
	for i := range c.parked {
		if t := c.parked[i].Ticket(); t.Cookie == cookie {
			p.cq.Finish(&t, 0, hal.ErrCanceled)
			c.parked = append(c.parked[:i], c.parked[i+1:]...)
			return
		}
	}
}

func (p *port) Disconnect(name hal.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conns[name]; c != nil {
		p.disconnect(c)
	}
}

func (p *port) disconnect(c *conn) {
	if c.ended {
		return // it broke and was disconnected while Connect still ran
	}
	delete(p.conns, c.name)
	c.ended, c.parked = true, nil
	if !p.drain(func() int { return c.moving }) {
		p.replaceMoves()
	}
	p.cq.Forget(c.name)
	p.watch(c)
	p.runTimers()
	p.bell.Ring() // for what has been reaped, and to see the end through
}

// drain reaps until count is 0, or has not fallen for a time. That is longer if giving up would end other connections.
func (p *port) drain(count func() int) bool {
	for last, since := count(), time.Now(); last > 0; spin.Yield() {
		patience, waited := hal.CancelTimeout, time.Since(since)
		if p.reap(); p.moves.busy() > count() {
			patience *= 10
		}
		if count() < last {
			last, since = count(), time.Now()
		} else if waited > patience {
			return false
		}
	}
	return true
}

// replaceMoves takes back the memory of all reads and writes. It is not known whether those
// that are left have run, so their connections end.
func (p *port) replaceMoves() {
	if p.moves.qp.Halt() == nil {
		p.drain(p.moves.busy)
	}
	for i := range p.moves.slots {
		if p.moves.slots[i].conn != nil {
			p.finish(&p.moves, i, ibv.Flushed, codeFlushed)
		}
	}
	n := len(p.moves.slots)
	_ = p.moves.close() // it fails only if the device has gone
	if err := p.moves.open(p, movesBit, n, 0); err != nil {
		p.device.die(err)
	}
}

// hangUp tells the peer of the end, after all that was sent, since its sends would go on succeeding.
func (p *port) hangUp(c *conn) {
	switch {
	case c.flying > 0:
		c.timed.Remove() // its last completion brings it back
	case c.gone:
		p.forget(c)
	case p.start(c, &hal.Descriptor{Op: opHangUp}):
		c.gone = true
		c.timed.Remove()
	}
}

func (p *port) forget(c *conn) {
	c.timed.Remove()
	delete(p.byID, c.id)
	p.device.leave(c.peer.GID)
}
