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
	flying int       // requests with the device
	moving int       // the reads and writes among them
	moved  time.Time // when those last made progress

	parked   []hal.Descriptor // that found no receive, and wait for resume
	retries  uint64
	pause    time.Duration
	resume   time.Time
	answered bool
	deadline time.Time // for its first answer or, once it has ended, for telling the peer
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
		c.backOff()
	}
	c.parked, c.retries = append(c.parked, *d), c.retries+1
	p.watch(c)
}

func (p *port) Retries(name hal.Conn) uint64 {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conns[name]; c != nil {
		return c.retries
	}
	return 0
}

func (c *conn) backOff() {
	c.pause = min(max(2*c.pause, firstPause), lastPause)
	c.resume = time.Now().Add(c.pause/2 + rand.N(c.pause/2)) // so that many senders do not return together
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
			wait = min(wait, p.hangUp(c, now))
		case c.err != nil, c.answered && len(c.parked) == 0:
			c.timed.Remove()
		case !c.answered && now.After(c.deadline):
			if wait = 0; p.reap() == 0 { // or the answer may lie unread
				p.fail(c, fmt.Errorf("no answer for %v: %s", p.device.firstAnswer, securityGroup))
			}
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
