package xsk

import (
	"errors"
	"fmt"
	"math/bits"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// sendSlots is how many frames can be on their way out.
	sendSlots = 256

	// kernelBatch is how many descriptors one system call sends in copy mode.
	kernelBatch = 32

	// releaseTime bounds the wait for the kernel to free a queue or a hook, which it does
	// some milliseconds after their last user has gone.
	releaseTime = 2 * time.Second
)

// Socket is one queue of a NIC, with memory of its own: chunks that the kernel receives
// into, then slots to send from. It is not safe for concurrent use.
type Socket struct {
	Down bool // the last Flush found the interface down, or gone

	fd       int
	mappings [][]byte
	umem     []byte
	chunk    int
	busyPoll bool
	watched  bool // it is in the NIC's alarm

	fill     ring[uint64]
	received ring[unix.XDPDesc]
	held     int    // chunks that have been read, and not given back
	gathered []byte // the parts so far of a frame that spans chunks

	sending    ring[unix.XDPDesc]
	sent       ring[uint64]
	slots      []byte
	slot       int              // their size: one chunk, or two
	free       []uint8          // the last to come back is used first, since it is in cache
	parts      [sendSlots]uint8 // of each slot, that the kernel has
	unfinished bool             // the kernel has yet to take some, or to give any back
}

func (s *Socket) mmap(fd int, offset int64, size, flags int) ([]byte, error) {
	mem, err := unix.Mmap(fd, offset, size, unix.PROT_READ|unix.PROT_WRITE, flags|unix.MAP_POPULATE)
	if err == nil {
		s.mappings = append(s.mappings, mem)
	}
	return mem, os.NewSyscallError("mmap", err)
}

// open makes a socket that receives into n chunks. Close it even after an error.
func (s *Socket) open(c *Config, queue, n int) (err error) {
	if s.fd, err = unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0); err != nil {
		return os.NewSyscallError("socket", err)
	}
	s.chunk, s.slot, s.busyPoll = 4096, 4096, c.BusyPoll
	flags := uint16(unix.XDP_USE_NEED_WAKEUP) // the kernel picks zero-copy if the driver has it
	// With zero-copy, the kernel's own frames arrive in the chunks too.
	if largest := max(c.Frame, c.LinkFrame); largest <= 2048-unix.XDP_PACKET_HEADROOM {
		s.chunk, s.slot = 2048, 2048
	} else if largest > MaxWhole && !c.Whole {
		s.slot, flags = 2*s.chunk, flags|unix.XDP_USE_SG
	}
	if c.copies() {
		flags |= unix.XDP_COPY
	}
	if s.umem, err = s.mmap(-1, 0, n*s.chunk+sendSlots*s.slot, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
		return err
	}
	s.slots = s.umem[n*s.chunk:]
	umem := unix.XDPUmemReg{Addr: uint64(uintptr(unsafe.Pointer(&s.umem[0]))), Len: uint64(len(s.umem)), Size: uint32(s.chunk)}
	if err := unix.SetsockoptString(s.fd, unix.SOL_XDP, unix.XDP_UMEM_REG, unsafe.String((*byte)(unsafe.Pointer(&umem)), unsafe.Sizeof(umem))); err != nil {
		return fmt.Errorf("locking %d KiB for queue %d: %w", len(s.umem)>>10, queue, err)
	}
	var at unix.XDPMmapOffsets
	entries := 1 << bits.Len(uint(n-1))
	if err := errors.Join(
		mapRing(s, &s.fill, unix.XDP_UMEM_FILL_RING, unix.XDP_UMEM_PGOFF_FILL_RING, entries, &at.Fr, &at),
		mapRing(s, &s.received, unix.XDP_RX_RING, unix.XDP_PGOFF_RX_RING, entries, &at.Rx, &at),
		mapRing(s, &s.sending, unix.XDP_TX_RING, unix.XDP_PGOFF_TX_RING, 2*sendSlots, &at.Tx, &at),
		mapRing(s, &s.sent, unix.XDP_UMEM_COMPLETION_RING, unix.XDP_UMEM_PGOFF_COMPLETION_RING, 2*sendSlots, &at.Cr, &at),
	); err != nil {
		return err
	}
	for i := range n {
		*s.fill.next() = uint64(i * s.chunk)
	}
	s.fill.producer.Store(s.fill.mine)
	for i := range sendSlots {
		s.free = append(s.free, uint8(i))
	}
	if c.BusyPoll {
		for _, option := range [][2]int{{unix.SO_PREFER_BUSY_POLL, 1}, {unix.SO_BUSY_POLL, 20}, {unix.SO_BUSY_POLL_BUDGET, 64}} {
			if err := unix.SetsockoptInt(s.fd, unix.SOL_SOCKET, option[0], option[1]); err != nil {
				return os.NewSyscallError("busy polling", err)
			}
		}
	}
	err = whileBusy(func() error {
		return unix.Bind(s.fd, &unix.SockaddrXDP{Flags: flags, Ifindex: uint32(c.Index), QueueID: uint32(queue)})
	})
	if errors.Is(err, unix.EINVAL) && flags&unix.XDP_USE_SG != 0 {
		err = ErrNoMultiBuffer
	}
	if err != nil {
		return fmt.Errorf("binding to queue %d: %w", queue, err)
	}
	return nil
}

