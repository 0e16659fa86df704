//go:build race

package kernel

import "unsafe"

// move hides the copy from the race detector. A responder's write to a user's
// memory is ordered by way of another process, which the detector cannot
// follow, so it would report races in correct programs.
func move(dst, src []byte) {
	memmove(unsafe.Pointer(unsafe.SliceData(dst)), unsafe.Pointer(unsafe.SliceData(src)), uintptr(min(len(dst), len(src))))
}

//go:linkname memmove runtime.memmove
//go:noescape
func memmove(to, from unsafe.Pointer, n uintptr)
