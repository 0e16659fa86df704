//go:build cgo

package efa

import (
	"fmt"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/spin"
)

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
	p.end(c)
	if !p.drain(c.moved, func() int { return c.moving }) {
		p.replaceMoves()
	}
	p.cq.Forget(c.name)
	p.runTimers()
	p.bell.Ring() // for what has been reaped, and to see the end through
}

// end leaves the rest to hangUp, which tries until the peer would have given this end up anyway.
func (p *port) end(c *conn) {
	delete(p.conns, c.name)
	c.ended, c.parked, c.resume, c.deadline = true, nil, time.Time{}, time.Now().Add(3*p.device.firstAnswer)
	p.watch(c)
}

// drain reaps until count is 0, or has not fallen for a time. That is longer if giving up would end other connections.
func (p *port) drain(since time.Time, count func() int) bool {
	var backoff spin.Backoff
	for last := count(); last > 0; {
		patience, waited := hal.CancelTimeout, time.Since(since)
		reaped, left := p.reap(), count()
		if p.moves.busy() > left && len(p.conns) > 0 {
			patience *= 10
		}
		switch {
		case left < last:
			last, since = left, time.Now()
			backoff.Reset()
		case waited > patience && reaped < ibv.Batch:
			return false
		case !backoff.Wait():
			time.Sleep(100 * time.Microsecond)
		}
	}
	return true
}

// replaceMoves takes back the memory of all reads and writes. It is not known whether those
// that are left have run, so their connections end.
func (p *port) replaceMoves() {
	if p.moves.qp.Halt() == nil {
		p.drain(time.Now(), p.moves.busy)
	}
	for i := range p.moves.slots {
		if p.moves.slots[i].conn != nil {
			p.finish(&p.moves, i, ibv.Flushed, codeFlushed)
		}
	}
	_ = p.moves.close() // it fails only if the device has gone

	// The device may flush only now, and the next queue pair gets this one's number.
	// libefa answers each such entry with an error, and takes it off the queue.
	for range p.entries() {
		completions, err := p.queues.Poll(ibv.Batch)
		if p.take(completions); err == nil && len(completions) == 0 {
			break
		}
	}
	if err := p.openMoves(); err != nil {
		p.failAll(fmt.Errorf("replacing a queue pair: %w", err))
	}
}

// hangUp tells the peer of the end, after all that was sent, since its sends would go on
// succeeding. It returns how long it is until the next try.
func (p *port) hangUp(c *conn, now time.Time) time.Duration {
	switch {
	case c.flying > 0:
		c.timed.Remove() // its last completion brings it back
	case c.gone || now.After(c.deadline):
		p.forget(c)
	case now.Before(c.resume):
		return c.resume.Sub(now)
	case p.start(c, &hal.Descriptor{Op: opHangUp}):
		c.backOff()
		c.timed.Remove()
	}
	return never
}

func (p *port) forget(c *conn) {
	c.timed.Remove()
	delete(p.byID, c.id)
	p.device.leave(c.peer.GID)
}

// Close waits for the hang-ups, because a queue pair takes its sends with it.
func (p *port) Close() error {
	p.stop()
	p.mu.Lock()
	defer p.mu.Unlock()
	p.timer.Stop()
	for _, c := range p.conns {
		p.end(c)
	}
	if p.queues != nil && p.device.alive.Err() == nil {
		p.drain(time.Now(), func() int { p.runTimers(); return len(p.byID) })
	}
	err := p.tearDown()
	for _, c := range p.byID {
		p.forget(c)
	}
	p.conns, p.cq = nil, hal.CQ{}
	return err
}
