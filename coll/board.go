package coll

import (
	"fmt"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/kernel"
	"github.com/doorbell/doorbell/internal/order"
)

// A small group on one host runs its barriers, and small allreduces and broadcasts, on a board, with no messages.
// Each rank has a sheet of shared memory, with some slots for every member. It writes its value
// to its next slot on each sheet, and waits until its own sheet has everybody's.
const (
	maxBoard = 16 // ranks

	// A rank can be one call ahead of another. The other slots keep its next lines out of the way.
	slotsEach = 4
)

type sheet struct {
	asleep atomic.Uint32 // the owner sets it, and whoever clears it sends a probe to wake the owner
	_      [252]byte
	slots  [maxBoard][slotsEach]slot
}

type slot struct {
	turn  uint64 // stored last
	what  uint64 // the call's signature, packed
	value [1072]byte
}

type board struct {
	group    *WorkerGroup
	sheets   []*sheet // by rank in the group
	mine     *sheet
	fence    bool // some member is out of reach of order.FenceOthers
	turn     uint64
	posted   bool // this turn's value is out, and its call has not ended
	seen     int  // how many members' values are known to be there
	armed    bool
	watching bool
	sums     [maxBoard][len(slot{}.value)]byte
	*memory
}

func (c *Call) suitsBoard() bool {
	return (c.kind <= KindBroadcast || c.kind == KindAllreduce) && len(c.src) <= len(slot{}.value) && c.op.f == nil && c.invite == nil
}

// packed has the root, which is below maxBoard, where a message has its role.
func (s signature) packed() uint64 { return uint64(s.root)<<roleShift | s.what }

func (b *board) post(c *Call) {
	b.turn++
	b.posted, b.seen = true, 0
	me, what, at, value := b.group.me, c.signature().packed(), b.turn%slotsEach, c.src
	if c.kind == KindBroadcast && c.root != me {
		value = nil
	}
	for _, sheet := range b.sheets {
		s := &sheet.slots[me][at]
		if s.what = what; len(value) == 8 {
			kernel.Word(s.value[:], value)
		} else if len(value) > 0 {
			kernel.Copy(s.value[:], value)
		}
		order.StoreRelease(&s.turn, b.turn)
	}
}

// begin starts the active call, whose value may be out already.
func (b *board) begin() {
	g := b.group
	if !b.posted {
		b.post(&g.active.Call)
	}
	g.pending, g.probed, g.engine.boards = 1, true, append(g.engine.boards, b)
	g.engine.worker.Watch((*boards)(g.engine))
	if !b.watching || len(g.cuts) > 0 {
		b.watch()
	}
	if g.err == nil && b.full() { // the others need not wait for this rank's next Advance
		b.wake()
	}
}

// watch opens a stream to each member, which fails when that is lost and carries the wake-ups.
func (b *board) watch() {
	g := b.group
	b.watching = true
	for i := 0; i < g.size && g.err == nil; i++ {
		if i == g.me {
			continue
		}
		if _, err := g.stream(g.at(i)); err != nil && b.awaits(g.at(i)) {
			g.fail(err)
		}
	}
}

// wake follows the sight of a full board.
func (b *board) wake() {
	if b.fence {
		order.Fence()
	}
	for i, sheet := range b.sheets {
		if sheet.asleep.Load() != 0 && sheet.asleep.Swap(0) != 0 {
			b.group.probe(b.group.at(i))
		}
	}
}

// awaits reports whether the call under way lacks the value of that rank of the job.
func (b *board) awaits(rank int) bool {
	for i := b.seen; b.posted && i < len(b.sheets); i++ {
		if b.group.at(i) == rank {
			return atomic.LoadUint64(&b.slot(i).turn) != b.turn
		}
	}
	return false
}

func (b *board) slot(member int) *slot { return &b.mine.slots[member][b.turn%slotsEach] }

// full reports whether every value is there.
func (b *board) full() bool {
	for b.seen < len(b.sheets) && atomic.LoadUint64(&b.slot(b.seen).turn) == b.turn {
		b.seen++
	}
	return b.seen == len(b.sheets)
}

// finish ends the call once the board is full.
func (b *board) finish() {
	g := b.group
	b.leave()
	b.wake()
	var err error
	for i, sheet := range b.sheets {
		next := &sheet.slots[g.me][(b.turn+1)%slotsEach] // the next call is likely to be as large
		order.PrefetchLines((*[unsafe.Sizeof(slot{})]byte)(unsafe.Pointer(next))[:16+len(g.active.src)], true)
		if what := b.slot(i).what; what != g.header.packed() {
			err = g.disagreement(g.at(i), signature{uint32(what >> roleShift), what % (1 << roleShift)}, "")
		}
	}
	switch op := g.active; {
	case err != nil:
	case op.kind == KindAllreduce:
		b.reduce(&kernel.Combiner{Op: op.op.code, Type: op.element}, op.dst)
	case op.kind == KindBroadcast && op.root != g.me:
		copy(op.dst, b.slot(op.root).value[:])
	}
	g.stepEnded(err)
}

func (b *board) leave() {
	e := b.group.engine
	if b.posted = false; len(e.boards) == 1 {
		e.boards = e.boards[:0]
		e.worker.Watch(nil)
	} else {
		e.boards = slices.DeleteFunc(e.boards, func(other *board) bool { return other == b })
	}
	if b.armed {
		b.armed = false
		b.mine.asleep.Store(0)
	}
}

// reduce combines the values in the order that doubling does, so that both give the same bits.
func (b *board) reduce(how *kernel.Combiner, dst []byte) {
	if len(b.sheets) == 2 {
		how.Apply(dst, b.slot(0).value[:], b.slot(1).value[:])
		return
	}
	power := 1
	for 2*power <= len(b.sheets) {
		power *= 2
	}
	for i, extra := 0, len(b.sheets)-power; i < power; i++ {
		if sum := b.sums[i][:len(dst)]; i < extra {
			how.Apply(sum, b.slot(2 * i).value[:], b.slot(2*i + 1).value[:])
		} else {
			copy(sum, b.slot(i + extra).value[:])
		}
	}
	for distance := 1; distance < power; distance *= 2 {
		for i := 0; i < power; i += 2 * distance {
			how.Apply(b.sums[i][:len(dst)], b.sums[i][:], b.sums[i+distance][:])
		}
	}
	copy(dst, b.sums[0][:])
}

// boards is the Engine as its Worker watches it, while any board has a call under way.
type boards Engine

func (e *boards) Poll() int {
	for _, b := range e.boards {
		if b.full() {
			b.finish()
			return 1
		}
	}
	return 0
}

// Arm pays for the fence that lies between a member's post and its look at the flags.
// The last to post sees the board full, so it wakes all who went to sleep before that.
func (e *boards) Arm() bool {
	for _, b := range e.boards {
		b.armed = true
		b.mine.asleep.Store(1)
	}
	order.FenceOthers()
	return !slices.ContainsFunc(e.boards, (*board).full)
}

// sheetOf returns the sheet that mem holds.
func sheetOf(mem []byte) (*sheet, error) {
	if len(mem) != int(unsafe.Sizeof(sheet{})) {
		return nil, fmt.Errorf("%w: a sheet of %d bytes", hal.ErrProtocol, len(mem))
	}
	return (*sheet)(unsafe.Pointer(&mem[0])), nil
}
