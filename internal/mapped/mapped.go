// Package mapped does one-sided operations on a hal.Mapping with the CPU. Each
// function reports whether the mapping was live throughout; the caller has
// checked the range and the access.
package mapped

import (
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
	return Stored(m)
}

// Stored is the check after a store.
func Stored(m *hal.Mapping) bool {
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
	return Loaded(m)
}

// Loaded is the check after a load.
func Loaded(m *hal.Mapping) bool {
	order.LoadFence()
	return m.Live()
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
