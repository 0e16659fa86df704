package soak_test

import (
	"context"
	"errors"
	"slices"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/tag"
)

// The ways that a stroke takes.
const (
	byTag = iota
	byQueue
	byEvent
	ways
)

// stroke is a small message from one side of a rally to the other.
type stroke struct {
	text
	side, way int
	at        int // in the sender's slot, if it goes by event
}

// rally is what two members send each other, in the order in which both go through it.
type rally struct {
	*epoch
	strokes     []stroke
	puts        [2][]byte // by side, all that goes by event
	other, area int
	event       either.Event
	theirs      events.EventID
}

// script alternates ping-pongs with streams, each by one way or by all.
func (r *rally) script() {
	for range 2 + r.plan.IntN(4) {
		side, way, most := r.plan.IntN(2), r.plan.IntN(ways+1), []int{8, 64, 256, 2048}[r.plan.IntN(4)]
		n, turns := 4+upTo(r.plan, 4*r.Run), r.plan.IntN(2)
		if turns == 1 {
			n = 4 + n/4
		}
		for i := range n {
			s := stroke{text: newText(r.plan, most), side: (side + i*turns) % 2, way: way}
			if way == ways {
				s.way = r.plan.IntN(ways)
			}
			switch s.way {
			case byQueue:
				s.Size = min(s.Size, r.slotSize)
			case byEvent:
				s.at = len(r.puts[s.side])
				s.Size = min(s.Size, slotSize-s.at)
				r.puts[s.side] = append(r.puts[s.side], s.bytes()...)
			}
			r.strokes = append(r.strokes, s)
		}
	}
}

// playRally pairs the members off. Each pair's link then changes between having one message under way and having many.
func (e *epoch) playRally() error {
	r := &rally{epoch: e, area: e.plan.IntN(2)}
	r.script()
	order := e.plan.Perm(len(e.members))
	seat := slices.Index(order, e.group.Rank())
	if seat^1 == len(order) {
		return nil
	}
	r.other, r.event = e.members[order[seat^1]], Must(e.api.NewEvent(1))
	defer r.event.Close()
	theirs, err := e.ready(delivery{to: r.other, from: r.other}, uint64(r.event.ID()))
	if err != nil {
		return err
	}
	r.theirs = events.EventID(theirs)
	side := seat % 2
	return e.counted("rally", e.slots[r.other][r.area].write(0, len(r.puts[side]), func(shadow []byte) (err error) {
		copy(shadow, r.puts[side])
		for i := 0; i < len(r.strokes) && err == nil; i++ {
			if r.strokes[i].side == side {
				err = r.hit(i)
			} else {
				err = r.meet(i)
			}
		}
		return err
	}))
}

func (r *rally) hit(i int) (err error) {
	ctx, s := r.toward[r.other], r.strokes[i]
	data := slices.Clone(s.bytes())
	switch s.way {
	case byTag:
		tags := r.api.Tags(rallyContext)
		if err = doorbell.ErrFull; r.rng.IntN(2) == 0 {
			err = tags.Inject(tag.Envelope{To: r.at(r.other), Tag: r.tagOf(i % classes)}, data)
		}
		if errors.Is(err, doorbell.ErrFull) {
			err = tags.SendPlain(ctx, r.other, r.tagOf(i%classes), data)
		}
	case byQueue:
		err = r.senders[r.other].Send(ctx, data)
	case byEvent:
		slot := &r.slots[r.other][r.area]
		err = slot.PutEvent(context.Background(), slot.base+s.at, data, r.theirs)
	}
	return r.returned.take(data, err)
}

// meet takes whatever comes next by a stroke's way, which must be that stroke.
func (r *rally) meet(i int) (err error) {
	s := r.strokes[i]
	got := blank(s.Size)
	switch s.way {
	case byTag:
		return r.meetTagged(i, got)
	case byQueue:
		err = r.insist(r.anyone, func(ctx context.Context) error {
			m, err := r.queue.Recv(ctx, got)
			if err == nil {
				got = m.Data
			}
			return err
		})
	case byEvent:
		err, got = r.insist(r.anyone, r.event.Wait), r.written(r.other, r.area)[s.at:][:s.Size]
		r.event.Rearm(1)
	}
	if err == nil {
		same(got, s.bytes(), "lane %d: stroke %d of a rally with rank %d, %+v", r.number, i, r.other, s)
	}
	return err
}

// meetTagged receives by the stroke's own tag, or by all tags of the epoch.
func (r *rally) meetTagged(i int, buf []byte) error {
	s, tags := r.strokes[i], r.api.Tags(rallyContext)
	got, want := tag.Status{}, tag.Status{From: r.at(r.other), Tag: r.tagOf(i % classes), Size: s.Size}
	err := r.insist(r.toward[r.other], func(ctx context.Context) (err error) {
		if r.rng.IntN(3) == 0 {
			return tags.Recv(tag.Match{From: want.From, Tag: want.Tag, Ignore: classes - 1}, doorbell.Bytes(buf), &got).Wait(ctx)
		}
		got, err = tags.RecvPlain(ctx, r.other, want.Tag, buf)
		return err
	})
	if errors.Is(err, doorbell.ErrTruncated) || err == nil && (got != want || !slices.Equal(buf, s.bytes())) {
		// A connection that fails leaves a gap.
		Expect(r.Resets && eventually(r.over), "lane %d: stroke %d of a rally came as %+v with %.16x, not %+v with %.16x", r.number, i, got, buf, want, s.bytes())
		return r.anyone.Err()
	}
	return err
}
