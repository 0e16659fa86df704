//go:build cgo

package efa_test

import (
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/efa"
	"github.com/doorbell/doorbell/hal/haltest"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// awaitHangUp polls both ends until b has heard of the end.
func awaitHangUp(a, b wire) {
	for out, start := make([]hal.Completion, 1), time.Now(); ; time.Sleep(20 * time.Microsecond) {
		if a.Poll(out); b.Poll(out) > 0 && out[0].Kind == hal.Broken {
			Says(out[0].Err, hal.ErrPeerLost, "the peer has ended the connection")
			return
		}
		Expect(time.Since(start) < testproc.Deadline, "the peer was not told")
	}
}

func TestTheHangUpIsRepeated(t *testing.T) {
	if !testproc.OnModel(t, "-timeout 20ms") {
		return
	}
	a, full, cutOff := openWire(t, 0, nil), openWire(t, 0, hal.Options{"receive_buffers": "8"}), openWire(t, 0, nil)
	connect(t, a, full, 0)
	connect(t, a, cutOff, 1)
	a.post(slices.Repeat([]hal.Descriptor{{Flags: hal.SignalRemote}}, 8)...)
	a.await(8)
	a.Disconnect(0)
	time.Sleep(20 * time.Millisecond)
	awaitHangUp(a, full)

	testproc.Order(t, "cut")
	a.Disconnect(1)
	time.Sleep(100 * time.Millisecond)
	testproc.Order(t, "heal")
	awaitHangUp(a, cutOff)
}

// Close waits only so long for the model, which a busy machine may not run in time.
func TestCloseTellsThePeer(t *testing.T) {
	if !testproc.OnModel(t, "") {
		return
	}
	a, device := openWire(t, 0, nil), Must(efa.OpenBare(0, nil))
	defer device.Close()
	for conn, told := hal.Conn(0), 0; told < 3; conn++ {
		Expect(conn < 30, "%d of %d peers were told", told, conn)
		b := wire{Must(device.NewPort(hal.NewBell())), device}
		connect(t, a, b, conn)
		OK(b.Close())
		time.Sleep(5 * time.Millisecond)
		if out := make([]hal.Completion, 1); a.Poll(out) > 0 && out[0].Kind == hal.Broken {
			told++
		}
	}
}

func TestStalledPeersLeaveRoom(t *testing.T) {
	if !testproc.OnModel(t, "-devices 2 -timeout 1h") {
		return
	}
	const stalled = 200 // a large instance's ranks
	a, far, near := openWire(t, 0, nil), openWire(t, 1, nil), openWire(t, 0, nil)
	connect(t, a, near, stalled)
	testproc.Order(t, "cut", "efa_1")
	local, remote := a.expose(t, 8), Must(a.device.Import(t.Context(), far.expose(t, 8).Key))
	for conn := range hal.Conn(stalled) {
		connect(t, a, far, conn)
		for _, d := range []hal.Descriptor{{Conn: conn}, {Op: hal.OpGet, Conn: conn, Data: local.Bytes, Region: local, Remote: remote}} {
			Expect(a.Post(slices.Repeat([]hal.Descriptor{d}, 300)) > 0, "peer %d got no room", conn)
		}
	}
	for range 300 {
		a.post(hal.Descriptor{Conn: stalled, Flags: hal.SignalRemote, Data: []byte("through")})
		OK(a.await(1)[0].Err)
		Expect(string(near.await(1)[0].Data) == "through", "the message is wrong")
	}
}

func TestFileDescriptorsRunOut(t *testing.T) {
	if !testproc.OnModel(t, "") {
		return
	}
	w := openWire(t, 0, nil)
	var limit unix.Rlimit
	OK(unix.Getrlimit(unix.RLIMIT_NOFILE, &limit))
	OK(unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 64, Max: limit.Max}))
	last := 0
	for fd, err := unix.Dup(0); err == nil; fd, err = unix.Dup(0) {
		last = fd
	}
	OK(unix.Close(last))
	unanswered, _ := haltest.Loop()
	err := w.Connect(t.Context(), 0, unanswered)
	OK(unix.Setrlimit(unix.RLIMIT_NOFILE, &limit))
	Says(err, unix.EMFILE, "efa_0")
}
