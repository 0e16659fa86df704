package doorbell_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/queue"
)

// scribble writes over this process's rings, as a stray pointer would, and returns how many there are.
func scribble(rng *rand.Rand, writes int) (found int) {
	memory := Must(os.OpenFile("/proc/self/mem", os.O_WRONLY, 0))
	defer memory.Close()
	for line := range strings.Lines(string(Must(os.ReadFile("/proc/self/maps")))) {
		var start, end int64
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err != nil || !strings.Contains(line, "doorbell-rings") {
			continue
		}
		found++
		ring := (end - start) / 4
		for range writes {
			// Small bytes make likely records, which get further than random ones.
			junk := Pattern(1+rng.IntN(512), rng.Int())
			for i := 0; rng.IntN(2) == 0 && i < len(junk); i++ {
				junk[i] &= 3
			}
			_, _ = memory.WriteAt(junk, start+rng.Int64N(4)*ring+rng.Int64N(40<<10)) // the link may have ended
		}
	}
	return found
}

func TestScribblingPeerCannotCrashUs(t *testing.T) {
	t.Setenv("DOORBELL_BACKEND", "shm")
	Processes(t, 2, func(r *Rank) {
		const size = 100_000
		guarded := make([]byte, 3*size)
		keys := Must(r.Allgather(r.Ctx, Must(Must(r.Register(guarded[size:2*size], doorbell.ReadWrite)).Key())))
		remote, win := Must(r.Import(r.Ctx, keys[1-r.Rank()])), Must(r.NewWindow(r.Ctx, 8))
		q, rng := Must(r.NewQueue("q", queue.Config{SlotSize: size})), rand.New(rand.NewPCG(1, 1))
		Must(win.FetchAdd(r.Ctx, 0, 0, 0))
		r.Sync()
		rings, failures := 0, 0
		for round := 0; Must(win.FetchAdd(r.Ctx, 0, 0, 0)) == 0; round++ {
			ctx, cancel := context.WithTimeout(r.Ctx, 10*time.Millisecond)
			s, err := r.OpenQueue(ctx, 1-r.Rank(), "q")
			for i := 0; err == nil && i < 20; i++ {
				data := Pattern(rng.IntN(1<<rng.IntN(17)), i)
				if r.Rank() == 1 {
					rings += scribble(rng, 2)
				}
				q.TryRecv(nil)
				remote.StartGet(0, make([]byte, len(data)))
				if err = s.Send(ctx, data); err == nil {
					err = remote.Put(ctx, 0, data)
				}
			}
			if cancel(); err != nil {
				failures++
			}
			if r.Rank() == 1 && round == 200 {
				Expect(rings > 0 && failures > 0, "scribbling on %d rings caused %d failures", rings, failures)
				Must(win.FetchAdd(r.Ctx, 0, 0, 1))
			}
		}
		Expect(strings.Trim(string(guarded[:size])+string(guarded[2*size:]), "\x00") == "", "memory outside the region has changed")
	})
}
