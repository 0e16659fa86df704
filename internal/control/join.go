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
	m, err := newMesh(config)
	if err != nil {
		return nil, err
	}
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

type listeningKey struct{}

// OnListening returns a context under which Join, on rank 0, calls f once the other ranks can come.
func OnListening(ctx context.Context, f func()) context.Context {
	return context.WithValue(ctx, listeningKey{}, f)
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

func resolve(host string) net.IP {
	if address, err := net.ResolveIPAddr("ip", host); err == nil {
		return address.IP
	}
	return net.IPv4zero
}

// self is whom a caller must ask for to reach this rank of a job.
func (m *Mesh) self() identity { return identity{To: uint32(m.Rank), Size: uint32(m.Size), Job: m.Job} }

// isMaster reports whether this is rank 0 of a job, which relays deaths and releases the ranks that linger.
func (m *Mesh) isMaster() bool { return m.Rank == 0 && m.Size > 0 }

func (m *Mesh) master() string { return net.JoinHostPort(m.MasterHost, m.MasterPort) }

func (m *Mesh) listenAsMaster(ctx context.Context) (net.Listener, error) {
	address := ":" + m.MasterPort
	switch {
	case m.Listener != nil:
		return m.Listener, nil
	case loopbackOnly(m.MasterHost):
		address = m.master()
	case m.Interface != nil:
		ip, err := m.interfaceAddress(resolve(m.MasterHost))
		if err != nil {
			return nil, err
		}
		address = net.JoinHostPort(ip.String(), m.MasterPort)
	}
	return new(net.ListenConfig).Listen(ctx, "tcp", address)
}

// host is rank 0's side.
func (m *Mesh) host(ctx context.Context) error {
	listener, err := m.listenAsMaster(ctx)
	if err != nil {
		return fmt.Errorf("rank 0 cannot listen for the other ranks: %w", err)
	}
	defer listener.Close()
	if listening, ok := ctx.Value(listeningKey{}).(func()); ok {
		listening()
	}

	entries := make([][]byte, m.Size)
	entries[0] = append([]byte{0}, m.Card...)
	taken, arrivals := make([]bool, m.Size), make(chan struct{}, m.Size)
	take := func(rank int) (free bool) {
		m.mu.Lock()
		defer m.mu.Unlock()
		free, taken[rank] = !taken[rank], true
		return free
	}
	m.listen(listener, m.self(), take, func(rank int, c net.Conn) {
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

	bind, err := m.listenForPeers(c.LocalAddr().(*net.TCPAddr))
	if err != nil {
		return err
	}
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

// listenForPeers listens at the address by which this rank reaches rank 0. If that
// is loopback but the job spans hosts, peers use the master's name instead.
func (m *Mesh) listenForPeers(local *net.TCPAddr) (bind *net.TCPAddr, err error) {
	bind = &net.TCPAddr{IP: local.IP, Zone: local.Zone}
	if m.Interface != nil {
		if bind.IP, err = m.interfaceAddress(local.IP); err != nil {
			return nil, err
		}
	} else if local.IP.IsLoopback() && !loopbackOnly(m.MasterHost) {
		bind = new(net.TCPAddr)
	}
	m.accept = m.acceptPeers
	m.listener, err = m.listenWithin(bind)
	return bind, err
}

func (m *Mesh) acceptPeers() {
	m.listen(m.listener, m.self(), anyRank, func(rank int, c net.Conn) {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.attach(m.peer(rank), c)
	})
}

// addressOf returns where a rank listens. One that gave only a port is on the master's host.
func (m *Mesh) addressOf(rank int) string {
	if port, ok := strings.CutPrefix(m.addresses[rank], ":"); ok {
		return net.JoinHostPort(m.MasterHost, port)
	}
	return m.addresses[rank]
}

// listenWithin sets the port of bind to one that is allowed and free.
func (c *Config) listenWithin(bind *net.TCPAddr) (_ net.Listener, err error) {
	for bind.Port = c.Ports[0]; bind.Port <= c.Ports[1]; bind.Port++ {
		var listener *net.TCPListener
		if listener, err = net.ListenTCP("tcp", bind); err == nil {
			bind.Port = listener.Addr().(*net.TCPAddr).Port
			return listener, nil
		}
	}
	return nil, fmt.Errorf("no port from %d to %d is free to listen on: %w", c.Ports[0], c.Ports[1], err)
}

// interfaceAddress returns an address of the chosen interface, of the same family as like if it has one.
func (c *Config) interfaceAddress(like net.IP) (best net.IP, err error) {
	addresses, err := c.Interface.Addrs()
	for _, a := range addresses {
		ip := a.(*net.IPNet).IP
		if !ip.IsLinkLocalUnicast() && (best == nil || ip.Equal(like) || (best.To4() == nil) != (like.To4() == nil)) {
			best = ip
		}
	}
	if best == nil {
		return nil, errors.Join(fmt.Errorf("%w: interface %s has no address", hal.ErrInvalid, c.Interface.Name), err)
	}
	return best, nil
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
