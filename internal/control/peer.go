package control

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/sockets"
)

// beats is how many heartbeats fit in Config.Timeout.
const beats = 6

// maxOutbox bounds what waits for a peer that does not read.
const maxOutbox = 64 << 20

var (
	errLeft  = errors.New("it has closed its job")
	errEnded = errors.New("its process ended without closing its job")
)

// peer is another rank. Mesh.mu guards it.
type peer struct {
	rank int

	// Two ranks that dial at once have two connections. Each writes to its first
	// and reads both, so order holds.
	conns []net.Conn

	outbox   []byte
	writing  bool // a goroutine dials, or empties outbox
	silence  int  // heartbeats since it was heard
	finished bool
	lost     bool
	watched  bool // it is a client that is lost, but whose process may still run
}

// peer takes a rank for lost if it is not connected and has no address to dial, as none has in a service.
func (m *Mesh) peer(rank int) *peer {
	if m.peers[rank] == nil {
		if rank < 0 || rank >= len(m.addresses) {
			return &peer{rank: rank, lost: true}
		}
		m.peers[rank] = &peer{rank: rank}
	}
	return m.peers[rank]
}

// Send queues msg, of under 64 KiB, for a rank's Handler. It does not block.
func (m *Mesh) Send(rank int, msg []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.queue(m.peer(rank), appendFrame(nil, frameMessage, msg))
}

// Watch connects to a rank, so that its loss is seen even if rank 0 has gone.
func (m *Mesh) Watch(rank int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if rank != m.Rank && len(m.peer(rank).conns) == 0 {
		m.queue(m.peer(rank), appendFrame(nil, frameHeartbeat, nil))
	}
}

// queue keeps frames, and does not change them.
func (m *Mesh) queue(p *peer, frames []byte) {
	switch {
	case p.lost || m.closing:
	case len(p.outbox) > maxOutbox:
		m.lose(p, errors.New("it does not read its control connection"), true)
	default:
		if len(p.outbox) == 0 {
			p.outbox = slices.Clip(frames) // so that all ranks share one table
		} else {
			p.outbox = append(p.outbox, frames...)
		}
		if !p.writing {
			p.writing = true
			m.routines.Go(func() { m.write(p) })
		}
	}
}

func (m *Mesh) write(p *peer) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if len(p.conns) == 0 && !p.lost {
		m.mu.Unlock()
		c, err := m.dial(m.ctx, p.rank, m.addressOf(p.rank))
		m.mu.Lock()
		if err == nil {
			m.attach(p, c)
		} else if len(p.conns) == 0 {
			m.lose(p, fmt.Errorf("it cannot be reached: %w", err), false) // if it died, rank 0 says so
		}
	}
	for len(p.outbox) > 0 && len(p.conns) > 0 {
		c, frames := p.conns[0], p.outbox
		p.outbox = nil
		m.mu.Unlock()
		_, _ = c.Write(frames) // the reader judges a failure, once it has read the rest
		m.mu.Lock()
	}
	p.writing = false
	m.notify()
}

func (m *Mesh) attach(p *peer, c net.Conn) {
	if p.lost || m.ctx.Err() != nil {
		m.drop(c)
		return
	}
	if p.conns = append(p.conns, c); m.closing && len(p.conns) == 1 {
		_, _ = c.Write(appendFrame(nil, frameGoodbye, nil)) // a first frame cannot block
	}
	m.serve(p, c)
}

func (m *Mesh) serve(p *peer, c net.Conn) {
	var partial []byte
	w := &sockets.Watch{
		Conn: c,
		Heard: func(data []byte) (err error) {
			partial, err = m.read(p, append(partial, data...))
			return err
		},
		Ended: func(err error) { m.ended(p, c, err) },
	}
	m.conns[c] = w
	m.reader.Start(w)
}

