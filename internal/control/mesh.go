// Package control is the slow, reliable side of a job: TCP connections that
// prove knowledge of the job's token, carry handshakes, and show who is alive.
// A goroutine serves them, so none of this depends on the program polling.
//
// Every rank is connected to rank 0, which relays deaths. Other pairs connect
// on first use. In a service, rank 0 is the server, and no client knows another.
package control

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"sync"
	"time"

	"github.com/doorbell/doorbell/internal/sockets"
)

const (
	// A stranger gets this long to prove itself, and only so many are heard at once.
	strangerTime = 10 * time.Second
	maxStrangers = 256

	// partingTime bounds how long Close waits for peers to hear of it.
	partingTime = time.Second
)

// Config describes one rank.
type Config struct {
	Rank, Size             int // the size of a service is 0
	MasterHost, MasterPort string
	Listener               net.Listener // rank 0's, if it listens already
	Token                  string
	Card                   []byte         // what the other ranks learn of this one; under 60 KiB
	Timeout                time.Duration  // a peer that is silent this long is dead
	Interface              *net.Interface // to listen on; nil for the one that reaches rank 0
	Ports                  [2]int         // the first and last to listen on; zero for any
	Log                    *slog.Logger
}

// Handler hears from the other ranks. Its methods do not block.
type Handler interface {
	Receive(rank int, msg []byte)
	Lose(rank int, reason error, died bool)
}

// Mesh is one rank's connections.
type Mesh struct {
	Config
	Job   uint64   // random, and the same on every rank
	Cards [][]byte // by rank

	addresses []string
	listener  net.Listener // nil on a job's rank 0
	accept    func()       // starts to admit callers at listener
	handler   Handler
	ctx       context.Context
	stop      context.CancelFunc
	routines  sync.WaitGroup
	reader    *sockets.Set

	mu         sync.Mutex
	peers      map[int]*peer
	conns      map[net.Conn]*sockets.Watch // nil until it is served
	turnedAway error
	closing    bool
	changed    chan struct{} // rings when a connection ends or has been written
	finished   int           // on rank 0: the ranks that linger or are gone
	released   chan struct{}
	lastClient int
}

func newMesh(config Config) (*Mesh, error) {
	reader, err := sockets.NewSet()
	if err != nil {
		return nil, err
	}
	m := &Mesh{
		Config: config, Cards: make([][]byte, config.Size), addresses: make([]string, config.Size),
		peers: make(map[int]*peer), conns: make(map[net.Conn]*sockets.Watch), reader: reader,
		changed: make(chan struct{}, 1), released: make(chan struct{}),
	}
	m.ctx, m.stop = context.WithCancel(context.Background())
	return m, nil
}

// Start begins to hear from the other ranks. Call it once, soon after Join.
func (m *Mesh) Start(h Handler) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.handler = h
	for _, p := range m.peers {
		m.serve(p, p.conns[0])
	}
	if m.listener != nil {
		m.accept()
	}
	if m.Size != 1 {
		m.routines.Go(m.beat)
	}
}

func anyRank(int) bool { return true }

// listen admits the callers that ask for self, until the listener is closed.
func (m *Mesh) listen(listener net.Listener, self identity, take func(rank int) bool, admitted func(rank int, c net.Conn)) {
	strangers := make(chan struct{}, maxStrangers)
	m.routines.Go(func() {
		for {
			strangers <- struct{}{}
			c, err := listener.Accept()
			if errors.Is(err, net.ErrClosed) {
				return
			} else if err != nil {
				<-strangers
				time.Sleep(10 * time.Millisecond) // out of descriptors; the caller waits
				continue
			}
			m.track(c)
			m.routines.Go(func() {
				rank, err := admit(c, m.Token, self, take)
				if <-strangers; err == nil {
					admitted(rank, c)
					return
				}
				m.mu.Lock()
				defer m.mu.Unlock()
				if errors.Is(err, ErrToken) || errors.Is(err, errRefused) { // as against one that merely hung up
					m.Log.Warn("turned a connection away", "from", c.RemoteAddr(), "reason", err)
					m.turnedAway = err
				}
				m.drop(c)
			})
		}
	})
}

// dial connects to a rank and proves who this is.
func (m *Mesh) dial(ctx context.Context, rank int, address string) (net.Conn, error) {
	c, err := (&net.Dialer{Timeout: m.Timeout}).DialContext(ctx, "tcp", address)
	if deadline, ok := ctx.Deadline(); ok && errors.Is(err, os.ErrDeadlineExceeded) && !time.Now().Before(deadline) {
		return nil, fmt.Errorf("%w: %w", err, context.DeadlineExceeded) // the socket's timer can fire before the context's
	} else if err != nil {
		return nil, err
	}
	m.track(c)
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	err = introduce(c, m.Token, identity{uint32(m.Rank), uint32(rank), uint32(m.Size), m.Job}, m.Timeout)
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		m.mu.Lock()
		defer m.mu.Unlock()
		m.drop(c)
		return nil, err
	}
	return c, nil
}

// track has shut close c.
func (m *Mesh) track(c net.Conn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.conns[c] = nil; m.ctx.Err() != nil {
		m.drop(c)
	}
}

// drop closes c. The caller holds mu.
func (m *Mesh) drop(c net.Conn) {
	if w := m.conns[c]; w != nil {
		w.Close()
	}
	delete(m.conns, c)
	_ = c.Close() // all that matters has been written
}

// Linger tells rank 0 that this rank is finished, and waits up to limit for the
// others to be finished or gone.
func (m *Mesh) Linger(limit time.Duration) {
	m.mu.Lock()
	if m.Rank == 0 {
		m.finish()
	} else {
		m.queue(m.peer(0), appendFrame(nil, frameFinished, nil))
	}
	m.mu.Unlock()
	select {
	case <-m.released:
	case <-time.After(limit):
	}
}

// finish counts, on rank 0, one more rank that needs nobody. The caller holds mu.
func (m *Mesh) finish() {
	if m.finished++; m.finished == m.Size {
		for _, p := range m.peers {
			m.queue(p, appendFrame(nil, frameRelease, nil))
		}
		m.release()
	}
}

func (m *Mesh) release() {
	if !m.isReleased() {
		close(m.released)
	}
}

func (m *Mesh) isReleased() bool {
	select {
	case <-m.released:
		return true
	default:
		return false
	}
}

// Close says goodbye to the peers and ends every goroutine.
func (m *Mesh) Close() {
	m.mu.Lock()
	for _, p := range m.peers {
		if len(p.conns) > 0 {
			m.queue(p, appendFrame(nil, frameGoodbye, nil))
		}
	}
	m.mu.Unlock()
	m.shut()
}

// shut waits for what is queued to be written and, once started, for the peers to
// hang up in answer: closing first could reset a connection with that unsent.
func (m *Mesh) shut() {
	m.mu.Lock()
	m.closing = true
	deadline := time.After(partingTime)
	for waiting := true; waiting && m.busy(); {
		m.mu.Unlock()
		select {
		case <-m.changed:
		case <-deadline:
			waiting = false
		}
		m.mu.Lock()
	}
	m.stop()
	for c := range m.conns {
		m.drop(c)
	}
	m.mu.Unlock()
	if m.listener != nil {
		_ = m.listener.Close()
	}
	m.routines.Wait()
	m.reader.Close()
}

func (m *Mesh) busy() bool {
	for _, p := range m.peers {
		if len(p.conns) > 0 && (p.writing || m.handler != nil) {
			return true
		}
	}
	return false
}

func (m *Mesh) notify() {
	select {
	case m.changed <- struct{}{}:
	default:
	}
}
