// Package memlock judges the limit on locked memory, which every NIC's buffers count against.
package memlock

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// limit returns the bytes that this process may lock, unless there is no limit for it.
func limit() (bytes uint64, limited bool) {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur >= 1<<40 {
		return 0, false
	}
	// Some sites set it to the size of the memory.
	var host unix.Sysinfo_t
	if unix.Sysinfo(&host) == nil && limit.Cur/uint64(host.Unit) >= uint64(host.Totalram) { //nolint:unconvert // it has 32 bits on some systems
		return 0, false
	}
	// CAP_IPC_LOCK lifts it, but not within a user namespace, so the kernel is asked. No page is touched.
	mem, err := unix.Mmap(-1, 0, int(limit.Cur)+1<<16, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE|unix.MAP_LOCKED)
	if err == nil {
		_ = unix.Munmap(mem) // it cannot fail on what Mmap returned
	}
	return limit.Cur, err != nil
}

// Findings reports a limit below what a device needs to start, or below what a program may want of it.
func Findings(needs, wants uint64) []hal.Finding {
	limit, limited := limit()
	if !limited || limit >= max(needs, wants) {
		return nil
	}
	effect := "which bounds the buffers, windows and regions that the device can use"
	if limit < needs {
		effect = fmt.Sprintf("and the device's buffers alone take %d KiB", needs>>10)
	}
	return []hal.Finding{{
		Code: "memlock", Fatal: limit < needs, Cause: fmt.Sprintf("the limit on locked memory (ulimit -l) is %d KiB, %s", limit>>10, effect),
		Advice: "sudo prlimit --memlock=unlimited --pid $$  # or LimitMEMLOCK in systemd",
	}}
}

// Unbounded is what a program may want of an RDMA device: any window can be registered.
const Unbounded = 1 << 40
