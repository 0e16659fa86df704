package kernel

import "unsafe"

// copyDense does none: NEON has no masked store.
func copyDense(_, _ unsafe.Pointer, _ Rows) int { return 0 }

// copyWide copies blocks of over 32 bytes.
func copyWide(d, s unsafe.Pointer, r Rows) bool {
	for i, most := 0, chunk/r.Block; i < r.Count; i += most {
		rowsNEON(unsafe.Add(d, i*r.DstStride), unsafe.Add(s, i*r.SrcStride), r.Block, min(most, r.Count-i), r.DstStride, r.SrcStride)
	}
	return true
}

//go:noescape
func rowsNEON(dst, src unsafe.Pointer, block, count, dstStride, srcStride int)
