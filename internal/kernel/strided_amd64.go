package kernel

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

var hasShuffle = cpu.X86.HasAVX512VBMI && cpu.X86.HasAVX512VBMI2

// copyDense copies blocks of which a vector holds several, with one masked store for them all.
// It returns how many it did: none if this CPU cannot, or if they overlap.
func copyDense(d, s unsafe.Pointer, r Rows) int {
	if !hasAVX512 || !hasShuffle || min(r.DstStride, r.SrcStride) < r.Block {
		return 0
	}
	// A vector that reaches into a page that is not there takes over 100 ns, even with those bytes masked.
	atPageEnd := func(p unsafe.Pointer, stride int) bool {
		return (uintptr(p)+uintptr((r.Count-1)*stride))%4096 > 4096-vector
	}
	if atPageEnd(d, r.DstStride) || atPageEnd(s, r.SrcStride) {
		r.Count -= min(r.Count, vector/min(r.DstStride, r.SrcStride))
	}
	each := vector / max(r.DstStride, r.SrcStride)
	masks := func(blocks int) (dst, src uint64) {
		for i := range blocks {
			dst, src = dst|(1<<r.Block-1)<<(i*r.DstStride), src|(1<<r.Block-1)<<(i*r.SrcStride)
		}
		return dst, src
	}
	for done := 0; done < r.Count; {
		each = min(each, r.Count-done)
		to, from := masks(each)
		steps := min((r.Count-done)/each, chunk/vector)
		shuffleAVX512(unsafe.Add(d, done*r.DstStride), unsafe.Add(s, done*r.SrcStride), to, from, steps, each*r.DstStride, each*r.SrcStride)
		done += steps * each
	}
	return r.Count
}

//go:noescape
func shuffleAVX512(dst, src unsafe.Pointer, dstMask, srcMask uint64, steps, dstStep, srcStep int)

// copyWide copies blocks of over 32 bytes. It reports false if this CPU has no kernel for them.
func copyWide(d, s unsafe.Pointer, r Rows) bool {
	for i, most := 0, chunk/r.Block; hasAVX2 && i < r.Count; i += most {
		to, from, count := unsafe.Add(d, i*r.DstStride), unsafe.Add(s, i*r.SrcStride), min(most, r.Count-i)
		if hasAVX512 && r.Block >= 64 {
			rowsAVX512(to, from, r.Block, count, r.DstStride, r.SrcStride)
		} else {
			rowsAVX2(to, from, r.Block, count, r.DstStride, r.SrcStride)
		}
	}
	return hasAVX2
}

//go:noescape
func rowsAVX512(dst, src unsafe.Pointer, block, count, dstStride, srcStride int)

//go:noescape
func rowsAVX2(dst, src unsafe.Pointer, block, count, dstStride, srcStride int)
