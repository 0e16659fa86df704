package soft

import (
	"crypto/rand"
	"encoding/binary"
	"fmt"
	"sync"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/kernel"
)

// A key is its version, the access, the region's id and its size.
const (
	keyVersion = 1
	keySize    = 18
)

// Regions is the memory of one device that its ports' responders serve. It is
// safe for concurrent use. The zero Regions is empty.
type Regions struct {
	// mu is held for reading during each access, so that Deregister waits it out.
	mu       sync.RWMutex
	byID     map[regionID]*hal.Region
	services map[regionID]hal.Service

	grants grants

	// deviceAtomics is set if the NIC has atomics that are not atomic with the CPU's.
	deviceAtomics bool
}

// regionID is random, so that an old key matches nothing in a restarted process.
type regionID uint64

// Register exposes buf, as hal.Device's Register does. Holding the slice is
// what pins it: Go does not move heap memory.
func (t *Regions) Register(buf []byte, access hal.Access) (*hal.Region, error) {
	if err := hal.CheckRegion(len(buf), access); err != nil {
		return nil, err
	}
	key := make([]byte, keySize)
	key[0], key[1] = keyVersion, byte(access)
	_, _ = rand.Read(key[2:10]) // never fails
	binary.LittleEndian.PutUint64(key[10:], uint64(len(buf)))
	r := &hal.Region{Bytes: buf, Access: access, Key: key, Attach: func(s hal.Service) { t.attach(idOf(key), s) }}

	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byID == nil {
		t.byID, t.services = make(map[regionID]*hal.Region), make(map[regionID]hal.Service)
	}
	t.byID[idOf(key)] = r
	return r, nil
}

func (t *Regions) attach(id regionID, s hal.Service) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byID[id] != nil {
		t.services[id] = s
	}
}

// Deregister withdraws a region that Register returned.
func (t *Regions) Deregister(r *hal.Region) error {
	t.mu.Lock()
	if len(r.Key) < keySize || t.byID[idOf(r.Key)] != r {
		t.mu.Unlock()
		return fmt.Errorf("region: %w", hal.ErrClosed)
	}
	delete(t.byID, idOf(r.Key))
	delete(t.services, idOf(r.Key))
	t.mu.Unlock()
	t.recall(idOf(r.Key))
	return nil
}

// Close withdraws every region.
func (t *Regions) Close() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byID, t.services = nil, nil
}

// Import checks the form of a key from Regions.Register. Whether it is stale
// shows on first use.
func Import(key []byte) (*hal.Remote, error) {
	if len(key) != keySize || key[0] != keyVersion {
		return nil, fmt.Errorf("%w: these %d bytes are no key of version %d", hal.ErrKey, len(key), keyVersion)
	}
	size, access := binary.LittleEndian.Uint64(key[10:]), hal.Access(key[1])
	if err := hal.CheckRegion(int(size), access); err != nil {
		return nil, fmt.Errorf("%w: it names %v", hal.ErrKey, err)
	}
	return &hal.Remote{Size: size, Access: access, Handle: &imported{id: idOf(key)}}, nil
}

func idOf(key []byte) regionID { return regionID(binary.LittleEndian.Uint64(key[2:])) }

// find returns the n bytes that op wants. The caller holds mu.
func (t *Regions) find(op hal.Op, id regionID, offset, n uint64) ([]byte, status) {
	r := t.byID[id]
	if r == nil {
		return nil, statusKey
	}
	if err := hal.CheckAccess(op, offset, n, uint64(len(r.Bytes)), r.Access); err != nil {
		return nil, statusOf(err)
	}
	return r.Bytes[offset : offset+n], statusOK
}

// write stores data, the start of the n bytes that a put has left.
func (t *Regions) write(id regionID, offset, n uint64, data []byte) status {
	t.mu.RLock()
	defer t.mu.RUnlock()
	mem, s := t.find(hal.OpPut, id, offset, n)
	if s == statusOK {
		kernel.Copy(mem, data)
	}
	return s
}

// serve runs a region's service.
func (t *Regions) serve(id regionID, request, reply []byte) status {
	t.mu.RLock()
	defer t.mu.RUnlock()
	s := t.services[id]
	if s == nil && t.byID[id] == nil {
		return statusKey
	} else if s == nil {
		return statusInvalid
	} else if err := s.Serve(request, reply); err != nil {
		return statusOf(err)
	}
	return statusOK
}

// apply does an atomic and returns the former word.
func (t *Regions) apply(op hal.Op, id regionID, offset, operand, compare uint64) (uint64, status) {
	t.mu.RLock()
	defer t.mu.RUnlock()
	mem, s := t.find(op, id, offset, 8)
	if s != statusOK {
		return 0, s
	}
	if t.deviceAtomics && t.byID[id].Access == hal.DeviceAtomics {
		return 0, statusMixed
	}
	if uintptr(unsafe.Pointer(&mem[0]))%8 != 0 {
		return 0, statusAlign
	}
	return hal.Apply(op, mem, operand, compare), statusOK
}
