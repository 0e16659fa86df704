package kernel

import "golang.org/x/sys/cpu"

// applyVector is Apply on blocks of whole vectors; a has the strides of dst. It reports
// false if this CPU has no kernel for c.
func (c *Combiner) applyVector(dst, a, b []byte, rows *Rows) bool {
	var factors [2][16]byte
	return cpu.ARM64.HasASIMD && combineNEON(c.kernel(&factors), &dst[0], &a[0], &b[0], rows, &factors)
}

//go:noescape
func combineNEON(kernel int, dst, a, b *byte, rows *Rows, factors *[2][16]byte) bool
