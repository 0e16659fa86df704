// Package sockets reads any number of mostly idle sockets with one goroutine, where a goroutine for
// each would be a quarter of a peer's memory.
package sockets

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"
)

// Set is an epoll instance, which Go's poller watches.
type Set struct {
	fd       int
	file     *os.File
	routines sync.WaitGroup

	// The goroutine reads through these, which allocates nothing.
	read   func(fd uintptr)
	buffer [4 << 10]byte
	n      int
	err    error

	mu      sync.Mutex
	watches map[int32]*Watch // by descriptor
}

// NewSet starts the goroutine.
func NewSet() (*Set, error) {
	fd, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("epoll_create1", err)
	}
	_ = unix.SetNonblock(fd, true) // it cannot fail on an open descriptor
	s := &Set{fd: fd, file: os.NewFile(uintptr(fd), "epoll"), watches: make(map[int32]*Watch)}
	s.read = func(fd uintptr) { s.n, s.err = unix.Read(int(fd), s.buffer[:]) }
	raw, _ := s.file.SyscallConn() // the file is open
	s.routines.Go(func() {
		var ready [64]unix.EpollEvent
		_ = raw.Read(func(uintptr) bool { // until the file is closed
			for {
				n, err := unix.EpollWait(fd, ready[:], 0)
				if n <= 0 && !errors.Is(err, unix.EINTR) {
					return false
				}
				for i := range n {
					s.mu.Lock()
					w := s.watches[ready[i].Fd]
					s.mu.Unlock()
					if w != nil {
						w.serve()
					}
				}
			}
		})
	})
	return s, nil
}

// Close waits for every Watch to have ended, which the caller has seen to.
func (s *Set) Close() {
	_ = s.file.Close() // a second close does no harm
	s.routines.Wait()
}

// Watch is a socket in a Set. Its owner sets the exported fields, and then calls Start.
type Watch struct {
	Conn net.Conn // of package net

	// Heard is lent what has been read, and does not block. An error ends the Watch.
	Heard func(data []byte) error

	// Ended is called once, after the last Heard, on a goroutine of its own. Conn is closed by then.
	Ended func(err error)

	set   *Set
	raw   syscall.RawConn
	fd    int32
	over  bool       // guarded by set.mu
	calls sync.Mutex // held around Heard
}

// Start begins to read w.Conn. If it cannot, the Watch ends.
func (s *Set) Start(w *Watch) {
	w.set = s
	w.raw, _ = w.Conn.(syscall.Conn).SyscallConn() // it fails only for the zero value
	var added error
	s.mu.Lock()
	err := w.raw.Control(func(fd uintptr) {
		w.fd, s.watches[int32(fd)] = int32(fd), w
		added = unix.EpollCtl(s.fd, unix.EPOLL_CTL_ADD, int(fd), &unix.EpollEvent{Events: unix.EPOLLIN, Fd: w.fd})
	})
	s.mu.Unlock()
	if err = errors.Join(err, os.NewSyscallError("epoll_ctl", added)); err != nil {
		w.end(err)
	}
}

// Close ends the Watch, unless it has ended. It does not wait for Ended, and Heard may call it.
func (w *Watch) Close() { w.end(net.ErrClosed) }

func (w *Watch) serve() {
	w.calls.Lock()
	defer w.calls.Unlock()
	s := w.set
	if w.raw.Control(s.read) != nil || errors.Is(s.err, unix.EAGAIN) {
		return
	}
	err := s.err
	if s.n > 0 {
		err = w.Heard(s.buffer[:s.n])
	} else if err == nil {
		err = io.EOF
	}
	if err != nil {
		w.end(err)
	}
}

func (w *Watch) end(err error) {
	s := w.set
	s.mu.Lock()
	defer s.mu.Unlock()
	if w.over {
		return
	}
	if w.over = true; s.watches[w.fd] == w {
		delete(s.watches, w.fd)
	}
	// Closing alone is not enough during a fork.
	_ = w.raw.Control(func(fd uintptr) { _ = unix.EpollCtl(s.fd, unix.EPOLL_CTL_DEL, int(fd), nil) })
	_ = w.Conn.Close() // a second close does no harm
	s.routines.Go(func() {
		w.calls.Lock()
		defer w.calls.Unlock()
		w.Ended(err)
	})
}
