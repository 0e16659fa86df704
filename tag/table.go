package tag

import (
	"math/bits"

	"github.com/doorbell/doorbell/events"
)

// key is all that matching looks at. A mask is a key too, of the bits that count.
type key struct {
	tag   uint64
	where uint64 // the context in the high half, then the source
}

const (
	everything  = 1<<64 - 1
	contextBits = everything - (1<<32 - 1)
)

func newKey(context uint32, from events.Endpoint, tag uint64) key {
	return key{tag, uint64(context)<<32 | uint64(uint32(from.Rank*events.MaxWorkers+from.Worker))}
}

func (k key) and(mask key) key { return key{k.tag & mask.tag, k.where & mask.where} }

func (k key) source() events.Endpoint {
	return events.Endpoint{Rank: int(uint32(k.where) / events.MaxWorkers), Worker: int(k.where % events.MaxWorkers)}
}

// pattern returns what a message's key must be under the mask.
func (m *Match) pattern(context uint32) (want, mask key) {
	if mask = (key{^m.Ignore, everything}); m.From.Rank == Any {
		mask.where = contextBits
	}
	return newKey(context, m.From, m.Tag).and(mask), mask
}

// older compares serial numbers, which may have wrapped.
func older(a, b uint64) bool { return int64(a-b) < 0 }

// node is the place of a receive or a message in a list.
type node struct {
	prev, next *node
	key        key
	serial     uint64
	receive    *receive
	message    *message
}

// list is a ring of nodes. It takes one word, so that a table of them stays in cache.
type list struct{ front *node }

// push adds n as the last node.
func (l *list) push(n *node) {
	if l.front == nil {
		l.front, n.prev, n.next = n, n, n
	} else {
		n.linkBefore(l.front)
	}
}

func (n *node) linkBefore(later *node) {
	n.prev, n.next = later.prev, later
	later.prev.next, later.prev = n, n
}

func (l *list) remove(n *node) {
	n.prev.next, n.next.prev = n.next, n.prev
	if n.next == n {
		l.front = nil
	} else if l.front == n {
		l.front = n.next
	}
}

// after returns the node that follows n, or nil.
func (l *list) after(n *node) *node {
	if n.next == l.front {
		return nil
	}
	return n.next
}

// drain empties the list, and then yields its nodes, which may join other lists.
func (l *list) drain(yield func(*node) bool) {
	n := l.front
	if n != nil {
		n.prev.next, l.front = nil, nil
	}
	for n != nil {
		next := n.next
		yield(n)
		n = next
	}
}

// table finds the oldest node with a key. Unlike a map of lists it allocates only
// to grow, and its nodes can leave from any position.
type table struct {
	buckets []list // each is in the order of its serial numbers
	shift   uint8
	count   int
}

// bucket hashes by multiplying with the fractions of the golden ratio and of the root of
// two, which spread runs of numbers more evenly than chance would.
func (t *table) bucket(k key) *list {
	return &t.buckets[(k.tag*0x9e3779b97f4a7c15+k.where*0x6a09e667f3bcc909)>>(t.shift%64)]
}

// first returns the oldest node with that key, or nil. The table must not be empty.
func (t *table) first(k key) *node {
	bucket := t.bucket(k)
	n := bucket.front
	for n != nil && n.key != k {
		n = bucket.after(n)
	}
	return n
}

func (t *table) add(n *node) {
	if t.count++; 4*t.count > len(t.buckets) {
		t.grow()
	}
	bucket := t.bucket(n.key)
	later := bucket.front
	if later == nil || older(later.prev.serial, n.serial) {
		bucket.push(n)
		return
	}
	for older(later.serial, n.serial) { // n has been put back, and so is among the oldest
		later = later.next
	}
	if n.linkBefore(later); later == bucket.front {
		bucket.front = n
	}
}

func (t *table) remove(n *node) {
	t.bucket(n.key).remove(n)
	t.count--
}

// grow splits each bucket in two, which keeps their order.
func (t *table) grow() {
	old := t.buckets
	t.buckets = make([]list, max(16, 2*len(old)))
	t.shift = uint8(bits.LeadingZeros64(uint64(len(t.buckets) - 1)))
	for i := range old {
		for n := range old[i].drain {
			t.bucket(n.key).push(n)
		}
	}
}
