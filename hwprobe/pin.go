package hwprobe

import (
	"bytes"
	"context"
	"errors"
	"os"
	"runtime"
	"strconv"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
)

// pin gives this rank up to want cores of its own, if its kernel has one for every rank
// that works: those below busy. Containers with different host names share a kernel's cores.
func pin(ctx context.Context, job *doorbell.Job, busy, want int) error {
	kernel, _ := os.ReadFile("/proc/sys/kernel/random/boot_id") // without it, all ranks count as sharing
	kernels, err := job.Allgather(ctx, kernel)
	if err != nil || job.Rank() >= busy {
		return err
	}
	var rank, ranks int
	for i, other := range kernels[:busy] {
		if i == job.Rank() {
			rank = ranks
		}
		if bytes.Equal(other, kernel) {
			ranks++
		}
	}
	var allowed, mine unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil {
		return os.NewSyscallError("sched_getaffinity", err)
	}
	share := min(want, allowed.Count()/ranks)
	if share == 0 {
		return nil
	}
	for cpu, seen := 0, 0; cpu < 8*int(unsafe.Sizeof(allowed)); cpu++ {
		if allowed.IsSet(cpu) {
			if seen/share == rank {
				mine.Set(cpu)
			}
			seen++
		}
	}
	runtime.GOMAXPROCS(share)

	// Affinity is per thread. A second pass catches threads that began during the first.
	for range 2 {
		threads, err := os.ReadDir("/proc/self/task")
		if err != nil {
			return err
		}
		for _, thread := range threads {
			id, _ := strconv.Atoi(thread.Name())
			if err := unix.SchedSetaffinity(id, &mine); err != nil && !errors.Is(err, unix.ESRCH) {
				return os.NewSyscallError("sched_setaffinity", err)
			}
		}
	}
	return nil
}
