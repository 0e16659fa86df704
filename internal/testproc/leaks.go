package testproc

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"
)

// CheckLeaks fails the test if it ends with a goroutine, a descriptor or a shared
// mapping that it did not start with. Call it first.
func CheckLeaks(t testing.TB) {
	if Role() != "" {
		Parent()
	}
	goroutines, before := goleak.IgnoreCurrent(), holdings()
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		goleak.VerifyNone(t, goroutines)
		var leaked []string
		for range 100 {
			if leaked = slices.DeleteFunc(holdings(), func(s string) bool { return slices.Contains(before, s) }); len(leaked) == 0 {
				return
			}
			time.Sleep(10 * time.Millisecond)
		}
		t.Errorf("leaked:\n%s", strings.Join(leaked, "\n"))
	})
}

// holdings lists the process's sockets, memfds, devices and shared mappings.
func holdings() (held []string) {
	paths, _ := filepath.Glob("/proc/self/fd/*")
	for _, path := range paths {
		target, _ := os.Readlink(path)
		if strings.HasPrefix(target, "socket:") || strings.HasPrefix(target, "/memfd:") || strings.Contains(target, "infiniband") {
			held = append(held, path+" "+target)
		}
	}
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		if fields := strings.Fields(line); strings.HasSuffix(fields[1], "s") {
			held = append(held, strings.Join(fields, " "))
		}
	}
	return held
}
