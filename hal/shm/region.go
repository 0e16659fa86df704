package shm

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/order"
)

// An allocated region is one memfd, never reused: a header page that holds the
// generation word, then the bytes.
func fileSize(size int) int { return pageSize + roundUp(size, pageSize) }

// generation lies late in its page, apart from the cache sets of the region's first words.
func generation(mem []byte) *atomic.Uint64 {
	return (*atomic.Uint64)(unsafe.Pointer(&mem[pageSize-line]))
}

const live = 1

// mappedKeyVersion differs from the first byte of package soft's keys.
const mappedKeyVersion = 0x81

// mappedKey comes before the key under which package soft serves the same bytes.
type mappedKey struct {
	Version             uint8
	Membarrier          bool // the owner can fence its peers
	Desk, Secret, Proof secret
}

// allocated is the owner's side of a mapped region.
type allocated struct {
	device *device
	secret secret
	mem    []byte
	served *hal.Region

	mu   sync.Mutex
	file *os.File // nil once withdrawn
}

func (d *device) Alloc(size int, access hal.Access) (*hal.Region, error) {
	if err := hal.CheckRegion(size, access); err != nil {
		return nil, err
	}
	file, err := newMemfd("region", fileSize(size))
	if err != nil {
		return nil, err
	}
	a := &allocated{device: d, file: file}
	if a.mem, err = mapMemfd(file, fileSize(size), readWrite); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	generation(a.mem).Store(live)

	// The owner's mapping stays writable under FUTURE_WRITE; no later one can be.
	seals := unix.F_SEAL_SEAL
	if access == hal.ReadOnly {
		seals |= unix.F_SEAL_FUTURE_WRITE
	}
	key := mappedKey{Version: mappedKeyVersion, Membarrier: d.membarrier, Desk: d.desk.name, Proof: newSecret()}
	if err = seal(file, seals); err == nil {
		err = d.adopt(a, a.mem[pageSize:][:size:size], access, key.Proof)
	}
	if err != nil {
		return nil, errors.Join(err, a.free())
	}
	key.Secret = a.secret
	encoded, _ := binary.Append(nil, binary.LittleEndian, key) // its size is fixed
	return &hal.Region{
		Bytes: a.served.Bytes, Access: access, Key: append(encoded, a.served.Key...),
		Free: sync.OnceValue(a.free), Attach: a.served.Attach, Handle: a,
	}, nil
}

func (d *device) adopt(a *allocated, bytes []byte, access hal.Access, proof secret) (err error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return errDeviceClosed
	}
	if a.served, err = d.registered.Register(bytes, access); err != nil {
		return err
	}
	a.secret = d.desk.offer(offer{file: a.file, proof: proof})
	d.regions[a] = struct{}{}
	return nil
}

// withdraw makes the key stale. If the owner keeps the bytes they move to fresh
// pages, so that a peer's late store hits the abandoned memfd.
func (a *allocated) withdraw(keep bool) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.file == nil {
		return fmt.Errorf("region: %w", hal.ErrClosed)
	}
	d := a.device
	d.desk.retract(a.secret)
	if a.served != nil {
		_ = d.registered.Deregister(a.served) // gone already if the device is closing
	}
	generation(a.mem).Store(0)
	if keep {
		// A put that then still saw the region live has its bytes in the copy.
		order.FenceOthers()
		if err := detach(a.mem, a.file); err != nil {
			return err
		}
	}
	d.mu.Lock()
	delete(d.regions, a)
	d.mu.Unlock()
	file := a.file
	a.file = nil
	return file.Close()
}

func (a *allocated) free() error {
	err := a.withdraw(false)
	unmap(a.mem)
	if errors.Is(err, hal.ErrClosed) {
		return nil
	}
	return err
}
