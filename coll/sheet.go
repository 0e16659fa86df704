package coll

import (
	"sync/atomic"
	"unsafe"

	"github.com/doorbell/doorbell/internal/kernel"
	"github.com/doorbell/doorbell/internal/order"
)

const (
	maxBoard = 16       // ranks
	maxValue = 6200     // bytes
	maxTotal = 17 << 10 // of all members' values, since each reads them all

	// A rank can be one call ahead of another. The other slots keep its next lines out of the way.
	slotsEach = 4

	// Once in so many turns a member writes all its heads, so that none is left to match when the count wraps.
	refreshTurns = 1 << 30
)

// sheet is the memory that the members of a board share. In each turn, each
// writes its entry or its slot, and waits until it has seen everybody's.
type sheet struct {
	// A member sets its word, and whoever clears that sends a probe to wake it.
	asleep [maxBoard]atomic.Uint32
	_      [192]byte

	// Two members share a cache line, for their odd and even turns. The move that brings one the other's
	// entry thus also lets it write its next, where a line each would have to move twice.
	pairs [maxBoard / 2]struct {
		entries [2][2]entry
		_       [64]byte
	}

	slots [maxBoard][slotsEach]slot
}

type entry struct {
	head  uint64 // stored last: the turn in the high half, then the call's signature
	value [8]byte
}

// slot takes the place of an entry when the value is larger.
type slot struct {
	head  uint64
	value [maxValue]byte
}

// packed fits the signature of a call that suits a board in 32 bits.
func (s signature) packed() uint32 {
	return s.root<<28 | uint32(s.what>>48)<<16 | uint32(uint16(s.what))
}

func unpacked(p uint32) signature {
	return signature{p >> 28, uint64(p>>16%(1<<12))<<48 | uint64(uint16(p))}
}

// seat is one member's view of a sheet. It keeps copies, since a line that another has read has moved there.
type seat struct {
	sheet       *sheet
	me, members int
	turn        uint32
	size        int // of this turn's values
	seen        int // how many members' entries are known to be there
	entries     [maxBoard]entry
	own         [maxValue]byte
	sums        [maxTotal]byte
}

func (s *seat) entry(member int) *entry {
	return &s.sheet.pairs[uint(member)/2%(maxBoard/2)].entries[member&1][s.turn%2]
}

func (s *seat) slot(member int, turn uint32) *slot {
	return &s.sheet.slots[uint(member)%maxBoard][turn%slotsEach]
}

func (s *seat) small() bool { return s.size <= len(entry{}.value) }

// write starts the next turn.
func (s *seat) write(c *Call, what signature) {
	s.turn++
	s.seen, s.size = 0, len(c.src)
	own, entry, slot := &s.entries[s.me], s.entry(s.me), s.slot(s.me, s.turn)
	if own.head = uint64(s.turn)<<32 | uint64(what.packed()); s.small() {
		if s.size == 8 {
			kernel.Word(own.value[:], c.src)
		} else if s.size > 0 {
			copy(own.value[:], c.src)
		}
		entry.value = own.value
		order.StoreRelease(&entry.head, own.head)
	} else {
		if c.kind == KindAllreduce || c.root == s.me {
			kernel.Copy(slot.value[:], c.src)
		}
		if order.StoreRelease(&slot.head, own.head); c.kind == KindAllreduce {
			kernel.Copy(s.own[:], c.src)
		}
	}
	if s.turn%refreshTurns < slotsEach {
		order.StoreRelease(&entry.head, own.head)
		order.StoreRelease(&slot.head, own.head)
	}
}

// expect starts to fetch the lines of the next turn, which is likely to be as large.
func (s *seat) expect() {
	if !s.small() {
		order.PrefetchLines((*[unsafe.Sizeof(slot{})]byte)(unsafe.Pointer(s.slot(s.me, s.turn+1)))[:8+s.size], true)
	}
}

// head returns a member's head in its entry or its slot, and whether that is of this turn.
func (s *seat) head(member int, small bool) (uint64, bool) {
	at := &s.entry(member).head
	if !small {
		at = &s.slot(member, s.turn).head
	}
	head := atomic.LoadUint64(at)
	return head, uint32(head>>32) == s.turn
}

// value returns that of a member whose entry has been seen.
func (s *seat) value(member int) []byte {
	if s.small() {
		return s.entries[member].value[:s.size]
	} else if member == s.me {
		return s.own[:s.size]
	}
	return s.slot(member, s.turn).value[:s.size]
}

// full reports whether every entry is there. Unless it is thorough,
// it misses a member that disagrees on the size, and so has chosen the other place.
func (s *seat) full(thorough bool) bool {
	for small := s.small(); s.seen < s.members; s.seen++ {
		if s.seen == s.me {
			continue
		}
		head, there := s.head(s.seen, small)
		if !there && thorough {
			head, there = s.head(s.seen, !small)
		}
		if !there {
			return false
		}
		if s.entries[s.seen].head = head; small {
			s.entries[s.seen].value = s.entry(s.seen).value
		}
	}
	return true
}

// dissenter returns a member whose call is not this one's, or -1.
func (s *seat) dissenter() int {
	for i := range s.members {
		if s.entries[i].head != s.entries[s.me].head {
			return i
		}
	}
	return -1
}

// reduce combines the values in the order that doubling does, so that both give the same bits.
func (s *seat) reduce(how *kernel.Combiner, dst []byte) {
	if s.members == 2 {
		how.Apply(dst, s.value(0), s.value(1))
		return
	}
	power := 1
	for 2*power <= s.members {
		power *= 2
	}
	sum := func(i int) []byte { return s.sums[i*(maxTotal/power):][:len(dst)] }
	for i, extra := 0, s.members-power; i < power; i++ {
		if i < extra {
			how.Apply(sum(i), s.value(2*i), s.value(2*i+1))
		} else {
			copy(sum(i), s.value(i+extra))
		}
	}
	for distance := 1; distance < power; distance *= 2 {
		for i := 0; i < power; i += 2 * distance {
			how.Apply(sum(i), sum(i), sum(i+distance))
		}
	}
	copy(dst, sum(0))
}
