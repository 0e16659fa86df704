package soak_test

import (
	"bytes"
	"context"
	"errors"
	"slices"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/tag"
)

// letter is a planned message. Its tag is the epoch and a class, and its Imm the start of its text.
type letter struct {
	text
	from, to int
	tag      uint64
}

const classes = 4

func (e *epoch) tagOf(class int) uint64 { return uint64(e.serial*classes + class) }

// exchangeTagged sends a round's messages and receives them in another order. A cancelled send or
// receive is made again, so each message must come exactly once.
func (e *epoch) exchangeTagged() (err error) {
	var due []letter
	var ends []func() error
	defer func() {
		for _, end := range ends {
			if err != nil {
				e.complain(err) // for the abort that ends the other sends
			}
			if sendErr := end(); err == nil {
				err = sendErr
			}
		}
	}()
	for range 1 + e.plan.IntN(6*len(e.members)) {
		l := letter{newText(e.plan, largest), e.pick(), e.pick(), e.tagOf(e.plan.IntN(classes))}
		if l.to == e.Rank() {
			due = append(due, l)
		}
		if l.from == e.Rank() {
			ends = append(ends, e.post(l))
		}
	}
	for len(due) > 0 {
		if due, err = e.receive(due); err != nil {
			return err
		}
	}
	return nil
}

// post starts a send, and returns what waits for its end.
func (e *epoch) post(l letter) (end func() error) {
	ctx, data := e.toward[l.to], bytes.Clone(l.bytes())
	to := tag.Envelope{To: e.at(l.to), Tag: l.tag, Imm: uint64(l.Start), Sync: e.rng.IntN(8) == 0}
	p := e.api.Tags(dataContext).Send(to, scattered(e.rng, data))
	if !e.rash(5) {
		return func() error { return e.returned.take(data, p.Wait(ctx)) }
	}
	err := e.returned.take(data, e.hurry(ctx, p.Wait))
	if errors.Is(err, errCancelled) {
		return e.post(l)
	}
	return func() error { return err }
}

// receive tries to take one of the messages that are due, and returns the rest.
func (e *epoch) receive(due []letter) ([]letter, error) {
	aim := due[e.rng.IntN(len(due))]
	ctx, m := e.toward[aim.from], tag.Match{From: e.at(aim.from), Tag: aim.tag, Ignore: e.rng.Uint64N(classes)}
	if e.rng.IntN(3) == 0 {
		ctx, m.From.Rank = e.anyone, tag.Any
	}
	fits := func(l letter) bool {
		return (l.tag^m.Tag)&^m.Ignore == 0 && (m.From.Rank == tag.Any || l.from == aim.from)
	}
	size := 0
	for _, l := range due {
		if fits(l) {
			size = max(size, l.Size)
		}
	}
	buf := make([]byte, size)
	status, err := e.match(ctx, m, scattered(e.rng, buf))
	if err == nil {
		i := slices.IndexFunc(due, func(l letter) bool { return fits(l) && l.from == status.From.Rank })
		if i < 0 || status != (tag.Status{From: e.at(due[i].from), Tag: due[i].tag, Imm: uint64(due[i].Start), Size: due[i].Size}) {
			// A sender that has heard of the epoch's end, or lost its connection, leaves gaps.
			Expect(i >= 0 && eventually(e.over), "lane %d: a receive of %+v took %+v, where these are due: %+v", e.number, m, status, due)
			return due, e.anyone.Err()
		}
		same(buf[:status.Size], due[i].bytes(), "a tagged message from %v", status.From)
		due = slices.Delete(due, i, i+1)
		e.count("tagged", 1)
	}
	if errors.Is(e.returned.take(buf, err), errCancelled) {
		err = ctx.Err()
	}
	return due, err
}

func (e *epoch) match(ctx context.Context, m tag.Match, into doorbell.Layout) (status tag.Status, err error) {
	tags := e.api.Tags(dataContext)
	if e.rng.IntN(4) > 0 {
		err = e.await(ctx, tags.Recv(m, into, &status))
		return status, err
	}
	var claimed tag.Claimed
	if err = e.await(ctx, tags.Claim(m, &claimed)); err != nil {
		return status, err
	}
	if err = e.await(ctx, tags.RecvClaimed(claimed, into)); errors.Is(err, doorbell.ErrRetracted) {
		err = errCancelled
	}
	return claimed.Status, err
}

// sweep takes the messages that recent epochs have left.
func (e *epoch) sweep() {
	for back := 1; back <= min(4, e.serial); back++ {
		m := tag.Match{From: e.at(tag.Any), Tag: e.tagOf(-back * classes), Ignore: classes - 1}
		for _, id := range []uint32{dataContext, readyContext, rallyContext} {
			tags := e.api.Tags(id)
			for claimed, ok := tags.TryClaim(m); ok; claimed, ok = tags.TryClaim(m) {
				buf := make([]byte, claimed.Size)
				if tags.RecvClaimed(claimed, doorbell.Bytes(buf)).Wait(context.Background()) == nil && id == dataContext {
					same(buf, text{int(claimed.Imm), len(buf)}.bytes(), "a late tagged message from %v", claimed.From)
				}
			}
		}
	}
}
