//go:build cgo && rdma

// These tests need two hosts, and each cuts the second off. The test of rig/softroce
// runs them in its guests, one to a boot.

package verbs_test

import (
	"bytes"
	"context"
	"errors"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/queue"
)

// cutOff has ranks 0 and 2 on the first host, and 1 and 3 on the second, which calls cut.
func cutOff(t *testing.T, cut func(r *Rank)) {
	t.Setenv("DOORBELL_BACKEND", "verbs")
	t.Setenv("DOORBELL_PEER_TIMEOUT", "15s")
	Run(t, 4, func(r *Rank) {
		const size = 8 << 20
		mine, all := r.Expose("window", size)
		q, neighbour := Must(r.NewQueue("q", queue.Config{})), Must(r.OpenQueue(r.Ctx, r.Rank()^2, "q"))
		OK(all[1].Put(r.Ctx, 0, []byte{1}))
		switch r.Sync(); r.Rank() {
		case 1:
			time.Sleep(time.Second)
			cut(r)
			return
		case 3:
			<-Must(r.PeerContext(1)).Done()
			return
		case 0:
			stream(r, all[1].Put, size)
		case 2:
			cancelAll(r, all[1].Get, size)
		}

		// Traffic between the ranks that are left goes on.
		OK(all[r.Rank()^2].Put(r.Ctx, 0, Pattern(100_000, 1)))
		OK(neighbour.Send(r.Ctx, nil))
		Must(q.Recv(r.Ctx, nil))
		Expect(bytes.HasPrefix(mine, Pattern(100_000, 1)), "the neighbour's put is wrong")
		Is(r.Barrier(r.Ctx), doorbell.ErrPeerLost)
	})
}

type transfer func(ctx context.Context, offset int, buf []byte) error

// stream expects the NIC to give up well before the heartbeat does.
func stream(r *Rank, put transfer, size int) {
	for data := make([]byte, size); ; {
		if err := put(r.Ctx, 0, data); err != nil {
			Is(err, doorbell.ErrPeerLost)
			Expect(strings.Contains(err.Error(), "rank 1") && strings.Contains(err.Error(), "no answer for 5.6s"), "the error is %q", err)
			return
		}
	}
}

// cancelAll keeps cancelling gets, until one stalls and has its buffer taken back by force.
func cancelAll(r *Rank, get transfer, size int) {
	buf := make([]byte, size)
	for err := error(nil); !errors.Is(err, doorbell.ErrPeerLost); {
		ctx, cancel := context.WithTimeout(r.Ctx, 20*time.Millisecond)
		start := time.Now()
		err = get(ctx, 0, buf)
		cancel()
		Expect(time.Since(start) < 1800*time.Millisecond, "a cancelled get waited %v for the NIC to give up", time.Since(start))
		OK(r.Ctx.Err())
	}
}

func TestLinkGoesDown(t *testing.T) {
	cutOff(t, func(r *Rank) {
		// This connection is within the host and idle, so only the port's event can end it.
		idle := Must(r.OpenQueue(r.Ctx, 3, "q"))
		OK(exec.Command("ip", "link", "set", "eth0", "down").Run())
		time.Sleep(4 * time.Second)
		err := idle.Send(r.Ctx, nil)
		Expect(errors.Is(err, doorbell.ErrPeerLost) && strings.Contains(err.Error(), "port 1 is down"), "the error is %v", err)
	})
}

func TestHostDies(t *testing.T) {
	cutOff(t, func(*Rank) {
		OK(os.WriteFile("/run/rig/status", []byte("0"), 0o644))
		OK(os.WriteFile("/proc/sysrq-trigger", []byte("b"), 0))
	})
}
