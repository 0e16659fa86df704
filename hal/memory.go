package hal

import (
	"fmt"
	"runtime"
	"sync/atomic"
	"unsafe"
)

// Access is what peers may do to a region.
type Access uint8

// The kinds of access.
const (
	// ReadWrite allows all. Atomics are atomic with the owner's CPU.
	ReadWrite Access = iota

	// ReadOnly allows only gets.
	ReadOnly

	// DeviceAtomics is ReadWrite, but atomics are left to a NIC that has them,
	// which is faster. They are then not atomic with any CPU's.
	DeviceAtomics

	// Source and Sink are for memory that only the local device reads, or reads and
	// writes. Package soft asks for them. Such a region needs no key.
	Source
	Sink
)

// Bounds on regions and their keys.
const (
	MaxRegion = 1 << 44
	MaxKey    = 256
)

// Region is local memory that a device knows. Its fields are read-only.
type Region struct {
	Bytes  []byte
	Access Access

	// Key lets a peer import the region. It is opaque and starts with a version.
	Key []byte

	// Free gives the memory of an allocated region back, withdrawing it if need be.
	// Call it once. It is nil for a registered region.
	Free func() error

	// Attach names the Service that answers OpServe. Call it before the key is given out.
	// Package soft sets it, so a wire has no need to.
	Attach func(Service)

	Handle any // the backend's own
}

// Service is a layer's own operation on a region, which the target's responder runs while
// the program is busy or asleep. It checks its own ranges and access.
type Service interface {
	// Serve is lent a peer's request, which that peer can change meanwhile, and fills reply. It
	// is short and never blocks, and may run on several goroutines at once, but not after the region
	// is withdrawn. The peer gets ErrRange, ErrAlign or ErrAccess if the error is that, and else ErrInvalid.
	Serve(request, reply []byte) error
}

// Remote is a peer's region. Its fields are read-only.
type Remote struct {
	Size   uint64
	Access Access

	// Mapping is set if the region can be reached with loads and stores.
	Mapping *Mapping

	// Release, if set, gives back what the import holds; see Close.
	Release func()

	Handle any // the backend's own
}

// Close ends the import. It is safe from any goroutine, and more than once.
// Descriptors that still use r may fail.
func (r *Remote) Close() {
	if r.Release != nil {
		r.Release()
	}
}

// Mapping is a peer's region as plain memory. An access counts only if Live
// holds both before and after it. Bytes stays addressable for as long as the
// Mapping is reachable, so an access that loses a race is harmless.
type Mapping struct {
	Bytes []byte

	// Generation equals Want until the region is withdrawn, its owner is lost,
	// or the import is closed.
	Generation *atomic.Uint64
	Want       uint64

	// Fence is set if a full fence must come between a store and the Live after
	// it. Otherwise the owner orders the two when it withdraws the region.
	Fence bool

	// Err says why the mapping is not live.
	Err func() error
}

// Live reports whether Bytes is still the peer's region.
func (m *Mapping) Live() bool {
	live := m.Generation.Load() == m.Want
	runtime.KeepAlive(m)
	return live
}

// CheckAccess returns the error, if any, of doing op to n bytes at offset of a
// region with that size and access. For an atomic, n does not count.
func CheckAccess(op Op, offset, n, size uint64, access Access) error {
	word := op == OpFetchAdd || op == OpCompareSwap
	if word {
		n = 8
	}
	switch {
	case offset > size || n > size-offset:
		return fmt.Errorf("%w: %d bytes at offset %d of a region of %d bytes", ErrRange, n, int64(offset), size)
	case word && offset%8 != 0:
		return fmt.Errorf("%w: an atomic at offset %d, which is no multiple of 8", ErrAlign, offset)
	case op != OpGet && access == ReadOnly:
		return fmt.Errorf("%w: the region is read-only", ErrAccess)
	}
	return nil
}

// CheckRegion returns the error, if any, of asking for such a region.
func CheckRegion(size int, access Access) error {
	switch {
	case size < 0:
		return fmt.Errorf("%w: a region of %d bytes", ErrInvalid, size)
	case size > MaxRegion:
		return fmt.Errorf("%w: a region of %d bytes, limit %d", ErrTooLarge, size, MaxRegion)
	case access > DeviceAtomics:
		return fmt.Errorf("%w: access %d", ErrInvalid, access)
	}
	return nil
}

// Apply does the atomic op with the CPU, on the aligned word that starts mem,
// and returns its former value.
func Apply(op Op, mem []byte, operand, compare uint64) uint64 {
	word := (*atomic.Uint64)(unsafe.Pointer((*[8]byte)(mem)))
	if op == OpFetchAdd {
		return word.Add(operand) - operand
	}
	for !word.CompareAndSwap(compare, operand) {
		if old := word.Load(); old != compare {
			return old
		}
	}
	return compare
}
