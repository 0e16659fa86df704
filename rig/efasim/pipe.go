package main

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"
)

// pipe stands in for a file of events. The model holds only the end for writing, and so
// learns when the program has closed the other, or died.
type pipe struct {
	fd     int
	id     fileID
	closed func()
}

// newPipe returns the caller's number for it too.
func (c *command) newPipe(closed func()) (p *pipe, theirs uint32, err error) {
	var fds [2]int
	if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
		return nil, 0, err
	}
	p = &pipe{fds[1], idOf(ownPath(fds[1])), closed}
	number, err := c.give(fds[0], -1)
	err = errors.Join(err, unix.Close(fds[0]), unix.SetNonblock(p.fd, true))
	c.pipes[p.fd] = p
	return p, uint32(number), errors.Join(err, unix.EpollCtl(c.hangUps, unix.EPOLL_CTL_ADD, p.fd, &unix.EpollEvent{Fd: int32(p.fd)}))
}

// send reports whether the event fitted, and somebody can read it.
func (p *pipe) send(event []byte) bool {
	_, err := unix.Write(p.fd, event)
	return err == nil
}

// purge removes the unread events of a queue, and returns how many there were.
func (p *pipe) purge(event []byte) (removed uint32) {
	fd, err := unix.Open(ownPath(p.fd), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0
	}
	defer unix.Close(fd) //nolint:errcheck // it was only read
	unread := make([]byte, 64<<10)
	n, _ := unix.Read(fd, unread) // it may be empty
	for other := range slices.Chunk(unread[:max(n, 0)], len(event)) {
		if slices.Equal(other, event) {
			removed++
		} else {
			p.send(other)
		}
	}
	return removed
}

// sweep closes the pipes that nobody reads any more.
func (m *model) sweep() {
	for events := make([]unix.EpollEvent, 64); ; {
		n, _ := unix.EpollWait(m.hangUps, events, -1) // a signal may interrupt it
		m.mu.Lock()
		for _, event := range events[:max(n, 0)] {
			p := m.pipes[int(event.Fd)]
			delete(m.pipes, p.fd)
			_, _ = unix.EpollCtl(m.hangUps, unix.EPOLL_CTL_DEL, p.fd, nil), unix.Close(p.fd) // it is open, and watched
			if p.fd = -1; p.closed != nil {
				p.closed()
			}
		}
		m.mu.Unlock()
	}
}
