package roce

import (
	"math/rand/v2"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
)

// Memory is the regions that the peers of some queue pairs may reach. The zero Memory has none.
type Memory struct{ regions map[uint32]region }

type region struct {
	bytes    []byte
	addr     uint64
	readOnly bool
}

// Expose returns the address and the key by which peers name buf. The address tells
// them only its alignment.
func (m *Memory) Expose(buf []byte, readOnly bool) (addr uint64, rkey uint32) {
	if m.regions == nil {
		m.regions = make(map[uint32]region)
	}
	for taken := true; taken; _, taken = m.regions[rkey] {
		rkey = rand.Uint32() // which is seeded by the kernel, and cannot be foreseen
	}
	addr = uint64(uintptr(unsafe.Pointer(unsafe.SliceData(buf))) % 8)
	m.regions[rkey] = region{buf, addr, readOnly}
	return addr, rkey
}

// Withdraw makes a key stale, for messages that have begun too.
func (m *Memory) Withdraw(rkey uint32) { delete(m.regions, rkey) }

// find returns the n bytes at addr, if op may reach them. No bytes need no key.
func (m *Memory) find(op hal.Op, rkey uint32, addr uint64, n uint32) (mem []byte, ok bool) {
	if n == 0 {
		return nil, true
	}
	r := m.regions[rkey]
	offset, size := addr-r.addr, uint64(len(r.bytes))
	if offset > size || uint64(n) > size-offset || r.readOnly && op != hal.OpGet {
		return nil, false
	}
	return r.bytes[offset:][:n:n], true
}
