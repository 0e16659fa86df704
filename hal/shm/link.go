package shm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/sockets"
)

// A link has two lanes, each a ring either way. Messages have one to themselves,
// so they take no lock and never stand before a one-sided request.
const (
	messageLane = iota
	requestLane
	lanes
)

const linkSize = 2 * lanes * int(unsafe.Sizeof(ring{}))

// link is what two ports share: a memfd of rings, and a socket. A byte on the
// socket wakes the lane that it names, and its end is the peer's end.
type link struct {
	mem   []byte
	side  int  // 0 for the port that made the memfd
	fence bool // one of the two cannot use membarrier, so both fence after a store
	sock  *net.UnixConn
	raw   syscall.RawConn
	wakes [lanes]func(fd uintptr)
	owed  [lanes]atomic.Bool // a wake-up waits for room

	watch   sockets.Watch
	failure atomic.Pointer[error]
	users   atomic.Int32 // lanes that have not let go
}

const helloVersion = 2

type hello struct {
	Version             uint8
	Membarrier          bool
	Desk, Secret, Proof secret
}

// link meets the peer's call at the other end of h. Both offer a memfd, whose
// pages cost nothing until touched, and the one with the lower secret is used.
func (d *device) link(ctx context.Context, h hal.Handshake) (*link, error) {
	file, err := newMemfd("rings", linkSize)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	visitor := make(chan *net.UnixConn, 1)
	mine := hello{Version: helloVersion, Membarrier: d.membarrier, Desk: d.desk.name, Proof: newSecret()}
	mine.Secret = d.desk.offer(offer{file: file, proof: mine.Proof, taker: visitor})
	defer func() {
		if d.desk.retract(mine.Secret); len(visitor) > 0 {
			_ = (<-visitor).Close()
		}
	}()

	encoded, _ := binary.Append(nil, binary.LittleEndian, mine) // its size is fixed
	if encoded, err = h.Swap(ctx, encoded); err != nil {
		return nil, err
	}
	var theirs hello
	if _, err = binary.Decode(encoded, binary.LittleEndian, &theirs); err != nil || theirs.Version != helloVersion {
		return nil, fmt.Errorf("%w: its greeting is not that of shm version %d", hal.ErrProtocol, helloVersion)
	}

	l := &link{fence: !mine.Membarrier || !theirs.Membarrier}
	if slices.Compare(mine.Secret[:], theirs.Secret[:]) < 0 {
		select {
		case l.sock = <-visitor:
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	} else {
		l.side = 1
		if l.sock, file, err = visit(ctx, theirs.Desk, theirs.Secret, theirs.Proof); err != nil {
			return nil, fmt.Errorf("%w: fetching its rings: %v", hal.ErrPeerLost, err)
		}
		defer file.Close()
	}
	if err = l.open(ctx, file, h); err != nil {
		_ = l.sock.Close()
		return nil, err
	}
	return l, nil
}

func (l *link) open(ctx context.Context, file *os.File, h hal.Handshake) (err error) {
	if l.raw, err = l.sock.SyscallConn(); err != nil {
		return err
	}
	if l.mem, err = mapMemfd(file, linkSize, readWrite); err != nil {
		return err
	}
	// Nothing is sent until both hold the rings, so what is sent outlives its sender.
	if _, err = h.Swap(ctx, nil); err != nil {
		unmap(l.mem)
		return err
	}
	for lane := range l.wakes {
		l.wakes[lane] = l.waker(lane)
	}
	l.users.Store(lanes)
	return nil
}

// waker returns what sends a lane's wake-up. A full socket may hold only the other lane's, so it then tries again.
func (l *link) waker(lane int) func(fd uintptr) {
	word := []byte{byte(lane)}
	return func(fd uintptr) {
		if errors.Is(unix.Send(int(fd), word, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL), unix.EAGAIN) && !l.owed[lane].Swap(true) {
			time.AfterFunc(time.Millisecond, func() {
				l.owed[lane].Store(false)
				_ = l.raw.Control(l.wakes[lane]) // fails once the link has
			})
		}
	}
}

// listen calls woken for each of the peer's wake-ups, and ended when there will be no more. Neither touches the rings.
func (l *link) listen(set *sockets.Set, woken func(lane int), ended func()) {
	l.watch.Conn = l.sock
	l.watch.Heard = func(word []byte) error {
		woken(int(word[0] % lanes))
		return nil
	}
	l.watch.Ended = func(error) {
		l.fail(errGone)
		ended()
	}
	set.Start(&l.watch)
}

// wake wakes the peer's lane if asleep is still set.
func (l *link) wake(lane int, asleep *atomic.Uint32) {
	if asleep.Swap(0) != 0 {
		_ = l.raw.Control(l.wakes[lane]) // fails once the link has
	}
}

// fail ends the link on both sides. The first reason stands.
func (l *link) fail(err error) {
	l.failure.CompareAndSwap(nil, &err)
	l.watch.Close()
}

// overrule replaces the reason, for a link that was closed because of err.
func (l *link) overrule(err error) { l.failure.Store(&err) }

// release is called by each lane when it is done with the rings.
func (l *link) release() {
	l.fail(errDisconnected)
	if l.users.Add(-1) == 0 {
		unmap(l.mem)
	}
}

var errDisconnected = fmt.Errorf("connection: %w", hal.ErrClosed)
