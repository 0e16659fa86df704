package shm

import (
	"encoding/binary"
	"fmt"
	"sync/atomic"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
	"github.com/doorbell/doorbell/internal/kernel"
	"github.com/doorbell/doorbell/internal/order"
)

// A ring carries messages one way. Each takes a slot of one cache line. A small
// payload lies in the slot, so that one line crossing between cores is all that
// it costs; a larger one lies in the bulk area, whole, after the one before it.
//
// Both ends work out every position from the lengths alone and check each
// length, so nothing that a peer writes can lead outside the ring.
const (
	line        = 64
	ringSlots   = 512
	slotPayload = line - 8
	bulkSize    = 1 << 20
	maxPayload  = 32<<10 + soft.Overhead
)

// A slot's word holds the immediate value in its high half, and these below.
const (
	wordLap    = 1 << 0 // set on even laps of the ring; the last thing to change
	wordEvent  = 1 << 1 // a rise of the event that the immediate names, not a message
	lengthBit  = 2
	lengthMask = 1<<30 - 1
)

type slot struct {
	word    uint64
	payload [slotPayload]byte
}

// ring is the shared memory. Control words are two lines apart, since CPUs
// fetch lines in pairs.
type ring struct {
	// The reader says here how far it has finished, a quarter ring at a time.
	freedSlots, freedBulk uint64
	_                     [2*line - 16]byte

	// Each end sets its word before it sleeps. The other end clears it and wakes it.
	readerAsleep, writerAsleep atomic.Uint32
	_                          [4096 - 2*line - 8]byte

	slots [ringSlots]slot
	bulk  [bulkSize]byte
}

func lap(position uint64) uint64 { return ^(position / ringSlots) & wordLap }

// place returns where n bytes go in the bulk area when it is used up to cursor,
// and the cursor after them.
func place(cursor uint64, n int) (start, end uint64) {
	size := uint64(roundUp(n, line))
	if room := bulkSize - cursor%bulkSize; room < size {
		cursor += room
	}
	return cursor % bulkSize, cursor + size
}

// writer is the sending end of a ring.
type writer struct {
	ring                 *ring
	slots, bulk          uint64 // used so far
	slotLimit, bulkLimit uint64 // free up to here, as last read
	anticipated          uint64
	eagerPolls           int
}

// refresh reads how much the reader has freed, and reports whether it is more than before.
func (w *writer) refresh() bool {
	slots, bulk := w.slotLimit, w.bulkLimit
	w.slotLimit = atomic.LoadUint64(&w.ring.freedSlots) + ringSlots
	w.bulkLimit = atomic.LoadUint64(&w.ring.freedBulk) + bulkSize
	return slots != w.slotLimit || bulk != w.bulkLimit
}

// room reports whether a slot is free.
func (w *writer) room() bool {
	return w.slots < w.slotLimit || w.refresh() && w.slots < w.slotLimit
}

// anticipate is called while the other ring is empty. For a while after a write
// it keeps asking for the next slot's line, which the reader's polling takes
// away. Should the answer call for another write, the line's journey then
// overlaps the answer's own, and the exchange takes a fifth less time.
func (w *writer) anticipate() {
	if w.anticipated != w.slots {
		w.anticipated, w.eagerPolls = w.slots, eagerPolls
	}
	if w.eagerPolls > 0 {
		w.eagerPolls--
		order.PrefetchWrite(&w.ring.slots[w.slots%ringSlots].word)
	}
}

const eagerPolls = 256

// writeWord is write for a payload of exactly 8 bytes, and small enough to inline.
func (w *writer) writeWord(word uint64, payload []byte) {
	s := &w.ring.slots[w.slots%ringSlots]
	binary.LittleEndian.PutUint64(s.payload[:], binary.LittleEndian.Uint64(payload))
	order.StoreRelease(&s.word, word|8<<lengthBit|lap(w.slots))
	w.slots++
}

// write publishes header and data as one message, with the immediate and flags
// in word. It reports false if there is no room.
func (w *writer) write(word uint64, header, data []byte) bool {
	if !w.room() {
		return false
	}
	s := &w.ring.slots[w.slots%ringSlots]
	payload := s.payload[:]
	n := len(header) + len(data)
	if n > slotPayload {
		start, end := place(w.bulk, n)
		if end > w.bulkLimit {
			if w.refresh(); end > w.bulkLimit {
				return false
			}
		}
		payload, w.bulk = w.ring.bulk[start:], end
	}
	if len(header) > 0 {
		payload = payload[copy(payload, header):]
	}
	if len(data) > 0 {
		kernel.Copy(payload, data)
	}
	order.StoreRelease(&s.word, word|uint64(n)<<lengthBit|lap(w.slots))
	w.slots++
	return true
}

// reader is the receiving end of a ring.
type reader struct {
	ring                  *ring
	slots, bulk           uint64 // read so far
	freedSlots, freedBulk uint64 // as last published
	streaming             bool   // the last look found a message
	stuck                 bool   // the next slot makes no sense
}

// ready reports whether a message is waiting.
func (r *reader) ready() bool {
	return atomic.LoadUint64(&r.ring.slots[r.slots%ringSlots].word)&wordLap == lap(r.slots)
}

// read lends waiting messages to out, as coming from conn, and returns how many.
func (r *reader) read(out []hal.Completion, conn hal.Conn) (int, error) {
	// A lone message is passed on without a look at the next slot. The writer's
	// prefetcher has often taken that line, and the answer would wait for it.
	if !r.streaming {
		r.streaming, out = true, out[:1]
	}
	for i := range out {
		s := &r.ring.slots[r.slots%ringSlots]
		word := atomic.LoadUint64(&s.word)
		if word&wordLap != lap(r.slots) {
			return i, nil
		}
		c := &out[i]
		c.Kind, c.Conn, c.Imm = hal.Message, conn, uint32(word>>32)
		if c.Err != nil {
			c.Err = nil
		}
		switch n := int(word >> lengthBit & lengthMask); {
		case word&wordEvent != 0:
			c.Kind, c.Value = hal.Event, 1
		case n <= slotPayload:
			c.Data = s.payload[:n:n]
		case n <= maxPayload:
			var start uint64
			start, r.bulk = place(r.bulk, n)
			c.Data = r.ring.bulk[start:][:n:n]
		default:
			return i, fmt.Errorf("%w: a ring slot claims %d bytes, limit %d", hal.ErrProtocol, n, maxPayload)
		}
		r.slots++
	}
	return len(out), nil
}

// due reports whether enough has been read to be worth freeing. A writer stops
// only at a nearly full ring, so it is never left waiting for a smaller amount.
func (r *reader) due() bool {
	return r.slots-r.freedSlots >= ringSlots/4 || r.bulk-r.freedBulk >= bulkSize/4
}

// free gives all that has been read back to the writer.
func (r *reader) free() {
	r.freedSlots, r.freedBulk = r.slots, r.bulk
	order.StoreRelease(&r.ring.freedBulk, r.bulk)
	order.StoreRelease(&r.ring.freedSlots, r.slots)
}

// ringAt returns the i'th ring of a mapping.
func ringAt(mem []byte, i int) *ring {
	return (*ring)(unsafe.Pointer(&mem[i*int(unsafe.Sizeof(ring{}))]))
}
