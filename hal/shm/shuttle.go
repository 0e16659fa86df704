package shm

import (
	"fmt"
	"sync/atomic"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/kernel"
	"github.com/doorbell/doorbell/internal/order"
	"github.com/doorbell/doorbell/internal/spin"
)

// A message in a ring moves its cache line twice: to the writer, and back to the reader. So beside
// its two rings a lane has a shuttle, one line that the ends write by turns. Reading a message there
// brings the line, and the turn to write. A prompt answer thus takes one move, and half the time.
//
// The shuttle's word is that of a record. Above the length it counts the trips, and says which position
// of the sender's ring the message comes before. The record at that position has wordBehind set.
const (
	tripBit     = 16
	tripMask    = 3 << tripBit
	positionBit = 18
	placeMask   = (2*ringCells-1)<<positionBit | tripMask
	shuttleMask = 1<<(tripBit-lengthBit) - 1 // of the length
)

// shuttleLine is the shared memory.
type shuttleLine struct {
	word    uint64
	payload [linePayload]byte
}

// shuttle is one end's view of that.
type shuttle struct {
	line *shuttleLine
	next uint64 // the count of the next trip, at tripBit
	here bool   // that trip is this end's to make
	left bool   // it has been sent off since the last poll
	rest spin.Rest

	message [linePayload]byte // lent in place of the line, which an answer overwrites
}

// stamp returns the bits that mark the next trip, before that position of a ring.
func (s *shuttle) stamp(position uint64) uint64 {
	return (position<<positionBit | s.next&tripMask) & placeMask
}

// ready reports whether it has brought a message that is due, with the ring read up to that position.
func (s *shuttle) ready(position uint64) bool {
	return atomic.LoadUint64(&s.line.word)&placeMask == s.stamp(position)
}

// read lends the message that is ready.
func (s *shuttle) read(c *hal.Completion, conn hal.Conn) error {
	word := atomic.LoadUint64(&s.line.word)
	size := word >> lengthBit & shuttleMask
	if size > linePayload {
		return fmt.Errorf("%w: its shuttle holds the record %#x", hal.ErrProtocol, word)
	}
	s.message, s.next, s.here = s.line.payload, s.next+1<<tripBit, true
	c.Kind, c.Conn, c.Imm, c.Data, c.Err = hal.Message, conn, uint32(word>>32), s.message[:size:size], nil
	if word&wordEvent != 0 {
		c.Kind, c.Value = hal.Event, 1
	}
	return nil
}

// takes reports whether a message of n bytes should go by the shuttle. It must be the first
// of a run, and the last run must have had no second, since a change of lines would hold a stream up.
func (s *shuttle) takes(w *writer, n int) bool {
	return !w.packing && s.here && w.cells == w.afterFirst && n <= linePayload
}

// write sends a message that it takes, ahead of w's next.
//
//go:norace
func (s *shuttle) write(w *writer, word uint64, header, data []byte) {
	n := len(header) + len(data)
	if len(data) == 8 && n == 8 {
		kernel.Word(s.line.payload[:], data)
	} else if n > 0 {
		kernel.Copy(s.line.payload[copy(s.line.payload[:], header):], data)
	}
	order.StoreRelease(&s.line.word, word|uint64(n)<<lengthBit|s.stamp(w.cells))
	s.next, s.here, s.left = s.next+1<<tripBit, false, true
	w.behind, w.eager = wordBehind, eagerPolls
}
