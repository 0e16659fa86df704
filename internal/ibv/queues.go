package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"math/bits"
	"sync/atomic"
	"unsafe"
)

// Batch is the most requests, receives or completions that one call takes.
const Batch = C.DB_BATCH

// Queues is a completion queue with its channel, and buffers to receive into.
// One goroutine uses it at a time.
type Queues struct {
	context *Context
	channel *C.struct_db_comp_channel
	cq      *C.struct_db_cq
	events  *watcher

	// Receives go to a shared queue, or on SRD to a queue pair.
	srq         *C.struct_db_srq
	receiver    *C.struct_db_qp
	inbox       Arena
	receives    []receive
	lent, spent []uint64 // the ids of those that the caller has, and of those to be posted again

	// Calls counts the calls into C that posted.
	Calls int

	// The C side takes these only for the length of a call.
	io *buffers
}

// buffers holds no pointers, so cgo has nothing to check.
type buffers struct {
	requests    [Batch]C.struct_db_request
	receives    [Batch]C.struct_db_receive
	completions [Batch]C.struct_db_wc
	requested   int
}

// vector spreads the queues' interrupts over the cores.
var vector atomic.Int32

// NewQueues creates the completion queue. After an Arm, the next completion calls wake on a
// goroutine. If wake is nil, the queue can only be polled.
func (c *Context) NewQueues(completions int, wake func()) (_ *Queues, err error) {
	q := &Queues{context: c, io: new(buffers)}
	defer func() {
		if err != nil {
			err = errors.Join(explain(err), q.Close())
		}
	}()
	var errno error
	if wake != nil {
		if q.channel, errno = C.db_create_comp_channel(c.context); q.channel == nil {
			return nil, failed("ibv_create_comp_channel", errno)
		}
	}
	if q.cq, errno = C.db_create_cq(c.context, C.int(min(completions, c.Attr.MaxCompletions)), nil, q.channel, C.int(vector.Add(1))%max(1, c.context.num_comp_vectors)); q.cq == nil {
		return nil, failed("ibv_create_cq", errno)
	}
	if channel := q.channel; channel != nil {
		q.events, err = watch(channel.fd, func() bool {
			if C.db_take_event(channel) != 0 {
				return false
			}
			wake()
			return true
		})
	}
	if err != nil {
		return nil, err
	}
	return q, nil
}

// Close destroys the queues. The caller has destroyed their queue pairs.
func (q *Queues) Close() error {
	var errs []error
	if q.events != nil {
		q.events.stop()
	}
	if q.srq != nil {
		errs = append(errs, check("ibv_destroy_srq", C.db_destroy_srq(q.srq)))
	}
	if q.cq != nil {
		errs = append(errs, check("ibv_destroy_cq", C.db_destroy_cq(q.cq)))
	}
	if q.channel != nil {
		errs = append(errs, check("ibv_destroy_comp_channel", C.db_destroy_comp_channel(q.channel)))
	}
	for i := range q.receives {
		errs = append(errs, q.receives[i].own.Close())
	}
	return errors.Join(append(errs, q.inbox.Close())...)
}

// Reserve makes the completion queue hold at least n.
func (q *Queues) Reserve(n int) error {
	limit := q.context.Attr.MaxCompletions
	if n > limit {
		return fmt.Errorf("that many connections need %d completion entries, and the device has %d", n, limit)
	}
	if n <= int(q.cq.cqe) {
		return nil
	}
	if err := check("ibv_resize_cq", C.db_resize_cq(q.cq, C.int(min(limit, max(n, 2*int(q.cq.cqe)))))); err != nil {
		return fmt.Errorf("a completion queue of %d entries cannot grow; raise DOORBELL_CONNECTIONS: %w", q.cq.cqe, explain(err))
	}
	return nil
}

// Arm asks for one call of wake. Poll once more after it.
func (q *Queues) Arm() error { return check("ibv_req_notify_cq", C.db_arm(q.cq)) }

// Opcodes and flags of a Request.
const (
	Write       = C.DB_WR_RDMA_WRITE
	WriteImm    = C.DB_WR_RDMA_WRITE_WITH_IMM
	SendImm     = C.DB_WR_SEND_WITH_IMM
	Read        = C.DB_WR_RDMA_READ
	CompareSwap = C.DB_WR_ATOMIC_CMP_AND_SWP
	FetchAdd    = C.DB_WR_ATOMIC_FETCH_AND_ADD

	Signaled = C.DB_SEND_SIGNALED
	Inline   = C.DB_SEND_INLINE
)

