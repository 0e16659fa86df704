package control

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// MaxRanks bounds the ranks of a job. A server gives those out in turn.
const MaxRanks = 1 << 20

// MaxClients bounds the clients that a server has at once.
const MaxClients = 1 << 16

// ErrEnded is the reason for losing a peer in a service when the kernel has closed its connection.
var ErrEnded = errors.New("its process ended without closing")

var (
	errHungUp    = errors.New("it has hung up")
	errDismissed = errors.New("the server has disconnected it")
	errWelcome   = fmt.Errorf("%w: a malformed welcome", hal.ErrProtocol)
)

// Admitter is the Handler of a server.
type Admitter interface {
	Handler

	// Admit hears of a client before anything else does. Its error goes to the client.
	Admit(rank int, card []byte) error
}

// welcome is the body of a server's frameJob. Its timeout holds for both, or
// one's heartbeats could be too rare for the other.
type welcome struct {
	Job     uint64
	Rank    uint32
	Timeout time.Duration
}

// Listen makes a server, which admits clients from Start on.
func Listen(ctx context.Context, config Config, address string) (*Mesh, error) {
	m, err := newMesh(config)
	if err != nil {
		return nil, err
	}
	if m.listener, err = new(net.ListenConfig).Listen(ctx, "tcp", address); err != nil {
		m.shut()
		return nil, err
	}
	m.Job, m.Cards = newJobID(), [][]byte{config.Card}
	m.accept = func() { m.listen(m.listener, identity{}, anyRank, func(_ int, c net.Conn) { m.sendWelcome(c) }) }
	return m, nil
}

// Addr returns where a server listens.
func (m *Mesh) Addr() net.Addr { return m.listener.Addr() }

// sendWelcome gives a rank to a client that has proved itself, or tells it why it has none.
func (m *Mesh) sendWelcome(c net.Conn) {
	_ = c.SetDeadline(time.Now().Add(strangerTime))
	kind, card, err := readFrame(c)
	m.mu.Lock()
	defer m.mu.Unlock()
	if err != nil || kind != frameEntry || m.closing {
		m.drop(c)
		return
	}
	rank, err := m.nextClient()
	if err == nil {
		err = m.handler.(Admitter).Admit(rank, card)
	}
	if err != nil {
		m.Log.Warn("turned a client away", "from", c.RemoteAddr(), "reason", err)
		_, _ = c.Write(appendFrame(nil, frameAbort, []byte(err.Error()))) // it fits the socket's buffer
		m.drop(c)
		return
	}
	_ = c.SetDeadline(time.Time{})
	m.Log.Debug("admitted a client", "rank", rank, "from", c.RemoteAddr())
	p := &peer{rank: rank}
	m.peers[rank] = p
	m.attach(p, c)
	body, _ := binary.Append(nil, binary.LittleEndian, welcome{m.Job, uint32(rank), m.Timeout}) // its size is fixed
	m.queue(p, appendFrame(appendFrame(nil, frameJob, body), frameEntry, m.Card))
}

func (m *Mesh) nextClient() (int, error) {
	if len(m.peers) == MaxClients {
		return 0, fmt.Errorf("it has %d clients, which is the limit", MaxClients)
	}
	for m.lastClient = m.lastClient%(MaxRanks-1) + 1; m.peers[m.lastClient] != nil; {
		m.lastClient = m.lastClient%(MaxRanks-1) + 1
	}
	return m.lastClient, nil
}

// Dial makes a client. Its Rank and Timeout are then those that the server gave, and Cards holds the server's.
func Dial(ctx context.Context, config Config, address string) (*Mesh, error) {
	m, err := newMesh(config)
	if err != nil {
		return nil, err
	}
	c, err := m.dial(ctx, 0, address)
	if err == nil {
		stop := context.AfterFunc(ctx, func() { _ = c.Close() })
		if err = m.awaitWelcome(c); !stop() {
			err = ctx.Err()
		}
	}
	if err != nil {
		m.shut()
		return nil, fmt.Errorf("dialling %s: %w", address, err)
	}
	m.peers[0] = &peer{conns: []net.Conn{c}}
	return m, nil
}

// awaitWelcome is the client's side of sendWelcome.
func (m *Mesh) awaitWelcome(c net.Conn) error {
	_ = c.SetDeadline(time.Now().Add(m.Timeout))
	defer c.SetDeadline(time.Time{}) //nolint:errcheck // a failure shows at the next read
	if _, err := c.Write(appendFrame(nil, frameEntry, m.Card)); err != nil {
		return err
	}
	var w welcome
	kind, body, err := readFrame(c)
	if err != nil {
		return fmt.Errorf("%w: %w", hal.ErrPeerLost, err)
	} else if kind == frameAbort {
		return fmt.Errorf("%w: the server says %q", hal.ErrUnusable, body)
	}
	if n, err := binary.Decode(body, binary.LittleEndian, &w); err != nil || n != len(body) || kind != frameJob || w.Rank == 0 || w.Rank >= MaxRanks || w.Timeout < beats {
		return errWelcome
	}
	if kind, body, err = readFrame(c); err != nil {
		return fmt.Errorf("%w: %w", hal.ErrPeerLost, err)
	} else if kind != frameEntry {
		return errWelcome
	}
	m.Job, m.Rank, m.Timeout, m.Cards = w.Job, int(w.Rank), w.Timeout, [][]byte{body}
	return nil
}

// Disconnect ends a client, if it is connected.
func (m *Mesh) Disconnect(rank int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.lose(m.peer(rank), errDismissed, true)
}

// dismiss forgets a peer of a service, and returns the reason in a service's words. One that
// may be alive gets a goodbye, so that it does not take this process for ended. A server
// goes on reading, and Lose is called again if the client then ends without a goodbye of its own.
func (m *Mesh) dismiss(p *peer, reason error) error {
	delete(m.peers, p.rank)
	if len(p.conns) > 0 && !p.writing {
		_ = p.conns[0].SetWriteDeadline(time.Now().Add(time.Millisecond))
		_, _ = p.conns[0].Write(appendFrame(nil, frameGoodbye, nil))
	}
	if p.watched = m.Rank == 0 && len(p.conns) > 0; p.watched {
		_ = p.conns[0].(*net.TCPConn).CloseWrite() // a failure shows at the read
	}
	switch {
	case errors.Is(reason, errEnded):
		return ErrEnded
	case errors.Is(reason, errLeft):
		return errHungUp
	}
	return reason
}