func (m *Mesh) ended(p *peer, c net.Conn, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.drop(c)
	p.conns = slices.DeleteFunc(slices.Clone(p.conns), func(other net.Conn) bool { return other == c })
	switch {
	case p.watched && !m.closing && !errors.Is(err, errLeft):
		m.handler.Lose(p.rank, ErrEnded, true)
	case errors.Is(err, errLeft):
		m.lose(p, err, false)
	case errors.Is(err, hal.ErrProtocol):
		m.lose(p, err, true)
	case len(p.conns) == 0:
		m.lose(p, errEnded, true)
	}
	m.notify()
}

// read acts on the whole frames of a stream, and returns the rest.
func (m *Mesh) read(p *peer, stream []byte) ([]byte, error) {
	for len(stream) >= frameHead {
		kind, size, err := parseHead(stream)
		if err != nil || len(stream) < frameHead+size {
			return stream, err
		}
		body := stream[frameHead:][:size]
		if err := m.heard(p, kind, body); err != nil {
			return nil, err
		}
		if stream = stream[frameHead+size:]; kind == frameMessage {
			m.handler.Receive(p.rank, body)
		}
	}
	return append([]byte(nil), stream...), nil
}

func (m *Mesh) heard(p *peer, kind byte, body []byte) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	p.silence = 0
	switch {
	case kind == frameMessage, kind == frameHeartbeat:
	case kind == frameGoodbye:
		return errLeft
	case kind == frameFinished && m.isMaster():
		m.count(p)
	case kind == frameRelease && p.rank == 0:
		m.release()
	case kind == frameLost && p.rank == 0 && len(body) >= 5 && int(binary.LittleEndian.Uint32(body)) < m.Size:
		m.relayed(int(binary.LittleEndian.Uint32(body)), body[4] != 0, string(body[5:]))
	default:
		return fmt.Errorf("%w: control frame %d is out of place", hal.ErrProtocol, kind)
	}
	return nil
}

func (m *Mesh) relayed(rank int, died bool, reason string) {
	if rank == m.Rank || m.closing {
		return
	}
	// A rank that left says so itself where it can, after its last messages.
	if p := m.peer(rank); died && p.lost {
		m.handler.Lose(rank, errors.New(reason), true)
	} else if died || len(p.conns) == 0 {
		m.lose(p, errors.New(reason), died)
	}
}

func (m *Mesh) count(p *peer) {
	if !p.finished {
		p.finished = true
		m.finish()
	}
}

func (m *Mesh) lose(p *peer, reason error, died bool) {
	if p.lost {
		return
	}
	if p.lost, p.outbox = true, nil; m.Size == 0 { // a service has no size
		reason = m.dismiss(p, reason)
	}
	for i := 0; i < len(p.conns) && !p.watched; i++ {
		m.drop(p.conns[i])
	}
	if m.closing {
		return
	}
	m.Log.Debug("lost a rank", "rank", p.rank, "reason", reason)
	m.handler.Lose(p.rank, reason, died)
	if p.rank == 0 {
		m.release()
	}
	if !m.isMaster() {
		return
	}
	if m.count(p); died || !m.isReleased() {
		news := append(binary.LittleEndian.AppendUint32(nil, uint32(p.rank)), 0)
		if died {
			news[4] = 1
		}
		frame := appendFrame(nil, frameLost, append(news, reason.Error()...))
		for _, other := range m.peers {
			m.queue(other, frame)
		}
	}
}

// beat counts its own ticks and not the clock, so that a job that was suspended
// as a whole does not wake up to find all its peers overdue.
func (m *Mesh) beat() {
	ticker := time.NewTicker(m.Timeout / beats)
	defer ticker.Stop()
	for {
		select {
		case <-ticker.C:
		case <-m.ctx.Done():
			return
		}
		m.mu.Lock()
		for _, p := range m.peers {
			if len(p.conns) == 0 {
				continue
			}
			if p.silence++; p.silence > beats {
				m.lose(p, fmt.Errorf("it has been silent for %v", m.Timeout), true)
			}
			m.queue(p, appendFrame(nil, frameHeartbeat, nil))
		}
		m.mu.Unlock()
	}
}