// Request is a work request.
type Request struct {
	ID               uint64
	Opcode, Flags    uint16
	Imm              uint32
	Local            []byte
	LKey, RKey       uint32
	Remote           uint64
	Operand, Compare uint64
	To               *Peer // on SRD
}

// Room returns how many more requests the next Post can take.
func (q *Queues) Room() int { return Batch - q.io.requested }

// Add adds r to the next Post. The caller keeps r.Local in place until then, or,
// if it is not inline, until it has completed.
func (q *Queues) Add(qp *QP, r *Request) {
	q.io.requests[q.io.requested] = C.struct_db_request{
		qp: integer(qp.qp), id: C.uint64_t(r.ID), local: segment(r.Local, r.LKey),
		remote_addr: C.uint64_t(r.Remote), operand: C.uint64_t(r.Operand), compare: C.uint64_t(r.Compare),
		rkey: C.uint32_t(r.RKey), imm: C.uint32_t(r.Imm), opcode: C.uint16_t(r.Opcode), flags: C.uint16_t(r.Flags),
	}
	if added := &q.io.requests[q.io.requested]; r.To != nil {
		added.qp, added.ah, added.remote_qpn, added.remote_qkey = integer(qp.extended), C.uintptr_t(uintptr(unsafe.Pointer(r.To.Handle.ah))), C.uint32_t(r.To.QP), C.uint32_t(r.To.QKey)
	}
	q.io.requested++
}

func integer[T any](p *T) C.uintptr_t { return C.uintptr_t(uintptr(unsafe.Pointer(p))) }

func segment(b []byte, lkey uint32) C.struct_db_sge {
	return C.struct_db_sge{addr: C.uint64_t(Address(b)), length: C.uint32_t(len(b)), lkey: C.uint32_t(lkey)}
}

// Post posts what was added, in one call. For each queue pair that refused any,
// it calls refused with the ID of one of its requests; on SRD, of each.
func (q *Queues) Post(refused func(id uint64, err error)) {
	io := q.io
	if io.requested == 0 {
		return
	}
	q.Calls++
	if q.receiver != nil {
		C.db_post_srd(&io.requests[0], C.int(io.requested))
	} else {
		C.db_post(&io.requests[0], C.int(io.requested))
	}
	posted := io.requests[:io.requested]
	io.requested = 0
	for i := range posted {
		if posted[i].error != 0 {
			refused(uint64(posted[i].id), check("ibv_post_send", posted[i].error))
		}
	}
}

// Completion is a work completion. If its status is not Success, only its ID and QP count.
type Completion C.struct_db_wc

// Poll posts a batch of the buffers that were returned, and lends up to room completions, in one call.
func (q *Queues) Poll(room int) ([]Completion, error) {
	io := q.io
	posted := min(len(q.spent), Batch)
	for i, id := range q.spent[len(q.spent)-posted:] {
		r := q.receive(id)
		io.receives[i] = C.struct_db_receive{id: C.uint64_t(id), buffer: segment(r.bytes, r.lkey)}
	}
	n := C.db_poll(integer(q.cq), &io.completions[0], C.int(room), integer(q.srq), integer(q.receiver), &io.receives[0], C.int(posted))
	if q.spent = q.spent[:len(q.spent)-posted]; n < 0 {
		return nil, check("polling the completion queue", n)
	}
	return unsafe.Slice((*Completion)(&io.completions[0]), n), nil
}

// Status is how a work request ended.
type Status int

// The statuses that call for something other than an error message.
const (
	Success       Status = C.DB_WC_SUCCESS
	Flushed       Status = C.DB_WC_WR_FLUSH_ERR
	AccessDenied  Status = C.DB_WC_REM_ACCESS_ERR
	RetryExceeded Status = C.DB_WC_RETRY_EXC_ERR
)

func (s Status) String() string { return C.GoString(C.db_wc_status_str(C.int(s))) }

// ID returns that of the request or the receive.
func (c *Completion) ID() uint64 { return uint64(c.wr_id) }

// QP returns the number of the local queue pair.
func (c *Completion) QP() uint32 { return uint32(c.qp_num) }

// Status returns how it ended, and the vendor's code for that.
func (c *Completion) Status() (Status, uint32) { return Status(c.status), uint32(c.vendor_err) }

// Arrival describes a receive: a message of n bytes, or a write. Both carry an immediate value.
func (c *Completion) Arrival() (n int, imm uint32, write bool) {
	return int(c.byte_len), bits.ReverseBytes32(uint32(c.imm_data)), c.opcode == C.DB_WC_RECV_RDMA_WITH_IMM
}
