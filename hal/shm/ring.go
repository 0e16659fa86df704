package shm

import (
	"sync/atomic"
	"unsafe"

	"github.com/doorbell/doorbell/hal/soft"
)

// A ring carries messages one way. Each is a record of one to four cells within
// one cache line: a word, then a small payload. So one line crossing between cores
// is all that a small message costs, and a stream of them shares lines. A larger
// payload lies in the bulk area, whole, after the one before it.
//
// Both ends work out every position from the lengths alone and check each
// length, so nothing that a peer writes can lead outside the ring.
const (
	line        = 64
	cellSize    = 16
	lineCells   = line / cellSize
	ringCells   = 2048
	linePayload = line - 8
	bulkSize    = 1 << 20
	gap         = 4096
	maxPayload  = inline + soft.Overhead
)

// A record's word holds the immediate value in its high half, and these below.
const (
	wordLap    = 1 << 0 // set on even laps of the ring; it marks the record as there
	wordLast   = 1 << 1 // the next record starts a line
	wordEvent  = 1 << 2 // a rise of the event that the immediate names, not a message
	wordSkip   = 1 << 3 // no record: the next did not fit in this line
	wordBehind = 1 << 4 // a message in the shuttle may come first
	lengthBit  = 5
	lengthMask = 1<<(32-lengthBit) - 1
)

// ring is the shared memory. Control words are two lines apart, since CPUs
// fetch lines in pairs.
type ring struct {
	_ [2 * line]byte // Go reads a struct's first byte to check for nil

	// A lane uses that of its first ring.
	shuttle shuttleLine
	_       [line]byte

	// The reader says here how far it has finished, a quarter ring at a time.
	freedCells, freedBulk uint64
	_                     [2*line - 16]byte

	// Each end sets its word before it sleeps. The other end clears it and wakes it.
	readerAsleep, writerAsleep atomic.Uint32
	_                          [2*line - 8]byte

	// The first cells share that page, so a link that is little used takes one page for each ring.
	cells [ringCells * cellSize]byte
	_     [4096 - 8*line]byte
	bulk  [bulkSize]byte
}

// ringAt returns the i'th ring of a mapping.
func ringAt(mem []byte, i int) *ring {
	return (*ring)(unsafe.Pointer(&mem[i*int(unsafe.Sizeof(ring{}))]))
}

// word returns the first 8 bytes of the cell at a position.
func (r *ring) word(position uint64) *uint64 {
	return (*uint64)(unsafe.Pointer(&r.cells[position%ringCells*cellSize]))
}

// payload returns the rest of the line after that word.
func (r *ring) payload(position uint64) []byte {
	start := position % ringCells * cellSize
	return r.cells[start+8 : (start|(line-1))+1]
}

func lap(position uint64) uint64 { return ^(position / ringCells) & wordLap }

func nextLine(position uint64) uint64 { return (position | (lineCells - 1)) + 1 }

// cellsFor returns the size of the record that holds n bytes itself.
func cellsFor(n int) uint64 { return uint64(8+n+cellSize-1) / cellSize }

// place returns where n bytes go in the bulk area when it is used up to cursor,
// and the cursor after them. A small payload is followed by a gap, or the reader's
// prefetcher would take the lines of the next from under the writer.
func place(cursor uint64, n int) (start, end uint64) {
	size := uint64(roundUp(n, line))
	if n <= maxAhead {
		size += gap
	}
	if room := bulkSize - cursor%bulkSize; room < size {
		cursor += room
	}
	return cursor % bulkSize, cursor + size
}
