package kernel

import "unsafe"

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
