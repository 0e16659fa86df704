package kernel

import (
	"testing"

	"golang.org/x/sys/cpu"
)

func TestEveryKernelThisCPUHas(t *testing.T) {
	for _, n := range []int{block, 3 * block, chunk} {
		agrees(t, streamBlocks, 0, 5, n)
		if cpu.X86.HasAVX2 {
			agrees(t, streamAVX2, 0, 5, n)
		}
	}
}
