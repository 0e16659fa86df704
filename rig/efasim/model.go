package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/internal/spin"
)

// model is the devices, and the network between them.
type model struct {
	options
	hangUps int // an epoll of the pipes
	orders  net.Listener
	journal io.Writer

	mu       sync.Mutex
	devices  []*device
	contexts map[fileID]*context
	pipes    map[int]*pipe
	flying   []*request
	random   *rand.Rand
	scratch  []byte
}

func newModel(o options) (m *model, err error) {
	m = &model{options: o, contexts: make(map[fileID]*context), pipes: make(map[int]*pipe), random: rand.New(rand.NewPCG(o.seed, 0)), scratch: make([]byte, 1<<20)}
	for i := range o.devices {
		m.devices = append(m.devices, &device{gid: gidOf(i), cut: o.cut, regions: make(map[uint32]*region)})
	}
	if o.log != "" {
		if m.journal, err = os.Create(o.log); err != nil {
			return nil, err
		}
	}
	if m.orders, err = net.Listen("unix", ordersPath); err != nil {
		return nil, err
	}
	m.hangUps, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	return m, err
}

// run polls the doorbells, which cannot wake it. It naps for longer as the quiet lasts.
func (m *model) run() {
	runtime.LockOSThread()
	_ = unix.Prctl(unix.PR_SET_TIMERSLACK, 1000, 0, 0, 0) // or else its naps are a little longer
	for busy := time.Now(); ; {
		m.mu.Lock()
		now := time.Now()
		if m.step(now) {
			busy = now
		}
		m.mu.Unlock()
		if quiet := now.Sub(busy); quiet < 20*time.Microsecond {
			spin.Yield()
		} else {
			nap := unix.NsecToTimespec(int64(min(quiet/4+10*time.Microsecond, 2*time.Millisecond)))
			_ = unix.Nanosleep(&nap, nil) // a signal only shortens it
		}
	}
}

// step reports whether anything moved.
func (m *model) step(now time.Time) (worked bool) {
	for _, d := range m.devices {
		for _, q := range d.qps {
			worked = q != nil && m.fetch(q, now) || worked
		}
	}
	if m.reorder {
		m.random.Shuffle(len(m.flying), func(i, j int) { m.flying[i], m.flying[j] = m.flying[j], m.flying[i] })
	}
	kept := m.flying[:0]
	for _, r := range m.flying {
		moved, done := m.carry(r, now)
		if worked = worked || moved; !done {
			kept = append(kept, r)
		}
	}
	clear(m.flying[len(kept):])
	m.flying = kept
	for _, d := range m.devices {
		for _, q := range d.cqs {
			if q != nil {
				q.notify(now, m.lenient)
			}
		}
	}
	return worked
}

func (m *model) fetch(q *queuePair, now time.Time) (worked bool) {
	for e := q.send.next(); e != nil; e = q.send.next() {
		r := m.accept(q, e)
		m.delay(r, now)
		m.flying, worked = append(m.flying, r), true
	}
	for q.state == stateError {
		id, _, ok := q.nextReceive()
		if !ok {
			break
		}
		q.complete(completion{id: id, status: flushed, received: true})
	}
	return worked
}

// delay makes a few packets and answers much later than those around them.
func (m *model) delay(r *request, now time.Time) {
	if m.reorder && m.random.IntN(16) == 0 {
		r.due = now.Add(time.Duration(m.random.Int64N(int64(200 * time.Microsecond))))
	}
}

// carry takes a request one step further.
func (m *model) carry(r *request, now time.Time) (moved, done bool) {
	from := r.from
	switch {
	case from.gone && (r.answered || r.op != opSend):
		return true, true
	case !from.gone && !r.answered && (from.state == stateError && !m.lateFlush || r.handle.users == 0):
		r.status = flushed
	case now.Before(r.due):
		return false, false
	case r.answered:
	case from.domain.device.cut || r.handle.to.cut:
		if r.heldAt.IsZero() {
			r.heldAt = now
		}
		if now.Sub(r.heldAt) < m.timeout {
			return false, false
		}
		if r.status = neverReached; r.handle.answered {
			r.status = peerStopped
		}
	default:
		r.handle.answered, r.heldAt = true, time.Time{}
		r.status, r.answered = m.arrive(r)
		if m.delay(r, now); r.status == notReady && !from.gone && (from.retries == retryForever || r.tries < from.retries) {
			r.answered, r.tries, r.due = false, r.tries+1, now.Add(100*time.Microsecond)
		}
		return r.status != notReady, false
	}
	if m.journal != nil {
		fmt.Fprintf(m.journal, "%s qp %d bytes %d at %#x status %d\n", generations[min(r.op, opWrite)], from.number, r.length, r.local.address, r.status)
	}
	if !from.gone {
		from.complete(completion{id: r.id, op: r.op, status: r.status})
	}
	return true, true
}
