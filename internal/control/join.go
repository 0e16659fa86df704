package control

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strings"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// Join meets the other ranks at rank 0, and returns when all have come.
func Join(ctx context.Context, config Config) (*Mesh, error) {
	m := newMesh(config)
	var err error
	switch {
	case config.Size == 1:
		m.Cards[0], m.Job = config.Card, newJobID()
	case config.Rank == 0:
		err = m.host(ctx)
	default:
		err = m.attend(ctx)
	}
	if err != nil {
		m.shut()
		return nil, err
	}
	return m, nil
}

func newJobID() uint64 {
	var b [8]byte
	_, _ = rand.Read(b[:]) // never fails
	return binary.LittleEndian.Uint64(b[:]) | 1
}

// loopbackOnly reports whether the master's name confines the job to this host.
// A host's own name does not, even where it resolves to loopback on that host.
func loopbackOnly(host string) bool {
	ip, err := netip.ParseAddr(host)
	return err == nil && ip.IsLoopback() || strings.EqualFold(host, "localhost")
}

func (m *Mesh) master() string { return net.JoinHostPort(m.MasterHost, m.MasterPort) }

// host is rank 0's side.
func (m *Mesh) host(ctx context.Context) error {
	address := ":" + m.MasterPort
	if loopbackOnly(m.MasterHost) {
		address = m.master()
	}
	listener, err := new(net.ListenConfig).Listen(ctx, "tcp", address)
	if err != nil {
		return fmt.Errorf("rank 0 cannot listen for the other ranks: %w", err)
	}
	defer listener.Close()

	entries := make([][]byte, m.Size)
	entries[0] = append([]byte{0}, m.Card...)
	taken, arrivals := make([]bool, m.Size), make(chan struct{}, m.Size)
	take := func(rank int) (free bool) {
		m.mu.Lock()
		defer m.mu.Unlock()
		free, taken[rank] = !taken[rank], true
		return free
	}
	m.listen(listener, take, func(rank int, c net.Conn) {
		_ = c.SetReadDeadline(time.Now().Add(m.Timeout))
		kind, entry, err := readFrame(c)
		_ = c.SetReadDeadline(time.Time{})
		m.mu.Lock()
		defer m.mu.Unlock()
		if taken[rank] = err == nil && kind == frameEntry; !taken[rank] {
			m.drop(c)
			return
		}
		entries[rank] = entry
		m.peer(rank).conns = []net.Conn{c}
		arrivals <- struct{}{}
	})

	for range m.Size - 1 {
		select {
		case <-arrivals:
		case <-ctx.Done():
			err = m.giveUp(ctx, entries)
			m.tellAll(appendFrame(nil, frameAbort, []byte(err.Error())))
			return err
		}
	}
	m.Job = newJobID()
	table := appendFrame(nil, frameJob, binary.LittleEndian.AppendUint64(nil, m.Job))
	for rank, entry := range entries {
		m.enter(rank, entry)
		table = appendFrame(table, frameEntry, entry)
	}
	m.tellAll(table)
	return nil
}

func (m *Mesh) giveUp(ctx context.Context, entries [][]byte) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	var missing []int
	for rank, entry := range entries {
		if entry == nil {
			missing = append(missing, rank)
		}
	}
	err := fmt.Errorf("%d of %d ranks did not join at %s, among them %v: %w",
		len(missing), m.Size, m.master(), missing[:min(len(missing), 8)], ctx.Err())
	if m.turnedAway != nil {
		err = fmt.Errorf("%w; a process was turned away: %w", err, m.turnedAway)
	}
	return err
}

func (m *Mesh) tellAll(frames []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, p := range m.peers {
		m.queue(p, frames)
	}
}

func (m *Mesh) enter(rank int, entry []byte) {
	address, card, _ := bytes.Cut(entry, []byte{0})
	m.addresses[rank], m.Cards[rank] = string(address), card
}

// attend is the side of every other rank.
func (m *Mesh) attend(ctx context.Context) error {
	c, err := m.reachMaster(ctx)
	if err != nil {
		return fmt.Errorf("joining rank 0 at %s: %w", m.master(), err)
	}
	m.peer(0).conns = []net.Conn{c}
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()

	// Peers reach this rank at the address by which it reaches rank 0. If that is
	// loopback but the job spans hosts, they use the master's name.
	local := c.LocalAddr().(*net.TCPAddr)
	bind := &net.TCPAddr{IP: local.IP, Zone: local.Zone}
	if local.IP.IsLoopback() && !loopbackOnly(m.MasterHost) {
		bind = new(net.TCPAddr)
	}
	listener, err := net.ListenTCP("tcp", bind)
	if err != nil {
		return err
	}
	m.listener = listener
	bind.Port = listener.Addr().(*net.TCPAddr).Port
	if _, err = c.Write(appendFrame(nil, frameEntry, append(append([]byte(bind.String()), 0), m.Card...))); err == nil {
		err = m.readTable(c)
	}
	if ctx.Err() != nil {
		err = ctx.Err()
	}
	if err != nil {
		return fmt.Errorf("waiting at %s for the other ranks: %w", m.master(), err)
	}
	return nil
}

// reachMaster keeps trying, since ranks start in any order.
func (m *Mesh) reachMaster(ctx context.Context) (net.Conn, error) {
	var last error
	for pause := time.Millisecond; ; pause = min(2*pause, 100*time.Millisecond) {
		c, err := m.dial(ctx, 0, m.master())
		if err == nil || errors.Is(err, errRefused) {
			return c, err
		}
		if ctx.Err() == nil || last == nil {
			last = err
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return nil, fmt.Errorf("%w; the last try: %v", ctx.Err(), last)
		}
	}
}

func (m *Mesh) readTable(c net.Conn) error {
	for rank := -1; rank < m.Size; rank++ {
		switch kind, body, err := readFrame(c); {
		case err != nil:
			return fmt.Errorf("rank 0: %w: %w", hal.ErrPeerLost, err)
		case kind == frameAbort:
			return fmt.Errorf("rank 0 gave up: %q", body)
		case kind == frameJob && rank < 0 && len(body) == 8:
			m.Job = binary.LittleEndian.Uint64(body)
		case kind == frameEntry && rank >= 0:
			m.enter(rank, body)
		default:
			return fmt.Errorf("rank 0: %w: control frame %d while joining", hal.ErrProtocol, kind)
		}
	}
	return nil
}
