//go:build !race

package kernel

func move(dst, src []byte) { copy(dst, src) }
