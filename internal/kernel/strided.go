package kernel

import "unsafe"

// Rows is count blocks on each side, whose starts are a stride apart.
type Rows struct{ Block, Count, DstStride, SrcStride int }

// check panics unless both slices hold their last block.
func (r *Rows) check(dst, src []byte) {
	_, _ = dst[(r.Count-1)*r.DstStride+r.Block-1], src[(r.Count-1)*r.SrcStride+r.Block-1]
}

// CopyRows copies the blocks that start src to those that start dst. The two do not overlap.
func CopyRows(dst, src []byte, r Rows) {
	if r.Count == 0 || r.Block == 0 {
		return
	}
	r.check(dst, src)
	d, s := unsafe.Pointer(&dst[0]), unsafe.Pointer(&src[0])
	if r.Count >= denseCount && max(r.DstStride, r.SrcStride) <= vector/2 {
		done := copyDense(d, s, r)
		if r.Count -= done; r.Count == 0 {
			return
		}
		dst, src = dst[done*r.DstStride:], src[done*r.SrcStride:]
		d, s = unsafe.Pointer(&dst[0]), unsafe.Pointer(&src[0])
	}
	switch n := r.Block; {
	case r.Count == 1:
		Copy(dst, src[:n])
	case n == 8:
		copyExact[[8]byte](d, s, r)
	case n == 4:
		copyExact[[4]byte](d, s, r)
	case n == 16:
		copyExact[[16]byte](d, s, r)
	case n == 1:
		copyExact[[1]byte](d, s, r)
	case n < 4:
		copyEnds[[2]byte](d, s, r)
	case n < 8:
		copyEnds[[4]byte](d, s, r)
	case n < 16:
		copyEnds[[8]byte](d, s, r)
	case n <= 32:
		copyEnds[[16]byte](d, s, r)
	case n <= wideBlock && copyWide(d, s, r):
	default:
		for i := range r.Count {
			Copy(dst[i*r.DstStride:], src[i*r.SrcStride:][:n])
		}
	}
}

const (
	// wideBlock is the largest block for which a call of its own costs much.
	wideBlock = 8 << 10

	// denseCount is how many blocks repay the setting up of a shuffle.
	denseCount = 64
)

// A loop in Go already keeps the store unit busy with these small moves.
//
//go:norace
//go:nocheckptr
func copyExact[T any](d, s unsafe.Pointer, r Rows) {
	to, from, ds, ss := 0, 0, r.DstStride, r.SrcStride
	for range r.Count / 4 {
		d, s := unsafe.Add(d, to), unsafe.Add(s, from)
		*(*T)(d) = *(*T)(s)
		*(*T)(unsafe.Add(d, ds)) = *(*T)(unsafe.Add(s, ss))
		*(*T)(unsafe.Add(d, 2*ds)) = *(*T)(unsafe.Add(s, 2*ss))
		*(*T)(unsafe.Add(d, 3*ds)) = *(*T)(unsafe.Add(s, 3*ss))
		to, from = to+4*ds, from+4*ss
	}
	for range r.Count % 4 {
		*(*T)(unsafe.Add(d, to)) = *(*T)(unsafe.Add(s, from))
		to, from = to+ds, from+ss
	}
}

// copyEnds covers each block with two moves, which may overlap.
//
//go:norace
//go:nocheckptr
func copyEnds[T any](d, s unsafe.Pointer, r Rows) {
	last := r.Block - int(unsafe.Sizeof(*(*T)(d)))
	for i, to, from := 0, 0, 0; i < r.Count; i, to, from = i+1, to+r.DstStride, from+r.SrcStride {
		*(*T)(unsafe.Add(d, to)) = *(*T)(unsafe.Add(s, from))
		*(*T)(unsafe.Add(d, to+last)) = *(*T)(unsafe.Add(s, from+last))
	}
}

// ApplyRows is CopyRows that combines each block of src into that of dst.
func (c *Combiner) ApplyRows(dst, src []byte, r Rows) {
	if c.Op == Replace {
		CopyRows(dst, src, r)
		return
	}
	if whole := r.Block &^ (vector - 1); whole > 0 && r.Count > 1 && whole*r.Count <= chunk {
		r.check(dst, src)
		if c.applyVector(dst, dst, src, &Rows{whole, r.Count, r.DstStride, r.SrcStride}) {
			dst, src, r.Block = dst[whole:], src[whole:], r.Block-whole
		}
	}
	if r.Block > 0 && r.Block < vector && r.Count >= 4 {
		c.applyGathered(dst, src, r)
		return
	}
	for i := 0; i < r.Count && r.Block > 0; i++ {
		block := dst[i*r.DstStride:][:r.Block]
		c.Apply(block, block, src[i*r.SrcStride:])
	}
}

// applyGathered brings small blocks together, for the vector kernels.
func (c *Combiner) applyGathered(dst, src []byte, r Rows) {
	var a, b [2048]byte
	for i, most := 0, len(a)/r.Block; i < r.Count; i += most {
		count := min(most, r.Count-i)
		n, d := count*r.Block, dst[i*r.DstStride:]
		CopyRows(a[:], d, Rows{r.Block, count, r.Block, r.DstStride})
		CopyRows(b[:], src[i*r.SrcStride:], Rows{r.Block, count, r.Block, r.SrcStride})
		c.Apply(a[:n], a[:], b[:])
		CopyRows(d, a[:], Rows{r.Block, count, r.DstStride, r.Block})
	}
}
