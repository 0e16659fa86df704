//go:build cgo

package verbs

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/rcwire"
)

// sendDepth is the size of a send queue, if the device allows.
const sendDepth = 128

// conn is one queue pair.
type conn struct {
	id     hal.Conn
	qp     *ibv.QP
	peer   rcwire.Address
	depth  int
	broken bool

	stalls  int // the watchdog's checks since oldest was other than watched
	watched uint32

	works     fifo.Queue[work] // the send queue; a completion ends all up to its own
	oldest    uint32           // the number of the first of them
	quiet     int              // works since one was signalled
	signalled int              // how many of them will complete
	ledger    rcwire.Ledger
}

func (p *wirePort) conn(id hal.Conn) *conn {
	if int(id) < len(p.conns) {
		return p.conns[id]
	}
	return nil
}

func (p *wirePort) Connect(ctx context.Context, id hal.Conn, h hal.Handshake) error {
	c, mine, err := p.create(id)
	if err != nil {
		return fmt.Errorf("%s: %w", p.device.info.Name, err)
	}
	anyRoute := func(rcwire.Address) (uint16, error) { return mine.MTU, nil }
	if err := rcwire.Meet(ctx, h, mine, anyRoute, func(peer rcwire.Address) error { return p.attach(c, mine, peer) }); err != nil {
		p.mu.Lock()
		defer p.mu.Unlock()
		return errors.Join(err, p.destroy(c))
	}
	return nil
}

func (p *wirePort) create(id hal.Conn) (*conn, rcwire.Address, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	d := p.device
	c := &conn{id: id, depth: min(sendDepth, d.context.Attr.MaxSends)}
	link, err := d.context.Port(d.path.Port) // the MTU follows the interface's
	if err == nil {
		err = p.setUp()
	}
	if err == nil {
		// A queue pair that fails completes every request, so there is room for all.
		err = p.queues.Reserve(p.receives + (len(p.byQP)+1)*c.depth)
	}
	if err == nil {
		c.qp, err = p.queues.NewQP(c.depth, d.info.Limits.Inline)
	}
	if err != nil {
		return nil, rcwire.Address{}, err
	}
	p.byQP[c.qp.Number] = c
	// A random first number keeps out late packets for an earlier user of this queue pair's number.
	address := rcwire.Address{
		QP: c.qp.Number, PSN: rand.Uint32N(1 << 24), GID: d.gid, LID: link.LID, MTU: uint16(link.MTU), ReadsIn: uint8(d.path.ReadsIn),
		NeedsGRH: link.Ethernet || link.NeedsGRH, FlushKey: p.public.RKey,
	}
	if !d.software { // whose CPU stores a write before it acknowledges it
		address.FlushAddr = ibv.Address(p.public.Bytes)
	}
	return c, address, nil
}

func (p *wirePort) attach(c *conn, mine, peer rcwire.Address) error {
	d := p.device
	path := d.path
	path.Global, path.GID, path.LID = mine.NeedsGRH || peer.NeedsGRH, peer.GID, peer.LID
	path.QP, path.SendPSN, path.ReceivePSN = peer.QP, mine.PSN, peer.PSN
	path.MTU, path.ReadsOut = int(peer.MTU), min(d.context.Attr.MaxReadsOut, int(peer.ReadsIn))
	// On Ethernet this may wait for a neighbour's answer, so it does not hold the lock.
	if err := c.qp.Connect(path); err != nil {
		return fmt.Errorf("%s, from GID %d to %v: %w", d.info.Name, path.GIDIndex, netip.AddrFrom16(peer.GID).Unmap(), err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if c.broken {
		return fmt.Errorf("%w: %s: the connection failed as it was made", hal.ErrPeerLost, d.info.Name)
	}
	p.conns = append(p.conns, make([]*conn, max(0, int(c.id)+1-len(p.conns)))...)
	c.peer, p.conns[c.id] = peer, c
	return nil
}

func (p *wirePort) Disconnect(id hal.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conn(id); c != nil {
		_ = p.destroy(c) // it fails only if the device has gone
	}
}

// destroy first lets the queue pair flush. Some providers otherwise drop its
// completions, and with them buffers of the shared receive queue.
func (p *wirePort) destroy(c *conn) error {
	if p.byQP[c.qp.Number] != c {
		return nil // it broke and was disconnected while Connect still ran
	}
	if c.broken = true; p.conn(c.id) == c {
		if c.qp.Halt() == nil {
			p.add(c, &ibv.Request{Opcode: ibv.Write, Flags: ibv.Signaled}, work{})
			p.queues.Post(func(uint64, error) { c.works = fifo.Queue[work]{} })
		}
		for start := time.Now(); c.works.Len() > 0 && time.Since(start) < hal.CancelTimeout; {
			p.reap()
		}
		p.conns[c.id] = nil
	}
	err := c.qp.Destroy()
	p.retire(c, c.works.Len())
	delete(p.byQP, c.qp.Number)
	p.cq.Forget(c.id)
	p.restock()
	p.bell.Ring() // for what reap has found
	return err
}

// restock makes up for the buffer of a message that the end of a connection has cut short. Soft-RoCE
// and bnxt_re never complete that receive, and mlx5 drops a completion that is late. Nothing
// says whose a buffer is, so it waits until other connections' messages have ended or failed.
func (p *wirePort) restock() {
	queues, begun := p.queues, p.queues.Begun()
	if len(begun) == 0 {
		return
	}
	time.AfterFunc(p.device.retryTime(), func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.queues != queues {
			return
		}
		for p.reap() == ibv.Batch {
		}
		for _, id := range begun {
			queues.Replace(id)
		}
		p.bell.Ring()
	})
}
