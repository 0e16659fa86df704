package tcp

import (
	"context"
	"errors"
	"os"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// port keeps its sockets out of Go's poller, which would wake a thread for every
// packet even while the owner polls. They are in an epoll of their own, and while the
// port is armed that is in a second, which Go watches.
type port struct {
	device  *device
	sockets int
	alarm   *os.File
	alarmFD int
	watcher sync.WaitGroup

	mu      sync.Mutex // for Connect; the owner finds it free
	conns   map[hal.Conn]*conn
	waiting map[*conn]struct{} // for their sends to be acknowledged
	cq      hal.CQ
	ready   [64]unix.EpollEvent
	turn    uint8
	buffer  []byte // for all connections; its messages are on loan until the next Poll
	gather  gather
}

func (d *device) NewPort(bell hal.Bell) (hal.Port, error) {
	p := &port{device: d, conns: make(map[hal.Conn]*conn), waiting: make(map[*conn]struct{}), buffer: make([]byte, bufferSize)}
	var err, alarmErr error
	p.sockets, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	p.alarmFD, alarmErr = unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err = errors.Join(err, alarmErr, unix.SetNonblock(p.alarmFD, true)); err != nil {
		_, _ = unix.Close(p.sockets), unix.Close(p.alarmFD) // one that was not made is -1
		return nil, os.NewSyscallError("epoll", err)
	}
	p.alarm = os.NewFile(uintptr(p.alarmFD), "alarm")
	raw, _ := p.alarm.SyscallConn() // the file is open
	p.watcher.Go(func() {
		_ = raw.Read(func(fd uintptr) bool { // until the file is closed
			_ = unix.EpollCtl(int(fd), unix.EPOLL_CTL_DEL, p.sockets, nil) // unless it was never armed
			bell.Ring()
			return false
		})
	})
	return p, nil
}

func (p *port) Connect(ctx context.Context, id hal.Conn, h hal.Handshake) error {
	sock, err := p.device.meet(ctx, h)
	if err != nil {
		return err
	}
	defer sock.Close()
	c := &conn{id: id}
	raw, _ := sock.SyscallConn() // the socket is open
	_ = raw.Control(func(fd uintptr) { c.fd, err = unix.FcntlInt(fd, unix.F_DUPFD_CLOEXEC, 0) })
	if err != nil {
		return os.NewSyscallError("dup", err)
	}
	// BBR paces with a timer for each burst, which suits long paths and cuts the rate within a cluster.
	if algorithm, _ := unix.GetsockoptString(c.fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION); strings.HasPrefix(algorithm, "bbr") {
		_ = unix.SetsockoptString(c.fd, unix.IPPROTO_TCP, unix.TCP_CONGESTION, "reno") // the one that any user may pick
	}
	// Go has turned keep-alives on, so this ends an idle connection too.
	if err = unix.SetsockoptInt(c.fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(p.device.timeout/time.Millisecond)); err == nil {
		_, err = h.Swap(ctx, nil) // nothing is sent until both ends hold the socket
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil {
		err = p.watch(c, unix.EPOLL_CTL_ADD)
	}
	if err != nil {
		return errors.Join(err, unix.Close(c.fd))
	}
	p.conns[id] = c
	return nil
}

// watch asks for room to write only while something waits for it.
func (p *port) watch(c *conn, op int) error {
	event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(c.id)}
	if len(c.out) > 0 {
		event.Events |= unix.EPOLLOUT
	}
	return unix.EpollCtl(p.sockets, op, c.fd, &event)
}

func (p *port) Post(batch []hal.Descriptor) (n int) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for n < len(batch) {
		c := p.conns[batch[n].Conn]
		if len(c.out) > 0 {
			break
		}
		for range c.send(&p.gather, batch[n:]) {
			ticket := batch[n].Ticket()
			if p.cq.Reusable(&ticket); ticket.Owed != 0 {
				c.unacknowledged, p.waiting[c] = append(c.unacknowledged, ticket), struct{}{}
			}
			n++
		}
		if len(c.out) > 0 {
			_ = p.watch(c, unix.EPOLL_CTL_MOD) // it fails once the connection has broken
		}
	}
	return n
}

func (p *port) Poll(out []hal.Completion) int {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cq.Len() > 0 {
		return p.cq.Drain(out) // its messages lie in the buffers, so nothing is read yet
	}
	if len(p.conns) > 0 {
		// Trying the sockets themselves would contend with the kernel for their locks.
		n, _ := call(unix.SYS_EPOLL_PWAIT, p.sockets, p.ready[:])
		// Those that find no room are reported again. The start moves on, so that a busy one starves no other.
		p.turn++
		for i, room := 0, p.buffer; i < n && len(room) >= headerSize+maxSend; i++ {
			room = p.serve(p.conns[hal.Conn(p.ready[(i+int(p.turn))%n].Fd)], room)
		}
	}
	for c := range p.waiting {
		if unsent, err := unix.IoctlGetInt(c.fd, unix.SIOCOUTQ); err == nil && unsent+len(c.out) == 0 {
			for i := range c.unacknowledged {
				p.cq.Finish(&c.unacknowledged[i], 0, nil)
			}
			c.unacknowledged = nil
			delete(p.waiting, c)
		}
	}
	return p.cq.Drain(out)
}

func (p *port) serve(c *conn, room []byte) []byte {
	if len(c.out) > 0 && c.resume() {
		_ = p.watch(c, unix.EPOLL_CTL_MOD) // it fails once the connection has broken
	}
	room, err := c.receive(&p.cq, room)
	if err != nil && !c.broken {
		c.broken = true
		p.cq.Push(hal.Completion{Kind: hal.Broken, Conn: c.id, Err: err})
	}
	return room
}

// Arm cannot sleep on an acknowledgement, for which the kernel gives no event.
func (p *port) Arm() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.cq.Len()+len(p.waiting) > 0 {
		return false
	}
	err := unix.EpollCtl(p.alarmFD, unix.EPOLL_CTL_ADD, p.sockets, &unix.EpollEvent{Events: unix.EPOLLIN})
	return err == nil || errors.Is(err, unix.EEXIST)
}

func (p *port) Cancel(hal.Conn, uint64) {}

func (p *port) Disconnect(id hal.Conn) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conns[id]; c != nil {
		_, _ = p.watch(c, unix.EPOLL_CTL_DEL), unix.Close(c.fd) // closing alone is not enough during a fork
		delete(p.conns, id)
		delete(p.waiting, c)
		p.cq.Forget(id)
	}
}

func (p *port) Close() error {
	for id := range p.conns {
		p.Disconnect(id)
	}
	defer p.watcher.Wait()
	return errors.Join(p.alarm.Close(), unix.Close(p.sockets))
}
