package soft

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// pages is memory outside Go's heap, whose pages come as they are touched.
type pages struct {
	bytes []byte
	free  func() error
}

func anonymous(size int) (pages, error) {
	mem, err := unix.Mmap(-1, 0, max(size, 1), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		return pages{}, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	return pages{mem[:size:size], sync.OnceValue(func() error { return unix.Munmap(mem) })}, nil
}

func address(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// pinned is the regions that users have registered with the wire, by address, so
// that data in one moves with no copy. It is no cache: each stays pinned until its
// user withdraws it.
type pinned struct {
	mu   sync.RWMutex
	pins []*pin
}

type pin struct {
	*hal.Region
	users atomic.Int32 // pieces whose data it holds
}

// after returns the index of the first region that starts after b does.
func (p *pinned) after(b []byte) int {
	i, _ := slices.BinarySearchFunc(p.pins, address(b), func(r *pin, at uintptr) int {
		return cmp.Or(cmp.Compare(address(r.Bytes), at), -1)
	})
	return i
}

func (p *pinned) add(r *hal.Region) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.pins = slices.Insert(p.pins, p.after(r.Bytes), &pin{Region: r})
}

// remove returns once no piece uses r. Its transfer goes on without it.
func (p *pinned) remove(r *hal.Region) bool {
	var found *pin
	p.mu.Lock()
	for i := p.after(r.Bytes) - 1; i >= 0 && found == nil; i-- {
		if p.pins[i].Region == r {
			found = p.pins[i]
			p.pins = slices.Delete(p.pins, i, i+1)
		}
	}
	p.mu.Unlock()
	for found != nil && found.users.Load() > 0 {
		time.Sleep(100 * time.Microsecond)
	}
	return found != nil
}

func (p *pinned) clear() (all []*pin) {
	p.mu.Lock()
	defer p.mu.Unlock()
	all, p.pins = p.pins, nil
	return all
}

// borrow returns a region that the device can read b from, or write it to, or nil.
func (p *pinned) borrow(b []byte, write bool) *pin {
	p.mu.RLock()
	defer p.mu.RUnlock()
	if i := p.after(b) - 1; i >= 0 {
		r := p.pins[i]
		if address(b)+uintptr(len(b)) <= address(r.Bytes)+uintptr(len(r.Bytes)) && (!write || r.Access != hal.ReadOnly) {
			r.users.Add(1)
			return r
		}
	}
	return nil
}

// slabSlots is how many slots a pool grows by.
const slabSlots = 32

// slot is a buffer that the wire can send from, and read into.
type slot struct {
	bytes  []byte
	region *hal.Region
}

// slotSize holds a frame, and an inline put.
func slotSize(wire hal.Limits) int {
	return max(min(wire.MaxSend, maxRecord), hal.MinInline)
}

// pool is a port's slots. It grows with the need, which each connection's windows bound.
type pool struct {
	free  fifo.Free[slot]
	spare int
	slabs []func() error
}

// reserve makes sure of n free slots.
func (p *pool) reserve(d *device, n int) error {
	for size := slotSize(d.bare); p.spare < n; {
		slab, err := anonymous(size * slabSlots)
		if err != nil {
			return err
		}
		var region *hal.Region
		if d.info.Native&oneSided != 0 || d.bare.Inline < d.bare.MaxSend {
			if region, err = d.wire.Register(slab.bytes, hal.Sink); err != nil {
				return errors.Join(err, slab.free())
			}
			p.slabs = append(p.slabs, func() error { return d.wire.Deregister(region) })
		}
		p.slabs = append(p.slabs, slab.free)
		for bytes := range slices.Chunk(slab.bytes, size) {
			p.put(&slot{bytes, region})
		}
	}
	return nil
}

func (p *pool) get() *slot {
	p.spare--
	return p.free.Get()
}

func (p *pool) put(s *slot) {
	p.spare++
	p.free.Put(s)
}

func (p *pool) close() error {
	var errs []error
	for _, free := range p.slabs {
		errs = append(errs, free())
	}
	*p = pool{}
	return errors.Join(errs...)
}
