package tag_test

import (
	"bytes"
	"context"
	"flag"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/tag"
)

var seed = flag.Uint64("seed", 1, "of the random steps")

// Every rank draws the same steps and keeps the same model, and does its own part of each
// step. Rank 0 receives. The model is two plain lists, searched from the front.
type model struct {
	*Rank
	rng        *rand.Rand
	unexpected []*sent
	waiting    []*awaited
	sends      []*sent
}

type sent struct {
	context uint32
	status  tag.Status // its Imm also seeds its data
	sync    bool
	pending either.Pending
}

type awaited struct {
	context uint32
	match   tag.Match
	kind    string
	buf     []byte
	status  tag.Status
	claimed tag.Claimed
	pending either.Pending
}

func (a *awaited) fits(s *sent) bool {
	return a.context == s.context && (a.match.Tag^s.status.Tag)&^a.match.Ignore == 0 &&
		(a.match.From.Rank == tag.Any || a.match.From == s.status.From)
}

// meet is a message that follows all that a rank has sent to another.
func (m *model) meet(from, to int) {
	tags := m.API.Tags(99)
	if m.Job.Rank() == from {
		OK(tags.Send(tag.Envelope{To: m.At(to)}, doorbell.Layout{}).Wait(m.Ctx))
	}
	if m.Job.Rank() == to {
		OK(tags.Recv(tag.Match{From: m.At(from)}, doorbell.Layout{}, nil).Wait(m.Ctx))
	}
}

func (m *model) tag() uint64 { return m.rng.Uint64N(3)<<62 | m.rng.Uint64N(3) }

func (m *model) send() {
	from, size := m.rng.IntN(m.Size()), []int{0, 8, 8, 30, 1000, 9000, 70_000}[m.rng.IntN(7)]
	s := &sent{context: m.rng.Uint32N(2), status: tag.Status{From: m.At(from), Tag: m.tag(), Imm: m.rng.Uint64() * m.rng.Uint64N(3), Size: size}, sync: m.rng.IntN(4) == 0}
	m.meet(0, from)
	if m.Job.Rank() == from {
		to := tag.Envelope{To: m.At(0), Tag: s.status.Tag, Imm: s.status.Imm, Sync: s.sync}
		s.pending = m.API.Tags(s.context).Send(to, doorbell.Bytes(Pattern(size, int(s.status.Imm))))
	}
	m.meet(from, 0)
	m.sends = append(m.sends, s)
	if i := slices.IndexFunc(m.waiting, func(a *awaited) bool { return a.kind != "probe" && a.fits(s) }); i >= 0 {
		m.matched(m.waiting[i], s)
		m.waiting = slices.Delete(m.waiting, i, i+1)
		return
	}
	m.unexpected = append(m.unexpected, s)
	m.waiting = slices.DeleteFunc(m.waiting, func(a *awaited) bool {
		if a.fits(s) {
			m.matched(a, s)
		}
		return a.fits(s)
	})
}

// matched checks that a has got s.
func (m *model) matched(a *awaited, s *sent) {
	if m.Job.Rank() != 0 {
		return
	}
	var err error
	if a.pending != nil {
		err = a.pending.Wait(m.Ctx)
	}
	if a.kind == "claim" || a.kind == "try claim" {
		OK(err)
		a.status, err = a.claimed.Status, m.API.Tags(a.context).RecvClaimed(a.claimed, doorbell.Bytes(a.buf)).Wait(m.Ctx)
	}
	Expect(a.status == s.status, "a %s of %+v got %+v, not %+v", a.kind, a.match, a.status, s.status)
	if a.kind == "probe" || a.kind == "try probe" {
		OK(err)
		return
	}
	if s.status.Size > len(a.buf) {
		Is(err, doorbell.ErrTruncated)
	} else {
		OK(err)
	}
	want := append(Pattern(s.status.Size, int(s.status.Imm)), make([]byte, len(a.buf))...)
	Expect(bytes.Equal(a.buf, want[:len(a.buf)]), "the data of %+v is wrong", s.status)
}

func (m *model) await(kind string, context uint32, match tag.Match) {
	a := &awaited{context: context, match: match, kind: kind, buf: make([]byte, []int{4, 70_000, 70_001}[m.rng.IntN(3)])}
	i := slices.IndexFunc(m.unexpected, a.fits)
	if tags, found := m.API.Tags(context), i >= 0; m.Job.Rank() == 0 {
		switch kind {
		case "receive":
			a.pending = tags.Recv(match, doorbell.Bytes(a.buf), &a.status)
		case "probe":
			a.pending = tags.Probe(match, &a.status)
		case "claim":
			a.pending = tags.Claim(match, &a.claimed)
		case "try probe":
			a.status, found = tags.TryProbe(match)
		default:
			a.claimed, found = tags.TryClaim(match)
		}
		Expect(found == (i >= 0), "a %s of %+v found a message: %v", kind, match, found)
	}
	if i >= 0 {
		if m.matched(a, m.unexpected[i]); kind != "probe" && kind != "try probe" {
			m.unexpected = slices.Delete(m.unexpected, i, i+1)
		}
	} else if kind != "try probe" && kind != "try claim" {
		m.waiting = append(m.waiting, a)
	}
}

func (m *model) cancelReceive(i int) {
	if a := m.waiting[i]; m.Job.Rank() == 0 {
		a.pending.Cancel()
		Is(a.pending.Wait(m.Ctx), context.Canceled)
	}
	m.waiting = slices.Delete(m.waiting, i, i+1)
}

// cancelSend takes a synchronous send, which must still be waiting for its match.
func (m *model) cancelSend(i int) {
	s := m.unexpected[i]
	if m.meet(0, s.status.From.Rank); s.pending != nil {
		s.pending.Cancel()
		Is(s.pending.Wait(m.Ctx), context.Canceled)
		s.pending = nil
	}
	m.meet(s.status.From.Rank, 0)
	m.unexpected = slices.Delete(m.unexpected, i, i+1)
}

func TestMatchingAgainstAModel(t *testing.T) {
	Both(t, 3, func(r *Rank) {
		m := &model{Rank: r, rng: rand.New(rand.NewPCG(*seed, 0))}
		for step := range Scale(1500, 300) {
			// Each list grows deep in turn.
			switch choice := m.rng.IntN(20); {
			case choice < 3+step/150%2*11:
				m.send()
			case choice == 18 && len(m.waiting) > 0:
				m.cancelReceive(m.rng.IntN(len(m.waiting)))
			case choice == 19 && len(m.unexpected) > 0:
				if i := m.rng.IntN(len(m.unexpected)); m.unexpected[i].sync {
					m.cancelSend(i)
				}
			default:
				ignore := []uint64{0, 0, 0, 1, 2, 3, 1 << 63, 3 << 62, 1<<64 - 1}[m.rng.IntN(9)]
				kind := []string{"receive", "receive", "receive", "probe", "claim", "try probe", "try claim"}[m.rng.IntN(7)]
				m.await(kind, m.rng.Uint32N(2), tag.Match{From: r.At(m.rng.IntN(4) - 1), Tag: m.tag(), Ignore: ignore})
			}
		}
		for len(m.waiting) > 0 {
			m.cancelReceive(0)
		}
		for len(m.unexpected) > 0 {
			m.await("receive", m.unexpected[0].context, tag.Match{From: r.At(tag.Any), Ignore: 1<<64 - 1})
		}
		for _, s := range m.sends {
			if s.pending != nil {
				OK(s.pending.Wait(r.Ctx))
			}
		}
		r.Sync()
	})
}
