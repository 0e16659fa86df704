package dma

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
)

// Atomic is an update of one word, whose offset is a multiple of its size. It is atomic against
// other atomics and against accumulates.
type Atomic struct {
	Op      AtomicOp
	Bits    int    // 32 or 64; zero means 64
	Operand uint64 // of which a word of 32 bits takes the low half
	Compare uint64 // likewise, for AtomicCompareSwap
}

// AtomicOp is what an Atomic does with its operand.
type AtomicOp uint8

// The operations.
const (
	AtomicAdd AtomicOp = iota
	AtomicAnd
	AtomicOr
	AtomicXor
	AtomicSwap
	AtomicCompareSwap // swaps if the word equals Compare
)

func (a *Atomic) size() int {
	if a.Bits == 32 {
		return 4
	}
	return 8
}

// native reports whether it is one of the two that a NIC has.
func (a *Atomic) native() bool {
	return a.size() == 8 && (a.Op == AtomicAdd || a.Op == AtomicCompareSwap)
}

func (a *Atomic) valid() bool {
	return a.Op <= AtomicCompareSwap && (a.Bits == 0 || a.Bits == 32 || a.Bits == 64)
}

// check returns the error, if any, of doing a at offset of a region with that size and access.
func (a *Atomic) check(offset, size int, access hal.Access) error {
	if !a.valid() {
		return fmt.Errorf("%w: atomic operation %d on %d bits; there are 0 to %d, on 32 and 64", hal.ErrInvalid, a.Op, a.Bits, AtomicCompareSwap)
	}
	if err := hal.CheckAccess(hal.OpPut, uint64(offset), uint64(a.size()), uint64(size), access); err != nil {
		return err
	}
	if access == hal.DeviceAtomics && offset|7 >= size {
		return fmt.Errorf("%w: a NIC updates whole words of 8 bytes, and that at offset %d leaves a region of %d", hal.ErrRange, offset&^7, size)
	}
	if offset%a.size() != 0 {
		return fmt.Errorf("%w: an atomic at offset %d, which is no multiple of %d", hal.ErrAlign, offset, a.size())
	}
	return nil
}

// result returns what a makes of a word.
func (a *Atomic) result(old uint64) uint64 {
	mask := ^uint64(0) >> (64 - 8*a.size())
	switch a.Op {
	case AtomicAdd:
		return (old + a.Operand) & mask
	case AtomicAnd:
		return old & a.Operand
	case AtomicOr:
		return (old | a.Operand) & mask
	case AtomicXor:
		return (old ^ a.Operand) & mask
	case AtomicCompareSwap:
		if old != a.Compare&mask {
			return old
		}
	}
	return a.Operand & mask
}

// load reads the aligned word that starts mem.
//
//go:nocheckptr
func (a *Atomic) load(mem []byte) uint64 {
	if a.Bits == 32 {
		return uint64(atomic.LoadUint32((*uint32)(unsafe.Pointer((*[4]byte)(mem)))))
	}
	return atomic.LoadUint64((*uint64)(unsafe.Pointer((*[8]byte)(mem))))
}

// apply does a with the CPU on the aligned word that starts mem, and returns its former value.
func (a *Atomic) apply(mem []byte) uint64 {
	word := unsafe.Pointer(&mem[:a.size()][0])
	switch {
	case a.Op == AtomicAdd && a.Bits == 32:
		return uint64(atomic.AddUint32((*uint32)(word), uint32(a.Operand)) - uint32(a.Operand))
	case a.Op == AtomicAdd:
		return atomic.AddUint64((*uint64)(word), a.Operand) - a.Operand
	}
	for {
		old := a.load(mem)
		if a.Bits == 32 && atomic.CompareAndSwapUint32((*uint32)(word), uint32(old), uint32(a.result(old))) ||
			a.Bits != 32 && atomic.CompareAndSwapUint64((*uint64)(word), old, a.result(old)) {
			return old
		}
	}
}

// try does a at once, if its word is mapped and marked. All else, errors included, is for an operation.
func (a *Atomic) try(parts []part, rank, offset int) (old uint64, done bool) {
	m := writable(parts, rank, offset, a.size())
	if m == nil || offset&(a.size()-1) != 0 || !a.valid() || !m.guard.marked(offset) || !m.Live() {
		return 0, false
	}
	return a.apply(m.Bytes[offset:]), m.Live()
}

// launchAtomic does op with the CPU, or has the NIC or the target's responder do it.
func (op *operation) launchAtomic(remote *hal.Remote) {
	t, a, d := op.target, &op.atomic, &op.Desc[0]
	if m := t.part.writable.Load(); m != nil {
		op.mappedAtomic(m)
		return
	}
	*d = hal.Descriptor{Flags: hal.SignalRemote, Remote: remote, Offset: uint64(op.offset &^ 7)}
	switch {
	case t.part.access != hal.DeviceAtomics:
		d.Op, d.Data, d.Reply = hal.OpServe, appendAtomic(op.asked[:0], a, op.offset), op.answer[:]
	case !a.native(): // guess the word until the guess is right
		d.Op = hal.OpCompareSwap
		d.Operand, _ = op.within(0)
	case a.Op == AtomicAdd:
		d.Op, d.Operand = hal.OpFetchAdd, a.Operand
	default:
		d.Op, d.Operand, d.Compare = hal.OpCompareSwap, a.Operand, a.Compare
	}
	op.submit()
}

// within returns what the atomic makes of the 64-bit word that holds its own, and its own former value.
func (op *operation) within(word uint64) (next, old uint64) {
	shift := op.offset % 8 * 8 // both architectures are little-endian
	old = word >> shift & (^uint64(0) >> (64 - 8*op.atomic.size()))
	return word ^ (old^op.atomic.result(old))<<shift, old
}

func (op *operation) submit() {
	if op.cancelled {
		op.finish(0, hal.ErrCanceled)
	} else if err := op.target.connect(0); err != nil {
		op.finish(0, err)
	} else {
		op.sent = true
		op.target.link.Submit(&op.Op)
	}
}

func (op *operation) mappedAtomic(m *mapping) {
	p, holder := op.target.part, uint64(0)
	p.locking.RLock()
	if m.Live() {
		holder = m.guard.mark(op.offset, m.holder)
	}
	p.locking.RUnlock()
	if holder != 0 {
		if err := op.waitFor(holder, &op.suspect, func() { op.mappedAtomic(m) }); err != nil {
			op.finish(0, err)
		}
		return
	}
	if m.Live() {
		if old := op.atomic.apply(m.Bytes[op.offset:]); m.Live() {
			op.finish(old, nil)
			return
		}
	}
	op.finish(0, p.blame(m.Err()))
}

// atomicAnswered follows a descriptor that succeeded.
func (op *operation) atomicAnswered(value uint64) {
	d, a := &op.Desc[0], &op.atomic
	if d.Op == hal.OpServe {
		if holder := binary.LittleEndian.Uint64(op.answer[8:]); holder == 0 {
			op.finish(binary.LittleEndian.Uint64(op.answer[:]), nil)
		} else if op.cancelled {
			op.finish(0, hal.ErrCanceled)
		} else if err := op.waitFor(holder, &op.suspect, op.submit); err != nil {
			op.finish(0, err)
		}
		return
	}
	next, old := op.within(value)
	if a.native() || value == d.Compare || next == value {
		op.finish(old, nil)
		return
	}
	d.Compare, d.Operand = value, next
	op.submit()
}
