package dma

import (
	"math/bits"
	"slices"
	"sync"
	"unsafe"
)

// guarded is the regions of the process that have a guard and are not withdrawn. Where two
// cover the same bytes, both guards are marked there, so that their accumulates use compare-swap.
var guarded struct {
	sync.Mutex

	// A region of under 2^c bytes is in class c, and there in the bucket of its address over 2^c.
	classes [64]map[int][]*service
}

func (s *service) bucket() (class, bucket int) {
	class = bits.Len(uint(len(s.bytes)))
	return class, s.address() >> class
}

// neighbours returns some guarded regions, among them all that overlap s.
func (s *service) neighbours() (near []*service) {
	for class, buckets := range guarded.classes {
		if first, last := s.address()>>class-1, (s.address()+len(s.bytes))>>class; last-first < len(buckets) {
			for bucket := first; bucket <= last; bucket++ {
				near = append(near, buckets[bucket]...)
			}
		} else {
			for _, all := range buckets {
				near = append(near, all...)
			}
		}
	}
	return near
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
	class, bucket := s.bucket()
	if guarded.classes[class] == nil {
		guarded.classes[class] = make(map[int][]*service)
	}
	guarded.classes[class][bucket] = append(guarded.classes[class][bucket], s)
}

// makeGuard gives a registered region one, or returns who is in the way.
func (s *service) makeGuard() (holder uint64) {
	guarded.Lock()
	defer guarded.Unlock()
	if s.guard.Load() != nil {
		return 0
	}
	g := new(guard)
	for _, other := range s.neighbours() {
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
	class, bucket := s.bucket()
	if rest := slices.DeleteFunc(guarded.classes[class][bucket], func(other *service) bool { return other == s }); len(rest) > 0 {
		guarded.classes[class][bucket] = rest
	} else {
		delete(guarded.classes[class], bucket)
	}
}

// markAll is mark for n bytes.
func (g *guard) markAll(offset, n int, me uint64) (holder uint64) {
	end := offset + min(n, len(g.marks)*64*granule)
	for at := offset &^ (granule - 1); at < end && holder == 0; at += granule {
		holder = g.mark(at, me)
	}
	return holder
}
