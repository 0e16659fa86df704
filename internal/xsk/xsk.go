// Package xsk takes an interface's RoCEv2 packets away from the kernel: an XDP program, and an
// AF_XDP socket on each receive queue. It needs Linux 5.18.
package xsk

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// Where the XDP program runs.
const (
	Native  = "native"  // in the driver
	Generic = "generic" // after it, which works with any and is slower
)

// MaxWhole is the largest frame that needs no multi-buffer support, which came with Linux 6.6.
const MaxWhole = 4096 - unix.XDP_PACKET_HEADROOM

// What Open fails with, beside the kernel's own errors.
var (
	ErrOtherProcess  = errors.New("another doorbell process has the interface")
	ErrOtherProgram  = errors.New("another XDP program is attached")
	ErrAttach        = errors.New("attaching the XDP program")
	ErrNoMultiBuffer = errors.New("the kernel has no multi-buffer AF_XDP")
)

// Config describes a NIC.
type Config struct {
	Index     int    // of the interface
	Frame     int    // the largest that it sends or takes, of at most 8 KiB
	LinkFrame int    // the largest that the interface receives
	Whole     bool   // do without multi-buffer support; Frame is at most MaxWhole
	Mode      string // Native, Generic, or empty for the best that works
	BusyPoll  bool   // run the driver from Receive, and not from interrupts
}

// NIC is an interface's sockets. It is not safe for concurrent use.
type NIC struct {
	Config
	Sockets []Socket // by queue

	program program

	// In Go's poller, the sockets would wake a thread for every packet even while somebody
	// polls. So Go watches an epoll, which holds a socket only from Arm until its next packet.
	alarm   *os.File
	alarmFD int
	watcher sync.WaitGroup
}

// Open takes the interface over. From Arm on, a goroutine calls ring when a packet comes.
func Open(c Config, ring func()) (_ *NIC, err error) {
	n := &NIC{Config: c}
	defer func() {
		if err != nil {
			err = errors.Join(err, n.Close())
		}
	}()
	if err := n.program.load(); err != nil {
		return nil, fmt.Errorf("loading the XDP program: %w", err)
	}
	if err := n.program.attach(&n.Config); err != nil {
		return nil, err
	}
	queues, descriptors, err := receivers(c.Index) // only now, since virtio_net adds queues for a program
	if err != nil {
		return nil, err
	}
	n.Sockets = make([]Socket, queues)
	for queue := range n.Sockets {
		s := &n.Sockets[queue]
		if err := s.open(&n.Config, queue, n.chunks(queues, descriptors)); err != nil {
			return nil, err
		}
		if err := n.program.sockets.Put(uint32(queue), uint32(s.fd)); err != nil {
			return nil, err
		}
	}
	if n.alarmFD, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, os.NewSyscallError("epoll", err)
	}
	_ = unix.SetNonblock(n.alarmFD, true) // the descriptor is good
	n.alarm = os.NewFile(uintptr(n.alarmFD), "alarm")
	raw, _ := n.alarm.SyscallConn() // the file is open
	n.watcher.Go(func() {
		_ = raw.Read(func(uintptr) bool { ring(); return false }) // until the file is closed
	})
	return n, nil
}

// receivers asks the driver for its receive queues, and the size of each. One that cannot say uses all that it has made.
func receivers(index int) (queues, descriptors int, err error) {
	l, err := netlink.LinkByIndex(index)
	if err != nil {
		return 0, 0, err
	}
	queues = max(1, l.Attrs().NumRxQueues)
	if tool, err := ethtool.NewEthtool(); err == nil {
		defer tool.Close()
		if c, err := tool.GetChannels(l.Attrs().Name); err == nil && c.RxCount+c.CombinedCount > 0 {
			queues = int(c.RxCount + c.CombinedCount)
		}
		if r, err := tool.GetRing(l.Attrs().Name); err == nil {
			descriptors = int(r.RxPending)
		}
	}
	return queues, descriptors, nil
}

// chunks returns how many each queue receives into.
func (c *Config) chunks(queues, descriptors int) int {
	n := 2048 // room for the windows of four senders
	if queues > 8 {
		n = 1024
	}
	if c.copies() {
		return n
	}
	// With zero-copy, a driver that cannot fill its own ring asks for a wake-up at every poll.
	return max(n, descriptors+512)
}

// copies reports whether zero-copy is ruled out.
func (c *Config) copies() bool { return c.Mode == Generic || c.Whole }

// Batch is how many frames Receive takes from one queue.
const Batch = 64

// Receive lends take the frames that have come. It returns how many the busiest queue had.
func (n *NIC) Receive(take func(frame []byte)) (most int) {
	for i := range n.Sockets {
		s := &n.Sockets[i]
		got := s.receive(Batch, take)
		if most = max(most, got); got > 0 && s.watched {
			s.watched = unix.EpollCtl(n.alarmFD, unix.EPOLL_CTL_DEL, s.fd, nil) != nil
		}
	}
	return most
}

// Arm asks for a ring at the next packet. It reports false if one is waiting.
func (n *NIC) Arm() bool {
	for i := range n.Sockets {
		s := &n.Sockets[i]
		if s.received.waiting() > 0 {
			return false
		} else if s.held > 0 {
			s.giveBack() // or else the socket counts as readable
		}
		if s.watched = s.watched || unix.EpollCtl(n.alarmFD, unix.EPOLL_CTL_ADD, s.fd, &unix.EpollEvent{Events: unix.EPOLLIN}) == nil; !s.watched {
			return false
		}
	}
	return true
}

// Close gives the interface back. ring must be able to return meanwhile.
func (n *NIC) Close() error {
	errs := make([]error, len(n.Sockets)+1)
	if n.alarm != nil {
		errs[len(n.Sockets)] = n.alarm.Close()
	}
	for i := range n.Sockets { // each waits for the kernel's readers, so they wait together
		n.watcher.Go(func() { errs[i] = n.Sockets[i].close() })
	}
	n.watcher.Wait()
	return errors.Join(append(errs, n.program.close())...)
}
