package xsk

import (
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// ring is one of the four that a socket shares with the kernel. This side is its producer or its consumer.
type ring[T any] struct {
	producer, consumer, flags *atomic.Uint32
	entries                   []T
	mine                      uint32 // this side's index, which may be ahead of the shared one
}

// mapRing makes a ring of n entries, a power of two. where picks its offsets.
func mapRing[T any](s *Socket, r *ring[T], option int, page int64, n int, where *unix.XDPRingOffset, all *unix.XDPMmapOffsets) error {
	if err := unix.SetsockoptInt(s.fd, unix.SOL_XDP, option, n); err != nil {
		return os.NewSyscallError("making a ring", err)
	}
	size := uint32(unsafe.Sizeof(*all))
	if _, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(s.fd), unix.SOL_XDP, unix.XDP_MMAP_OFFSETS, uintptr(unsafe.Pointer(all)), uintptr(unsafe.Pointer(&size)), 0); errno != 0 {
		return os.NewSyscallError("finding a ring", errno)
	}
	var entry T
	mem, err := s.mmap(s.fd, page, int(where.Desc)+n*int(unsafe.Sizeof(entry)), unix.MAP_SHARED)
	if err != nil {
		return err
	}
	word := func(offset uint64) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&mem[offset])) }
	*r = ring[T]{word(where.Producer), word(where.Consumer), word(where.Flags), unsafe.Slice((*T)(unsafe.Pointer(&mem[where.Desc])), n), 0}
	return nil
}

// next returns this side's entry, and moves on.
func (r *ring[T]) next() *T {
	r.mine++
	return &r.entries[int(r.mine-1)&(len(r.entries)-1)]
}

// waiting returns how many entries a consumer can take.
func (r *ring[T]) waiting() int { return int(r.producer.Load() - r.mine) }

func (r *ring[T]) needsWakeUp() bool { return r.flags.Load()&unix.XDP_RING_NEED_WAKEUP != 0 }
