package soak_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/queue"
)

func (e *epoch) queueName() string { return fmt.Sprint("epoch ", e.serial) }

func (e *epoch) createQueue() {
	e.slotSize = 16 << (4 * e.plan.IntN(5))
	e.queue = Must(e.api.NewQueue(e.queueName(), queue.Config{SlotSize: e.slotSize, Slots: 1 + upTo(e.plan, 15)}))
}

func (e *epoch) openQueues() error {
	for _, rank := range e.members {
		s, err := e.api.OpenQueue(e.toward[rank], e.at(rank), e.queueName())
		if err != nil {
			return err
		}
		e.senders[rank] = s
	}
	return nil
}

// fillQueue has all members send to one. Each message must come once, and in its sender's order.
func (e *epoch) fillQueue() error {
	var due [ranks][]text
	owner, total := e.pick(), 0
	for _, rank := range e.members {
		for n := e.plan.IntN(12); n > 0 && rank != owner; n-- {
			due[rank], total = append(due[rank], newText(e.plan, e.slotSize)), total+1
		}
	}
	for mine := due[e.Rank()]; len(mine) > 0; {
		data := bytes.Clone(mine[0].bytes())
		err := e.try(e.toward[owner], func(ctx context.Context) error { return e.senders[owner].Send(ctx, data) })
		if e.returned.take(data, err) == nil {
			mine = mine[1:]
		} else if !errors.Is(err, errCancelled) {
			return err
		}
	}
	for owner == e.Rank() && total > 0 {
		var m queue.Message
		buf := make([]byte, upTo(e.rng, e.slotSize))
		err := e.try(e.anyone, func(ctx context.Context) (err error) {
			m, err = e.queue.Recv(ctx, buf)
			return err
		})
		if err == nil {
			from := m.From().Rank
			Expect(len(due[from]) > 0 && m.From() == e.at(from), "lane %d: a queue has a message too many from %v", e.number, m.From())
			same(m.Data, due[from][0].bytes(), "a queue's message from %v", m.From())
			due[from], total = due[from][1:], total-1
			e.count("queued", 1)
		}
		if e.returned.take(buf, err) != nil && !errors.Is(err, errCancelled) {
			return err
		}
	}
	return nil
}
