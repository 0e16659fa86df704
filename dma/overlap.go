package dma

import (
	"sync"
	"unsafe"

	"github.com/doorbell/doorbell/internal/fifo"
)

// guarded is the regions of the process that have a guard and are not withdrawn. Where two
// cover the same bytes, both guards are marked there, so that their accumulates use compare-swap.
var guarded struct {
	sync.Mutex
	services fifo.List[*service]
}

func (s *service) address() int {
	return int(uintptr(unsafe.Pointer(unsafe.SliceData(s.bytes))))
}

// adoptGuard takes that of an allocated region, whose memory no other has yet.
func (s *service) adoptGuard(g *guard) {
	guarded.Lock()
	defer guarded.Unlock()
	s.list(g)
}

func (s *service) list(g *guard) {
	s.guard.Store(g)
	s.place.Value = s
	guarded.services.Push(&s.place)
}

// makeGuard gives a registered region one, or returns who is in the way.
func (s *service) makeGuard() (holder uint64) {
	guarded.Lock()
	defer guarded.Unlock()
	if s.guard.Load() != nil {
		return 0
	}
	g := new(guard)
	for e := guarded.services.Front(); e != nil; e = e.Next() {
		other := e.Value
		start, end := max(s.address(), other.address()), min(s.address()+len(s.bytes), other.address()+len(other.bytes))
		if start >= end {
			continue
		}
		if holder = other.guard.Load().markAll(start-other.address(), end-start, other.holder); holder != 0 {
			if other.memory != s.memory {
				holder = s.holder // another job's ranks mean nothing here
			}
			return holder
		}
		g.markAll(start-s.address(), end-start, s.holder)
	}
	s.list(g)
	return 0
}

// unlist comes before an allocated region's memory is freed, and after a registered one's last request.
func (s *service) unlist() {
	guarded.Lock()
	defer guarded.Unlock()
	s.place.Remove()
}

// markAll is mark for n bytes.
func (g *guard) markAll(offset, n int, me uint64) (holder uint64) {
	end := offset + min(n, len(g.marks)*64*granule)
	for at := offset &^ (granule - 1); at < end && holder == 0; at += granule {
		holder = g.mark(at, me)
	}
	return holder
}
