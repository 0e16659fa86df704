package soak_test

import (
	"bytes"
	"cmp"
	"context"
	"math/rand/v2"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func (a *actor) slot(target int) *slot { return &a.slots[target][a.rng.IntN(2)] }

// place returns where n bytes go in a slot. Most go near its start, so that gets meet recent puts.
func place(rng *rand.Rand, n int) int { return upTo(rng, slotSize-n) }

// batch posts buf in parts and flushes. It is for the Worker, since another goroutine's flush could take the error.
func (a *actor) batch(s *slot, at int, buf []byte, post func(int, []byte) error) (err error) {
	for len(buf) > 0 && err == nil {
		n := min(len(buf), 1+len(buf)/16+upTo(a.rng, len(buf)))
		at, buf, err = at+n, buf[n:], post(s.base+at, buf[:n])
	}
	return cmp.Or(s.Flush(context.Background()), err)
}

func (a *actor) put(target int) error {
	s, data := a.slot(target), bytes.Clone(newText(a.rng, slotSize).bytes())
	at := place(a.rng, len(data))
	return s.write(at, len(data), func(shadow []byte) error {
		if copy(shadow, data); a.number == workerLane && a.rng.IntN(3) == 0 {
			return a.returned.take(data, a.batch(s, at, data, s.PostPut))
		}
		return a.returned.take(data, a.try(context.Background(), func(ctx context.Context) error { return s.Put(ctx, s.base+at, data) }))
	})
}

func (a *actor) get(target int) error {
	s, buf := a.slot(target), blank(upTo(a.rng, slotSize))
	at, err := place(a.rng, len(buf)), s.settle()
	if err != nil {
		return err
	}
	if a.number == workerLane && a.rng.IntN(3) == 0 {
		err = a.batch(s, at, buf, s.PostGet)
	} else {
		err = a.try(context.Background(), func(ctx context.Context) error { return s.Get(ctx, s.base+at, buf) })
	}
	if err == nil {
		same(buf, s.shadow[at:][:len(buf)], "%s: a get at %d, after %v", s.name, at, s.cause)
	}
	return a.returned.take(buf, err)
}

// shape is a strided or vector part of a slot. Its pieces count from at.
type shape struct {
	doorbell.Shape
	at, span int
	pieces   []doorbell.Piece
}

func newShape(rng *rand.Rand, s *slot, element int) (h shape) {
	block := element * (1 + upTo(rng, 2000/element))
	inner := doorbell.Level{Count: 1 + upTo(rng, 63), Stride: block + element*rng.IntN(8)}
	outer := doorbell.Level{Count: 1 + upTo(rng, 7), Stride: inner.Count*inner.Stride + element*rng.IntN(8)}
	h.span = outer.Count * outer.Stride
	h.at = place(rng, h.span) / element * element
	for i := range outer.Count * inner.Count {
		h.pieces = append(h.pieces, doorbell.Piece{Offset: i/inner.Count*outer.Stride + i%inner.Count*inner.Stride, Len: block})
	}
	if h.Shape = doorbell.Strided(s.base+h.at, block, inner, outer); rng.IntN(2) == 0 {
		return h
	}
	rng.Shuffle(len(h.pieces), func(i, j int) { h.pieces[i], h.pieces[j] = h.pieces[j], h.pieces[i] })
	var vector []doorbell.Piece
	for i := range h.pieces {
		p := &h.pieces[i]
		p.Len = rng.IntN(block/element+1) * element
		vector = append(vector, doorbell.Piece{Offset: s.base + h.at + p.Offset, Len: p.Len})
	}
	h.Shape = doorbell.Pieces(vector...)
	return h
}

// pair gives f each piece of mem, with its part of packed.
func (h *shape) pair(mem, packed []byte, f func(piece, part []byte)) {
	for _, p := range h.pieces {
		f(mem[p.Offset:][:p.Len], packed[:p.Len])
		packed = packed[p.Len:]
	}
}

func (a *actor) fill(h *shape) []byte {
	data := doorbell.AsBytes(make([]int64, (h.Size()+7)/8))[:h.Size()]
	copy(data, text{a.rng.IntN(starts), len(data)}.bytes())
	return data
}

func (a *actor) transfer(s *slot, t *dma.Transfer) error {
	if a.rng.IntN(2) == 0 {
		return a.await(context.Background(), s.Start(t))
	}
	return a.try(context.Background(), func(ctx context.Context) error { return s.Do(ctx, t) })
}

func (a *actor) putShape(target int) error {
	s := a.slot(target)
	h := newShape(a.rng, s, 1)
	data := a.fill(&h)
	return s.write(h.at, h.span, func(shadow []byte) error {
		h.pair(shadow, data, func(piece, part []byte) { copy(piece, part) })
		return a.returned.take(data, a.transfer(s, dma.Put(h.Shape, scattered(a.rng, data))))
	})
}

func (a *actor) getShape(target int) error {
	s := a.slot(target)
	if err := s.settle(); err != nil {
		return err
	}
	h := newShape(a.rng, s, 1)
	buf := blank(h.Size())
	err := a.transfer(s, dma.Get(h.Shape, scattered(a.rng, buf)))
	if err == nil {
		h.pair(s.shadow[h.at:], buf, func(piece, part []byte) { same(part, piece, "%s: a shaped get at %d, after %v", s.name, h.at, s.cause) })
	}
	return a.returned.take(buf, err)
}

func numbers(b []byte) []int64 { return Must(dma.Elements[int64](b)) }

func (a *actor) accumulate(target int) error {
	s := a.slot(target)
	h := newShape(a.rng, s, 8)
	data, scale := a.fill(&h), a.rng.Int64N(4)-1
	from := dma.ValuesOf(numbers(data))
	t, combine := dma.Add(h.Shape, from, scale), func(x, y int64) int64 { return x + scale*y }
	switch a.rng.IntN(4) {
	case 0:
		t, combine = dma.Max(h.Shape, from), func(x, y int64) int64 { return max(x, y) }
	case 1:
		t, combine = dma.Replace(h.Shape, from), func(_, y int64) int64 { return y }
	}
	return s.write(h.at, h.span, func(shadow []byte) error {
		h.pair(shadow, data, func(piece, part []byte) {
			into := numbers(piece)
			for i, y := range numbers(part) {
				into[i] = combine(into[i], y)
			}
		})
		return a.returned.take(data, a.transfer(s, t))
	})
}
