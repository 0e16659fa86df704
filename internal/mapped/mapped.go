// Package mapped does one-sided operations on a hal.Mapping with the CPU. Each
// function reports whether the mapping was live throughout; the caller has
// checked the range and the access.
package mapped

import (
	"sync/atomic"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/kernel"
	"github.com/doorbell/doorbell/internal/order"
)

// Put stores data at offset. Other CPUs see it after the caller's next fence.
func Put(m *hal.Mapping, offset int, data []byte) bool {
	if !m.Live() {
		return false
	}
	kernel.Copy(m.Bytes[offset:], data)
	if m.Fence {
		order.Fence()
	}
	return m.Live()
}

// Get fills data from offset.
func Get(m *hal.Mapping, offset int, data []byte) bool {
	if !m.Live() {
		return false
	}
	kernel.Copy(data, m.Bytes[offset:][:len(data)])
	order.LoadFence()
	return m.Live()
}

// PutWord is Put for 8 bytes, the commonest size of all, and small enough to
// inline. It may report false of a live mapping, so fall back on Put.
func PutWord(m *hal.Mapping, offset int, data *[8]byte) bool {
	if m.Fence || m.Generation.Load() != m.Want {
		return false
	}
	*(*[8]byte)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(m.Bytes)), offset)) = *data
	return m.Live()
}

// GetWord is to Get as PutWord is to Put.
func GetWord(m *hal.Mapping, offset int, data *[8]byte) bool {
	if m.Generation.Load() != m.Want {
		return false
	}
	*data = *(*[8]byte)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(m.Bytes)), offset))
	order.LoadFence()
	return m.Live()
}

// AddWord is a fetch-add, and small enough to inline.
func AddWord(m *hal.Mapping, offset int, delta uint64) (uint64, bool) {
	if m.Generation.Load() != m.Want {
		return 0, false
	}
	return atomic.AddUint64((*uint64)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(m.Bytes)), offset)), delta) - delta, m.Live()
}

// Atomic does op on the word at offset, and returns its former value.
func Atomic(m *hal.Mapping, op hal.Op, offset int, operand, compare uint64) (uint64, bool) {
	if !m.Live() {
		return 0, false
	}
	old := hal.Apply(op, m.Bytes[offset:], operand, compare)
	return old, m.Live()
}

// Do does a checked descriptor whose Remote is mapped, but for its event. The
// result is visible to other CPUs on return.
func Do(d *hal.Descriptor) (value uint64, err error) {
	m, offset := d.Remote.Mapping, int(d.Offset)
	var live bool
	switch d.Op {
	case hal.OpPut:
		live = Put(m, offset, d.Data)
		order.Fence()
	case hal.OpGet:
		live = Get(m, offset, d.Data)
	default:
		value, live = Atomic(m, d.Op, offset, d.Operand, d.Compare)
	}
	if !live {
		return 0, m.Err()
	}
	return value, nil
}
