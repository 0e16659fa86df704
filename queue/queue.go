// Package queue has named queues of fixed-size slots, which any endpoint of the
// job can send to. Each sender's messages arrive in order, and a full queue
// slows its own senders and nothing else.
//
// [Queue] and [Sender] are safe from any goroutine. [WorkerQueue] and
// [WorkerSender] belong to a Worker's owner. Programs get all four from package
// doorbell.
package queue

import (
	"context"
	"fmt"
	"iter"
	"strconv"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// MaxName bounds a queue's name, in bytes.
const MaxName = 120

// Config sizes a queue. Memory is taken as messages need it.
type Config struct {
	// SlotSize is the largest message, in bytes, up to 1 GiB. Zero means 4 KiB.
	SlotSize int

	// Slots is how many messages each sender can have waiting. Zero means as many
	// as fill 4 MiB, but from 2 to 1,024.
	Slots int
}

// Message is what a queue delivers.
type Message struct {
	Data []byte
	From events.Endpoint
}

// id is also how errors name the queue.
func id(name string) (string, error) {
	if name == "" || len(name) > MaxName {
		return "", fmt.Errorf("%w: a queue name of %d bytes; it takes 1 to %d", hal.ErrInvalid, len(name), MaxName)
	}
	return "queue " + strconv.Quote(name), nil
}

// WorkerQueue is the receiving end of a queue, on a Worker.
type WorkerQueue struct {
	worker  *events.Worker
	waiting fifo.Queue[*am.Message]
	lent    *am.Message
	takers  fifo.List[*taker]
	free    fifo.Free[taker]
	channel *am.Channel
	id      string
	err     error // set once closed
}

// NewOnWorker creates a queue. Programs call doorbell.Worker.NewQueue.
func NewOnWorker(mux *am.Mux, name string, config Config) (*WorkerQueue, error) {
	id, err := id(name)
	if err != nil {
		return nil, err
	}
	if config.SlotSize == 0 {
		config.SlotSize = 4 << 10
	}
	if config.Slots == 0 {
		config.Slots = min(max(4<<20/config.SlotSize, 2), 1024)
	}
	q := &WorkerQueue{worker: mux.Worker(), id: id}
	q.worker.Enter()
	defer q.worker.Leave()
	if q.channel, err = mux.Handle(id, config.SlotSize, config.Slots, q.arrive); err != nil {
		return nil, fmt.Errorf("%s: %w", id, err)
	}
	return q, nil
}

func (q *WorkerQueue) arrive(m *am.Message) {
	if e := q.takers.Front(); e != nil {
		e.Value.give(m)
	} else {
		q.waiting.Push(m)
	}
}

// Len returns how many messages had arrived, and not been taken, at the last Advance.
func (q *WorkerQueue) Len() int { return q.waiting.Len() }

// TryRecv takes the next message that has arrived. It makes no progress; poll
// with Advance. The data is lent, and keeps its slot, until the next receive.
func (q *WorkerQueue) TryRecv() (Message, bool) {
	q.worker.Enter()
	if q.lent != nil {
		q.lent.Release()
		q.lent = nil
	}
	q.worker.Leave()
	if q.waiting.Len() == 0 {
		return Message{}, false
	}
	m := q.waiting.Pop()
	q.lent = m
	return Message{m.Data, m.Origin()}, true
}

// Recv is TryRecv that advances the Worker until there is a message.
func (q *WorkerQueue) Recv(ctx context.Context) (Message, error) {
	for {
		if m, ok := q.TryRecv(); ok {
			return m, nil
		}
		if err := q.drained(); err != nil {
			return Message{}, err
		}
		if err := q.worker.Until(ctx, q.settled); err != nil {
			return Message{}, err
		}
	}
}

func (q *WorkerQueue) settled() bool { return q.waiting.Len() > 0 || q.drained() != nil }

// drained returns why an empty queue will stay so.
func (q *WorkerQueue) drained() error {
	if q.err != nil {
		return q.err
	}
	return q.worker.Starved()
}

// All yields each message as Recv does, and last the error that ended them.
func (q *WorkerQueue) All(ctx context.Context) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		for {
			if m, err := q.Recv(ctx); !yield(m, err) || err != nil {
				return
			}
		}
	}
}

// StartRecv has the next message copied to into, which the queue owns until r is
// done. The memory of into.Data is reused if it is large enough.
func (q *WorkerQueue) StartRecv(into *Message, r *events.Request) error {
	if into == nil || r == nil {
		return errNoMessage
	}
	return q.take(into, nil, r)
}

var errNoMessage = fmt.Errorf("%w: a receive needs a message to fill, and a request", hal.ErrInvalid)

// take waits for a message, to copy it to into or to hand it over in held.
func (q *WorkerQueue) take(into *Message, held **am.Message, r *events.Request) error {
	if q.err != nil {
		return q.err
	}
	q.worker.Enter()
	defer q.worker.Leave()
	t := q.free.Get()
	if t == nil {
		t = &taker{queue: q}
		t.place.Value = t
	}
	if err := events.Begin(q.worker, r, t); err != nil {
		return err
	}
	if t.into, t.held, t.request = into, held, r; q.waiting.Len() > 0 {
		t.give(q.waiting.Pop())
	} else {
		q.takers.Push(&t.place)
		events.AwaitAnyPeer(r)
	}
	return nil
}

// Close drops the messages that are waiting, and fails receivers and senders
// with hal.ErrClosed. The name is free again.
func (q *WorkerQueue) Close() error {
	q.worker.Enter()
	defer q.worker.Leave()
	if q.err == nil {
		q.err = fmt.Errorf("%s: %w", q.id, hal.ErrClosed)
		q.channel.Close()
		q.waiting, q.lent = fifo.Queue[*am.Message]{}, nil
		for q.takers.Front() != nil {
			q.takers.Front().Value.finish(q.err)
		}
	}
	return nil
}

// taker is a receive that waits for a message. It gets one only as it ends, so
// cancelling it loses none.
type taker struct {
	queue   *WorkerQueue
	into    *Message
	held    **am.Message
	request *events.Request
	place   fifo.Elem[*taker]
}

func (t *taker) give(m *am.Message) {
	if t.into != nil {
		t.into.take(m)
	} else {
		*t.held = m
	}
	t.finish(nil)
}

// take copies from and releases it.
func (m *Message) take(from *am.Message) {
	m.Data, m.From = append(m.Data[:0], from.Data...), from.Origin()
	from.Release()
}

func (t *taker) Cancel() { t.finish(hal.ErrCanceled) }

func (t *taker) finish(err error) {
	r := t.request
	t.into, t.held, t.request = nil, nil, nil
	t.place.Remove()
	t.queue.free.Put(t)
	events.Finish(r, err)
}
