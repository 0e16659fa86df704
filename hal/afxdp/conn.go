package afxdp

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/rcwire"
	"github.com/doorbell/doorbell/internal/roce"
	"github.com/doorbell/doorbell/internal/xsk"
)

const (
	// keptEnded is how many connections an engine keeps after their end, to answer their peers.
	keptEnded = 256

	// maxConns is what the 16 bits after the prefix of a queue pair's number allow.
	maxConns = 1<<16 - keptEnded
)

// conn is a queue pair, and its roce.Host. The engine's lock guards it.
type conn struct {
	port   *port // nil once it has ended
	id     hal.Conn
	number uint32
	qp     *roce.QP // nil until the peer is known
	peer   rcwire.Address
	framer roce.Framer
	local  bool // the peer has this same address
	broken bool

	ready, timed fifo.Elem[*conn]
	ledger       rcwire.Ledger
	flushed      [1]byte
}

func (p *port) Connect(ctx context.Context, id hal.Conn, h hal.Handshake) error {
	d, e := p.device, p.engine
	c, err := p.create(id)
	if err != nil {
		return err
	}
	// A random first number keeps out late packets for an earlier user of this queue pair's number.
	mine := rcwire.Address{
		QP: c.number, PSN: rand.Uint32N(1 << 24), GID: d.address.As16(), MTU: uint16(e.mtu), ReadsIn: roce.ReadsIn, NeedsGRH: true, AcksUnasked: true,
	}
	var path roce.Path
	err = rcwire.Meet(ctx, h, mine, func(peer rcwire.Address) (mtu uint16, err error) {
		to := netip.AddrFrom16(peer.GID).Unmap()
		if path, mtu, err = d.route(ctx, to); err != nil {
			err = fmt.Errorf("%s, from %v to %v: %w", d.info.Name, d.address, to, err)
		}
		return mtu, err
	}, func(peer rcwire.Address) error {
		e.mu.Lock()
		defer e.mu.Unlock()
		if peer.GID == mine.GID && e.byQP[peer.QP] == nil {
			return fmt.Errorf("%w: %s: the peer is another process with this same address, which no frame leads to; add shm to DOORBELL_BACKEND", hal.ErrUnusable, d.info.Name)
		}
		path.SourcePort = 0xc000 | uint16(mine.PSN)
		c.peer, c.framer, c.local, p.conns[id] = peer, roce.NewFramer(path), peer.GID == mine.GID, c
		c.qp = roce.NewQP(roce.Config{
			PeerQP: peer.QP, SendPSN: mine.PSN, ReceivePSN: peer.PSN, MTU: int(peer.MTU), ReadsOut: int(peer.ReadsIn),
			AcksUnasked: peer.AcksUnasked, MinTimeout: d.options.minTimeout, GiveUp: d.options.giveUp,
		}, c, &d.memory)
		return nil
	})
	if err != nil {
		e.mu.Lock()
		defer e.mu.Unlock()
		p.disconnect(c)
	}
	return err
}

func (p *port) create(id hal.Conn) (*conn, error) {
	e := p.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if len(e.byQP)-e.ended.Len() >= maxConns {
		return nil, fmt.Errorf("%w: %s has %d connections", hal.ErrFull, p.device.info.Name, maxConns)
	}
	c := &conn{port: p, id: id}
	for c.ready.Value, c.timed.Value = c, c; c.number == 0 || e.byQP[c.number] != nil; e.lastQP++ {
		c.number = xsk.QPPrefix<<16 | uint32(e.lastQP)
	}
	e.byQP[c.number] = c
	return c, nil
}

func (p *port) Disconnect(id hal.Conn) {
	p.engine.mu.Lock()
	defer p.engine.mu.Unlock()
	if c := p.conns[id]; c != nil {
		p.disconnect(c)
	}
}

func (p *port) disconnect(c *conn) {
	e := p.engine
	if c.port == nil {
		return // it broke and was disconnected while Connect still ran
	}
	if c.port = nil; c.qp != nil {
		if buffer := c.qp.Close(); buffer != nil {
			p.free = append(p.free, buffer)
		}
		delete(p.conns, c.id)
		p.cq.Forget(c.id)
		for range p.filled.Len() {
			if message := p.filled.Pop(); message.Conn == c.id {
				p.free = append(p.free, message.Data)
			} else {
				p.filled.Push(message)
			}
		}
	}
	if e.ended.Push(c.number); e.ended.Len() > keptEnded {
		oldest := e.byQP[e.ended.Pop()]
		oldest.ready.Remove()
		oldest.timed.Remove()
		delete(e.byQP, oldest.number)
	}
}

func (c *conn) Buffer() (buffer []byte) {
	p := c.port
	if last := len(p.free) - 1; last >= 0 {
		buffer, p.free = p.free[last][:rcwire.FrameSize], p.free[:last]
	} else if p.buffers < p.device.options.receiveBuffers {
		buffer, p.buffers = make([]byte, rcwire.FrameSize), p.buffers+1
	}
	return buffer
}

func (c *conn) Message(data []byte, imm uint32) {
	p := c.port
	message := hal.Completion{Kind: hal.Message, Conn: c.id, Imm: imm, Data: data}
	p.filled.Push(message)
	p.cq.Push(message)
	p.wake()
}

func (c *conn) Event(imm uint32) bool {
	c.port.wake()
	return c.port.cq.Raise(imm)
}

func (c *conn) Done(w *roce.Work, value uint64) {
	c.ledger.Retire(&c.port.cq, &c.peer, w.Op, &w.Ticket, value)
	c.port.wake()
}

func (c *conn) Failed(err error, refused *roce.Work) {
	p := c.port
	if refused != nil {
		p.cq.Finish(&refused.Ticket, 0, rcwire.ErrRefused)
	}
	if c.broken = true; p.engine.nic.Sockets[0].Down && !c.local {
		err = fmt.Errorf("%w: the interface is down, or has been removed", hal.ErrPeerLost)
	}
	p.cq.Push(hal.Completion{Kind: hal.Broken, Conn: c.id, Err: fmt.Errorf("%s, to %v: %w", p.device.info.Name, netip.AddrFrom16(c.peer.GID).Unmap(), err)})
	p.wake()
}
