package testjob

import (
	"math/rand/v2"

	"github.com/doorbell/doorbell/internal/layout"
)

// LayoutSpan is the memory that a random layout needs.
const LayoutSpan = 200_000

// RandomShape returns a shape of whole elements of that size within LayoutSpan, and
// each of its bytes' offsets as plain loops give them. Some overlap themselves.
func RandomShape(rng *rand.Rand, element int) (layout.Shape, []int) {
	if rng.IntN(3) == 0 {
		pieces, offsets := randomPieces(rng, element)
		return layout.Pieces(pieces...), offsets
	}
	offset, block := rng.IntN(8)*element, rng.IntN(1+1<<rng.IntN(12))*element
	offsets, span, levels := sequence(nil, offset, block), block, []layout.Level{}
	for range rng.IntN(layout.MaxLevels + 1) {
		// Most levels step over those below them, and some fall between their blocks.
		l := layout.Level{Count: min(1, rng.IntN(30)) + rng.IntN(1<<rng.IntN(10)), Stride: span + rng.IntN(3)*rng.IntN(40)*element}
		if rng.IntN(12) == 0 {
			l.Stride = rng.IntN(span/element+1) * element
		}
		if offset+span+l.Count*l.Stride > LayoutSpan || l.Count*len(offsets) > LayoutSpan {
			continue
		}
		var next []int
		for i := range l.Count {
			for _, at := range offsets {
				next = append(next, at+i*l.Stride)
			}
		}
		offsets, span, levels = next, span+max(l.Count-1, 0)*l.Stride, append(levels, l)
	}
	return layout.Strided(offset, block, levels...), offsets
}

func randomPieces(rng *rand.Rand, element int) (pieces []layout.Piece, offsets []int) {
	for at, most, left := 0, 1+1<<rng.IntN(15), rng.IntN(1<<rng.IntN(9)); left > 0; left-- {
		p := layout.Piece{Offset: max(0, at+(rng.IntN(200)-1)*element), Len: rng.IntN(most) * element}
		if at = p.Offset + p.Len; at > LayoutSpan {
			break
		}
		pieces = append(pieces, p)
	}
	if rng.IntN(2) == 0 {
		rng.Shuffle(len(pieces), func(i, j int) { pieces[i], pieces[j] = pieces[j], pieces[i] })
	}
	for _, p := range pieces {
		offsets = sequence(offsets, p.Offset, p.Len)
	}
	return pieces, offsets
}

func sequence(offsets []int, first, n int) []int {
	for i := range n {
		offsets = append(offsets, first+i)
	}
	return offsets
}

// RandomLayout is RandomShape in mem, or a list of slices of it.
func RandomLayout(rng *rand.Rand, mem []byte, element int) (layout.Layout, []int) {
	if rng.IntN(4) > 0 {
		shape, offsets := RandomShape(rng, element)
		return shape.In(mem), offsets
	}
	pieces, offsets := randomPieces(rng, element)
	var list [][]byte
	for _, p := range pieces {
		list = append(list, mem[p.Offset:][:p.Len])
	}
	return layout.List(list...), offsets
}
