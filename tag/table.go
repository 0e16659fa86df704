package tag

import (
	"math/bits"
	"math/rand/v2"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/internal/fifo"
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

// node is an entry's place in a table.
type node[T any] struct {
	key    key
	serial uint64
	entry  *T
	place  fifo.Elem[*node[T]]
}

// table finds the oldest entry with a key. Unlike a map of lists it allocates only
// to grow, and its entries can leave from any position.
type table[T any] struct {
	buckets []fifo.List[*node[T]] // each is in the order of its serial numbers
	count   int
}

// salt keeps any choice of tags from landing in one bucket.
var salt = key{rand.Uint64(), rand.Uint64()}

func (t *table[T]) bucket(k key) *fifo.List[*node[T]] {
	high, low := bits.Mul64(k.tag^salt.tag, k.where^salt.where)
	high, low = bits.Mul64(high^low, 0x9e3779b97f4a7c15)
	return &t.buckets[(high^low)&uint64(len(t.buckets)-1)]
}

// first returns the oldest node with that key, or nil.
func (t *table[T]) first(k key) *node[T] {
	if t.count == 0 {
		return nil
	}
	return next(t.bucket(k).Front(), k)
}

// next returns the first node with that key from e on, or nil.
func next[T any](e *fifo.Elem[*node[T]], k key) *node[T] {
	for ; e != nil; e = e.Next() {
		if e.Value.key == k {
			return e.Value
		}
	}
	return nil
}

func (t *table[T]) add(n *node[T]) {
	if t.count++; 2*t.count > len(t.buckets) {
		t.grow()
	}
	bucket := t.bucket(n.key)
	if last := bucket.Back(); last == nil || older(last.Value.serial, n.serial) {
		bucket.Push(&n.place)
		return
	}
	later := bucket.Front() // n has been put back, and so is among the oldest
	for older(later.Value.serial, n.serial) {
		later = later.Next()
	}
	later.InsertBefore(&n.place)
}

func (t *table[T]) remove(n *node[T]) {
	n.place.Remove()
	t.count--
}

// grow splits each bucket in two, which keeps their order.
func (t *table[T]) grow() {
	old := t.buckets
	t.buckets = make([]fifo.List[*node[T]], max(16, 2*len(old)))
	for i := range old {
		for e := old[i].Front(); e != nil; e = old[i].Front() {
			e.Remove()
			t.bucket(e.Value.key).Push(e)
		}
	}
}