func whileBusy(try func() error) error {
	for start := time.Now(); ; time.Sleep(2 * time.Millisecond) {
		if err := try(); !errors.Is(err, unix.EBUSY) || time.Since(start) > releaseTime {
			return err
		}
	}
}

// call is a sendto or a recvfrom with no data, which only prompts the kernel.
func (s *Socket) call(number uintptr) unix.Errno {
	_, _, errno := unix.RawSyscall6(number, uintptr(s.fd), 0, 0, unix.MSG_DONTWAIT, 0, 0)
	return errno
}

// receive lends take the frames in up to limit chunks, and returns how many chunks there were.
func (s *Socket) receive(limit int, take func(frame []byte)) int {
	n := min(s.received.waiting(), limit)
	if n == 0 {
		if s.busyPoll || s.fill.needsWakeUp() {
			_ = s.call(unix.SYS_RECVFROM) // it fails while the link is down
		}
		return 0
	}
	for range n {
		d := s.received.next()
		frame := s.umem[d.Addr:][:d.Len:d.Len]
		if d.Options&unix.XDP_PKT_CONTD != 0 {
			s.gathered = append(s.gathered, frame...)
		} else if len(s.gathered) > 0 {
			frame = append(s.gathered, frame...)
			s.gathered = frame[:0]
			take(frame)
		} else {
			take(frame)
		}
		*s.fill.next() = d.Addr &^ uint64(s.chunk-1)
	}
	if s.held += n; s.held >= Batch {
		s.giveBack()
	}
	return n
}

// giveBack tells the kernel of the chunks that have been read. That waits for two lines from the
// core that fills them, so it is not done for each frame.
func (s *Socket) giveBack() {
	s.received.consumer.Store(s.received.mine)
	s.fill.producer.Store(s.fill.mine)
	s.held = 0
}

// Frame returns the memory that the next Send sends from, or nil if the kernel has it all.
func (s *Socket) Frame() []byte {
	if len(s.free) == 0 {
		if s.reclaim(); len(s.free) == 0 {
			s.unfinished = true // a zero-copy driver may report what it has sent only when prompted
			return nil
		}
	}
	return s.slots[int(s.free[len(s.free)-1])*s.slot:][:s.slot]
}

// Send queues the first n bytes of Frame, for Flush.
func (s *Socket) Send(n int) {
	slot := s.free[len(s.free)-1]
	s.free, s.parts[slot], s.unfinished = s.free[:len(s.free)-1], 1, true
	addr := uint64(len(s.umem) - len(s.slots) + int(slot)*s.slot)
	if n > s.chunk {
		*s.sending.next() = unix.XDPDesc{Addr: addr, Len: uint32(s.chunk), Options: unix.XDP_PKT_CONTD}
		addr, n, s.parts[slot] = addr+uint64(s.chunk), n-s.chunk, 2
	}
	*s.sending.next() = unix.XDPDesc{Addr: addr, Len: uint32(n)}
}

// Flush hands the queued frames to the kernel. If it reports false, call it again soon:
// in copy mode nothing else sends what is left.
func (s *Socket) Flush() (done bool) {
	if !s.unfinished {
		return true
	}
	s.sending.producer.Store(s.sending.mine)
	// EAGAIN ends each batch, and also says that the socket's buffer is full. EBUSY is one frame dropped.
	for batches := (s.sending.mine-s.sending.consumer.Load())/kernelBatch + 1; batches > 0 && (s.busyPoll || s.sending.needsWakeUp()); {
		errno := s.call(unix.SYS_SENDTO)
		if s.Down = errno == unix.ENETDOWN || errno == unix.ENXIO; errno == unix.EAGAIN {
			batches--
		} else if errno != unix.EBUSY {
			break
		}
	}
	s.unfinished = s.sending.consumer.Load() != s.sending.mine
	s.reclaim()
	return !s.unfinished
}

func (s *Socket) reclaim() {
	n := s.sent.waiting()
	for range n {
		slot := (int(*s.sent.next()) - len(s.umem) + len(s.slots)) / s.slot
		if s.parts[slot]--; s.parts[slot] == 0 {
			s.free = append(s.free, uint8(slot))
		}
	}
	if n > 0 {
		s.sent.consumer.Store(s.sent.mine)
	}
}

func (s *Socket) close() error {
	var errs []error
	for _, mem := range s.mappings {
		errs = append(errs, unix.Munmap(mem))
	}
	if s.fd > 0 {
		errs = append(errs, unix.Close(s.fd))
	}
	return errors.Join(errs...)
}
