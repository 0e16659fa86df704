//go:build cgo

package efa

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/rcwire"
)

// The id of a receive is its buffer's. That of a request is its lane's bit and its slot, since
// a read completes with the opcode of a send.
const sendsBit, movesBit = 1 << 63, 1 << 62

// opHangUp is the port's own.
const opHangUp hal.Op = 0xff

// lane is a queue pair, and the requests that it has. They complete in any order.
type lane struct {
	qp    *ibv.QP
	bit   uint64
	limit int // of slots
	slots []slot
	free  []int
}

type slot struct {
	hal.Descriptor
	conn      *conn
	cancelled bool
}

func (l *lane) open(p *port, bit uint64, receives int) (err error) {
	limit := min(maxDepth, p.device.attr.MaxSends)
	if l.qp, err = p.queues.NewSRD(p.device.attr, limit, receives, p.qkey); errors.Is(err, unix.ENOMEM) {
		return fmt.Errorf("%w; all processes share the device's queue pairs, usually 256, and a Worker takes up to two", err)
	} else if err != nil {
		return err
	}
	l.bit, l.limit = bit, limit
	return l.grow(p, depth)
}

// grow adds up to n slots.
func (l *lane) grow(p *port, n int) error {
	if n = min(n, l.limit-len(l.slots)); n > 0 && l == &p.sends {
		arena, err := p.device.context.NewArena(n*p.device.packet, 0)
		if err != nil {
			return err
		}
		p.outbox = append(p.outbox, arena)
		for bytes := range slices.Chunk(arena.Bytes, p.device.packet) {
			p.packets = append(p.packets, packet{bytes, arena.LKey})
		}
	}
	for range n {
		l.free, l.slots = append(l.free, len(l.slots)), append(l.slots, slot{})
	}
	return nil
}

func (l *lane) busy() int { return len(l.slots) - len(l.free) }

// admits reports whether a connection that has that many slots may take another. Stalled
// peers keep theirs, so each leaves as many as it has, and the last quarter go one to a connection.
func (l *lane) admits(has int) bool {
	return has < len(l.free)-len(l.slots)/4 || has == 0 && len(l.free) > 0
}

func (l *lane) close() (err error) {
	if l.qp != nil {
		err = l.qp.Destroy()
	}
	*l = lane{}
	return err
}

func (p *port) Post(batch []hal.Descriptor) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for ; n < len(batch); n++ {
		d := &batch[n]
		c := p.conns[d.Conn]
		if c == nil || c.err != nil {
			continue
		}
		if d.Op == hal.OpPut && len(d.Data) == 0 && d.Flags&hal.RaiseEvent == 0 {
			t := d.Ticket()
			p.cq.Finish(&t, 0, nil) // no put is lazy, so this has none to end
		} else if len(c.parked) > 0 || !p.start(c, d) {
			break
		}
	}
	if p.queues != nil {
		p.queues.Post(p.refused)
	}
	return n
}

// start adds a request to the next post, or reports false if there is no room.
func (p *port) start(c *conn, d *hal.Descriptor) bool {
	l, has, kind := &p.sends, c.flying-c.moving, uint64(kindMessage)
	switch {
	case d.Op == opHangUp:
		kind = kindHangUp
	case d.Op == hal.OpSend:
	case len(d.Data) == 0:
		kind = kindEvent
	default:
		l, has = &p.moves, c.moving
	}
	if has == 0 && len(l.free) == 0 { // one host that has gone can stall hundreds of peers
		_ = l.grow(p, moreDepth) // or else it waits for a slot
	}
	if !l.admits(has) {
		return false
	}
	i := l.free[len(l.free)-1]
	l.free, l.slots[i] = l.free[:len(l.free)-1], slot{Descriptor: *d, conn: c}
	r := ibv.Request{ID: l.bit | uint64(i), Opcode: ibv.SendImm, Imm: d.Imm, To: &c.to}
	if c.flying++; l == &p.sends {
		packet := p.packets[i].bytes[:headerSize+len(d.Data)]
		binary.LittleEndian.PutUint64(packet, c.peer.ID|kind)
		copy(packet[headerSize:], d.Data)
		r.Local, r.LKey = packet, p.packets[i].lkey
	} else {
		key := d.Remote.Handle.(*rcwire.Key)
		r.Opcode, r.Local, r.LKey, r.Remote, r.RKey = ibv.Write, d.Data, ibv.LocalKey(d.Region), key.Addr+d.Offset, key.RKey
		if c.moving++; c.moving == 1 {
			c.moved = time.Now()
		}
		if d.Op == hal.OpGet {
			r.Opcode = ibv.Read
		} else if d.Flags&hal.RaiseEvent != 0 {
			r.Opcode = ibv.WriteImm
		}
	}
	if c.deadline.IsZero() && !c.answered {
		c.deadline = time.Now().Add(p.device.firstAnswer)
		p.watch(c)
	}
	if p.queues.Room() == 0 {
		p.queues.Post(p.refused)
	}
	p.queues.Add(l.qp, &r)
	return true
}

func (p *port) slotOf(id uint64) (*lane, int) {
	if id&movesBit != 0 {
		return &p.moves, int(id &^ movesBit)
	}
	return &p.sends, int(id &^ sendsBit)
}

func (p *port) postFailed(id uint64, err error) {
	l, i := p.slotOf(id)
	p.fail(l.slots[i].conn, err)
	p.finish(l, i, ibv.Flushed, codeFlushed)
}

func (p *port) completed(wc *ibv.Completion) {
	if l, i := p.slotOf(wc.ID()); i < len(l.slots) && l.slots[i].conn != nil {
		status, code := wc.Status()
		p.finish(l, i, status, code)
	}
}

// finish ends a request. An error is that one's alone, and leaves the queue pair to the other peers.
func (p *port) finish(l *lane, i int, status ibv.Status, code uint32) {
	s := l.slots[i]
	c, t := s.conn, s.Ticket()
	l.slots[i], l.free = slot{}, append(l.free, i)
	if c.flying--; l == &p.moves {
		c.moving, c.moved = c.moving-1, time.Now()
	}
	c.gone = c.gone || code == codeNoQueuePair || s.Op == opHangUp && status == ibv.Success
	switch {
	case c.ended:
		p.watch(c)
	case c.reported:
	case status == ibv.Success:
		if c.answered = true; len(c.parked) == 0 {
			c.pause /= 2
		}
		p.cq.Finish(&t, 0, nil)
	case c.err != nil:
	case code == codeNotReady && s.cancelled:
		p.cq.Finish(&t, 0, hal.ErrCanceled)
	case code == codeNotReady:
		c.answered = true
		p.park(c, &s.Descriptor)
	case code == codeBadKey:
		c.answered = true
		p.cq.Finish(&t, 0, rcwire.ErrRefused)
	default:
		p.fail(c, fmt.Errorf("%s (vendor code %d)", cmp.Or(explain(code), status.String()), code))
	}
}
