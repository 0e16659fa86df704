package ibv

// #include "shim.h"
import "C"

import (
	"encoding/binary"
	"math/rand/v2"
	"slices"
)

// receive is a buffer of the receive queue.
type receive struct {
	id    uint64 // its index, and above that how often it has been returned
	bytes []byte
	lkey  uint32
	own   Arena // once it has been replaced
}

const turn = 1 << 16

// blank starts each buffer that no message has reached.
var blank = rand.Uint64()

// Share creates a receive queue for that many buffers, for all the queue pairs from NewQP.
func (q *Queues) Share(count int) (errno error) {
	depth := min(2*count, q.context.Attr.MaxReceives) // a buffer that Replace gives up may keep its place
	attr := C.struct_db_srq_init_attr{attr: C.struct_db_srq_attr{max_wr: C.uint32_t(depth), max_sge: 1}}
	if q.srq, errno = C.db_create_srq(q.context.pd, &attr); q.srq == nil {
		return explain(failed("ibv_create_srq", errno))
	}
	return nil
}

// Stock makes and posts the buffers of the receive queue. The top bits of their ids are 0.
func (q *Queues) Stock(count, size int) (err error) {
	if q.inbox, err = q.context.NewArena(count*size, LocalWrite); err != nil {
		return err
	}
	q.receives = make([]receive, count)
	for i := range count {
		q.receives[i] = receive{id: uint64(i), bytes: q.inbox.Bytes[i*size:][:size], lkey: q.inbox.LKey}
		q.Return(uint64(i))
	}
	for err == nil && len(q.spent) > 0 {
		_, err = q.Poll(0)
	}
	return err
}

func (q *Queues) receive(id uint64) *receive { return &q.receives[id%turn] }

// Buffer returns the memory of a receive. Once that has completed, Lend it or Return it.
func (q *Queues) Buffer(id uint64) []byte { return q.receive(id).bytes }

// Lend keeps a buffer until TakeBack.
func (q *Queues) Lend(id uint64) { q.lent = append(q.lent, id) }

// Return has a Poll post a buffer again.
func (q *Queues) Return(id uint64) {
	r := q.receive(id)
	binary.NativeEndian.PutUint64(r.bytes, blank)
	r.id += turn
	q.spent = append(q.spent, r.id)
}

// TakeBack returns all that were lent.
func (q *Queues) TakeBack() {
	for _, id := range q.lent {
		q.Return(id)
	}
	q.lent = q.lent[:0]
}

// Stocked reports whether the device has all the buffers.
func (q *Queues) Stocked() bool { return len(q.lent)+len(q.spent) == 0 }

// Begun returns the receives that a message has reached, and that have not been returned.
func (q *Queues) Begun() (ids []uint64) {
	for i := range q.receives {
		if r := &q.receives[i]; binary.NativeEndian.Uint64(r.bytes) != blank {
			ids = append(ids, r.id)
		}
	}
	return ids
}

// Replace gives up a receive, unless it has completed, and returns another in its place. That has
// other memory, since a queue pair may yet write to the first. If there is none, Begun still lists the first.
func (q *Queues) Replace(id uint64) {
	if q.Stale(id) || slices.Contains(q.lent, id) {
		return
	}
	r := q.receive(id)
	if fresh, err := q.context.NewArena(len(r.bytes), LocalWrite); err == nil {
		_ = r.own.Close() // it fails only if the device has gone
		r.own, r.bytes, r.lkey = fresh, fresh.Bytes, fresh.LKey
		q.Return(id)
	}
}

// Stale reports whether a receive has been returned or given up.
func (q *Queues) Stale(id uint64) bool { return q.receive(id).id != id }
