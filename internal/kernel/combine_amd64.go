package kernel

import "golang.org/x/sys/cpu"

var (
	hasAVX512 = cpu.X86.HasAVX512F && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512BW
	hasAVX2   = cpu.X86.HasAVX2
)

// applyVector is Apply on blocks of whole vectors; a has the strides of dst. It reports
// false if this CPU has no kernel for c.
func (c *Combiner) applyVector(dst, a, b []byte, rows *Rows) bool {
	var factors [2][16]byte
	if hasAVX512 {
		return combineAVX512(c.kernel(&factors), &dst[0], &a[0], &b[0], rows, &factors)
	}
	return hasAVX2 && combineAVX2(c.kernel(&factors), &dst[0], &a[0], &b[0], rows, &factors)
}

//go:noescape
func combineAVX512(kernel int, dst, a, b *byte, rows *Rows, factors *[2][16]byte) bool

//go:noescape
func combineAVX2(kernel int, dst, a, b *byte, rows *Rows, factors *[2][16]byte) bool
