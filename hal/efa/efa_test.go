//go:build cgo

package efa_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"runtime"
	"strings"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/efa"
	"github.com/doorbell/doorbell/hal/haltest"
	"github.com/doorbell/doorbell/internal/ibv"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// A model that is not lenient sends no event that was not asked for, so a lost wake-up shows.
func TestConformance(t *testing.T) {
	flags := []string{"-lenient=false -rnr 2", "65 -lenient=false -generation write", "65 -lenient=false -generation read", "65 -events=false -generation send"}
	if testproc.OnModel(t, flags[:Scale(4, 1)]...) {
		haltest.Run(t, Must(hal.Lookup("efa")), nil)
	}
}

// wire is a port that package soft does not wrap, on a device of its own.
type wire struct {
	hal.Port
	device hal.Device
}

func openWire(t *testing.T, index int, options hal.Options) wire {
	d := Must(efa.OpenBare(index, options))
	w := wire{Must(d.NewPort(hal.NewBell())), d}
	t.Cleanup(func() { OK(errors.Join(w.Close(), d.Close())) })
	return w
}

func connect(t *testing.T, a, b wire, conn hal.Conn) {
	near, far := haltest.Loop()
	connected := make(chan error)
	go func() { connected <- a.Connect(t.Context(), conn, near) }()
	OK(errors.Join(b.Connect(t.Context(), conn, far), <-connected))
}

func (w wire) post(batch ...hal.Descriptor) {
	Expect(w.Post(batch) == len(batch), "a descriptor was refused")
}

// await returns the next n completions.
func (w wire) await(n int) (got []hal.Completion) {
	for out, start := make([]hal.Completion, 1), time.Now(); len(got) < n; {
		if w.Poll(out) > 0 {
			out[0].Data = bytes.Clone(out[0].Data)
			got = append(got, out[0])
		} else {
			Expect(time.Since(start) < testproc.Deadline, "%d of %d completions came: %+v", len(got), n, got)
			time.Sleep(20 * time.Microsecond)
		}
	}
	return got
}

// expose registers memory until the end of the test.
func (w wire) expose(t *testing.T, size int) *hal.Region {
	r := Must(w.device.Register(make([]byte, size), hal.ReadWrite))
	t.Cleanup(func() { OK(w.device.Deregister(r)) })
	return r
}

func TestPeersShareAQueuePairAndAnAddressHandle(t *testing.T) {
	if !testproc.OnModel(t, "-generation send -devices 2") {
		return
	}
	hub := openWire(t, 0, nil)
	for first := hal.Conn(0); first < 300; first += 100 { // more connections than the device has queue pairs
		peer := openWire(t, 1, nil)
		for more := range hal.Conn(100) {
			connect(t, hub, peer, first+more)
		}
		peer.post(hal.Descriptor{Conn: first + 99})
		Expect(hub.await(1)[0].Conn == first+99, "a message came on another connection")
	}
	qp, _, handles := efa.Inspect(hub.Port)
	Expect(qp == 0 && handles == 1, "its queue pair is number %d, and it has %d address handles", qp, handles)
}

// watchDoorbells has the CPU count this thread's writes to the model's send doorbells, which lie from 2^40 in its file.
func watchDoorbells(t *testing.T) (rings func() uint64) {
	var counters []*os.File
	for line := range strings.Lines(string(Must(os.ReadFile("/proc/self/maps")))) {
		var start, end, offset uint64
		var access string
		if Must(fmt.Sscanf(line, "%x-%x %s %x", &start, &end, &access, &offset)); strings.Contains(line, "memfd:efa") && offset >= 1<<40 {
			for ; start < end; start += uint64(os.Getpagesize()) {
				const onWrite = 2
				attr := unix.PerfEventAttr{Type: unix.PERF_TYPE_BREAKPOINT, Bp_type: onWrite, Ext1: start, Ext2: 4, Bits: unix.PerfBitExcludeKernel | unix.PerfBitExcludeHv}
				attr.Size = uint32(unsafe.Sizeof(attr))
				fd, err := unix.PerfEventOpen(&attr, 0, -1, -1, unix.PERF_FLAG_FD_CLOEXEC)
				Expect(err == nil, "watching a doorbell: %v", err)
				counters = append(counters, os.NewFile(uintptr(fd), "watchpoint"))
				t.Cleanup(func() { _ = counters[0].Close(); counters = counters[1:] })
			}
		}
	}
	return func() (sum uint64) {
		for _, c := range counters {
			var n uint64
			Must(c.Read(unsafe.Slice((*byte)(unsafe.Pointer(&n)), 8)))
			sum += n
		}
		return sum
	}
}

// On a device that limits its batches, which the model does not, libefa rings once for each run of that length.
func TestABatchIsOneCallAndOneDoorbell(t *testing.T) {
	if os.Getenv("EFASIM") == "" {
		Root(t) // for the watchpoints
	}
	if !testproc.OnModel(t, "-generation read", "65") {
		return
	}
	runtime.LockOSThread()
	a, b := openWire(t, 0, nil), openWire(t, 0, nil)
	connect(t, a, b, 0)
	connect(t, a, b, 1)
	local, remote, rings := a.expose(t, 64), Must(a.device.Import(t.Context(), b.expose(t, 64).Key)), watchDoorbells(t)
	for _, c := range []struct {
		ops   []hal.Op
		rings uint64
	}{{[]hal.Op{hal.OpSend}, 1}, {[]hal.Op{hal.OpGet}, 1}, {[]hal.Op{hal.OpSend, hal.OpGet, hal.OpGet}, 2}} { // the last has both queue pairs
		var batch []hal.Descriptor
		for i := range ibv.Batch {
			batch = append(batch, hal.Descriptor{Op: c.ops[i%len(c.ops)], Conn: hal.Conn(i % 2), Flags: hal.SignalRemote, Data: local.Bytes, Region: local, Remote: remote})
		}
		_, calls, _ := efa.Inspect(a.Port)
		before := rings()
		a.post(batch...)
		_, after, _ := efa.Inspect(a.Port)
		Expect(after-calls == 1 && rings()-before == c.rings, "a batch of %v made %d calls and rang %d times", c.ops, after-calls, rings()-before)
		a.await(len(batch))
	}
}

// journal returns the lines of the model's log, which OnModel's flags have put on its own /dev.
func journal() []string { return strings.Split(string(Must(os.ReadFile("/dev/journal"))), "\n") }

func TestRegisteredDataIsNotCopied(t *testing.T) {
	if !testproc.OnModel(t, "65 -log /dev/journal") {
		return
	}
	Run(t, 2, func(r *Rank) {
		const size = 3 << 20
		mine, all := r.Expose("registered", size)
		if r.Rank() == 0 {
			copy(mine, Pattern(size, 1))
			for _, n := range []int{10_000, size} {
				OK(errors.Join(all[1].Put(r.Ctx, 0, mine[:n]), all[1].Get(r.Ctx, 0, mine[:n])))
			}
			moved := map[string]int{}
			for _, line := range journal() {
				var op string
				var qp, n int
				var at uint64
				if _, err := fmt.Sscanf(line, "%s qp %d bytes %d at %v", &op, &qp, &n, &at); err == nil && at-ibv.Address(mine) < size {
					moved[op] += n
				}
			}
			Expect(moved["write"] == size+10_000 && moved["read"] == size+10_000, "the device itself moved %v of the user's bytes", moved)
		}
		r.Sync()
		Expect(bytes.Equal(mine, Pattern(size, 1)), "the data is wrong")
	}, doorbell.WithBackend("efa"))
}
