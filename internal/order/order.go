// Package order holds the memory-ordering operations that processes sharing
// memory need and sync/atomic lacks or overcharges for. Acquire loads are
// sync/atomic's own.
package order

import (
	"sync"

	"golang.org/x/sys/unix"
)

// Commands of membarrier(2).
const (
	globalExpedited         = 1 << 1
	registerGlobalExpedited = 1 << 2
)

// Register signs this process up for other processes' calls to FenceOthers and
// reports whether it can take part. FenceOthers skips a process that cannot,
// so that process and its peers must use Fence instead.
var Register = sync.OnceValue(func() bool {
	return membarrier(registerGlobalExpedited) && membarrier(globalExpedited)
})

// FenceOthers acts as a Fence in the caller and in every running thread of
// every registered process. A rare event, such as going to sleep, uses it to
// spare a frequent one the fence.
func FenceOthers() {
	Fence()
	membarrier(globalExpedited)
}

func membarrier(cmd uintptr) bool {
	_, _, errno := unix.Syscall(unix.SYS_MEMBARRIER, cmd, 0, 0)
	return errno == 0
}

// Pause tells the CPU that the caller is spinning, which leaves the line being
// watched to its writer for a moment.
func Pause()

// PrefetchWrite starts to fetch the line of p, for writing.
//
//go:noescape
func PrefetchWrite(p *uint64)

// PrefetchLines starts to fetch the lines of b, which starts on one and is not empty.
//
//go:noescape
func PrefetchLines(b []byte, write bool)
