//go:build cgo

package efa_test

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/efa"
	"github.com/doorbell/doorbell/hal/haltest"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// Case E1, whether or not the device gives up in time.
func TestAllDataIsDropped(t *testing.T) {
	if testproc.OnModel(t, "-cut -timeout 200ms", "-cut -timeout 1h") {
		Run(t, 2, func(r *Rank) {
			if r.Rank() == 0 {
				Says(r.Barrier(r.Ctx), doorbell.ErrPeerLost, "efa_0, to fe80::", "security group", "allow all traffic to and from that group itself")
			} else {
				<-Must(r.PeerContext(0)).Done()
			}
		}, doorbell.WithBackend("efa"), doorbell.WithPeerTimeout(3*time.Second))
	}
}

// Case E2.
func TestVerbsIsRefusedAndEFAChosen(t *testing.T) {
	if testproc.OnModel(t, "") {
		Says(Err(doorbell.Join(t.Context(), doorbell.WithBackend("verbs"))), doorbell.ErrUnusable, "efa_0 is an EFA device", "needs the efa backend")
		Run(t, 2, func(r *Rank) {
			Expect(Must(r.Route(1-r.Rank())).Backend == "efa", "the route is %+v", Must(r.Route(1-r.Rank())))
			r.Sync()
		}, doorbell.WithBackend("tcp,efa"))
	}
}

// Case E3, for packets to the one that restarts and for those from it.
func TestLatePacketsAfterARestart(t *testing.T) {
	if !testproc.OnModel(t, "-timeout 1h", "65 -timeout 1h") {
		return
	}
	survivor, device := openWire(t, 0, nil), Must(efa.OpenBare(0, nil))
	defer device.Close()
	old := wire{Must(device.NewPort(hal.NewBell())), device}
	connect(t, survivor, old, 0)
	before, _, _ := efa.Inspect(old.Port)
	testproc.Order(t, "cut")
	late := slices.Repeat([]hal.Descriptor{{Data: []byte("late")}}, 20)
	survivor.post(late...)
	old.post(late...)
	testproc.Order(t, "cut") // which returns when the model has taken them
	OK(efa.Crash(old.Port))
	survivor.Disconnect(0)

	restarted := openWire(t, 0, nil)
	connect(t, survivor, restarted, 0)
	after, _, _ := efa.Inspect(restarted.Port)
	Expect(after == before, "the queue pair's number was %d, and is %d", before, after)
	testproc.Order(t, "heal")
	for range 20 {
		for _, ends := range [][2]wire{{survivor, restarted}, {restarted, survivor}} {
			ends[0].post(hal.Descriptor{Data: []byte("new")})
			got := ends[1].await(1)[0]
			Expect(got.Kind == hal.Message && string(got.Data) == "new", "%+v came, with %q", got, got.Data)
		}
	}
}

func TestAReceiverThatIsNotReadyIsLeftAlone(t *testing.T) {
	if !testproc.OnModel(t, "-generation read -log /dev/journal") {
		return
	}
	a, slow, other := openWire(t, 0, nil), openWire(t, 0, hal.Options{"receive_buffers": "8"}), openWire(t, 0, nil)
	connect(t, a, slow, 0)
	connect(t, a, other, 1)
	for i := range uint32(9) {
		a.post(hal.Descriptor{Imm: i, Flags: hal.SignalRemote})
	}
	a.await(8)
	start, refusals := time.Now(), func() int { return strings.Count(strings.Join(journal(), "\n"), "status 10") }
	for time.Since(start) < 300*time.Millisecond || refusals() < 3 { // and the other peer is served meanwhile
		a.post(hal.Descriptor{Conn: 1, Flags: hal.SignalRemote})
		Expect(a.await(1)[0].Conn == 1 && other.await(1)[0].Kind == hal.Message, "a send that found no receive has ended")
		time.Sleep(100 * time.Microsecond)
	}
	Expect(refusals() < 15+int(time.Since(start)/(25*time.Millisecond)), "it tried %d times in %v", refusals(), time.Since(start))
	got := slow.await(8)
	slow.Poll(nil)
	OK(a.await(1)[0].Err)
	seen := 0
	for _, c := range append(got, slow.await(1)...) {
		seen |= 1 << c.Imm
	}
	Expect(seen == 1<<9-1, "the messages that came are %b", seen)
}

func TestRetriesAreCounted(t *testing.T) {
	if testproc.OnModel(t, "-rnr 70") {
		Run(t, 1, func(r *Rank) {
			for r.Counters()[0].Retries == 0 { // or the context ends
				OK(r.Tags(0).Send(r.Ctx, 0, 0, nil))
				Must(r.Tags(0).Recv(r.Ctx, 0, 0, nil))
			}
		}, doorbell.WithBackend("efa"))
	}
}

// The device would keep trying for an hour, and then write to the buffer.
func TestMemoryComesBackFromAPeerThatIsCutOff(t *testing.T) {
	if !testproc.OnModel(t, "-devices 2 -timeout 1h", "-devices 2 -timeout 1h -late-flush", "65 -devices 2 -timeout 1h -late-flush") {
		return
	}
	a, far, near := openWire(t, 0, nil), openWire(t, 1, nil), openWire(t, 0, nil)
	connect(t, a, far, 0)
	connect(t, a, near, 1)
	sink := a.expose(t, 100_000)
	get := func(conn hal.Conn, from wire) hal.Descriptor {
		source := from.expose(t, len(sink.Bytes))
		copy(source.Bytes, Pattern(len(sink.Bytes), 1))
		return hal.Descriptor{Op: hal.OpGet, Conn: conn, Flags: hal.SignalRemote, Data: sink.Bytes, Region: sink, Remote: Must(a.device.Import(t.Context(), source.Key))}
	}
	testproc.Order(t, "cut", "efa_1")
	a.post(get(0, far))
	a.Disconnect(0)
	testproc.Order(t, "heal")
	Says(far.await(1)[0].Err, hal.ErrPeerLost, "the peer has ended the connection")
	time.Sleep(20 * time.Millisecond)
	Expect(slices.Max(sink.Bytes) == 0, "the device wrote to memory that had been given back")
	a.post(get(1, near))
	OK(a.await(1)[0].Err)
	Expect(bytes.Equal(sink.Bytes, Pattern(len(sink.Bytes), 1)), "the other peer's data is wrong")
}

func TestErrorsSayWhatHappened(t *testing.T) {
	if !testproc.OnModel(t, "-devices 3 -timeout 100ms") {
		return
	}
	a, cutOff, device := openWire(t, 0, nil), openWire(t, 1, nil), Must(efa.OpenBare(0, nil))
	defer device.Close()
	ended := wire{Must(device.NewPort(hal.NewBell())), device}
	for conn, peer := range []wire{cutOff, ended} {
		connect(t, a, peer, hal.Conn(conn))
		a.post(hal.Descriptor{Conn: hal.Conn(conn), Flags: hal.SignalRemote})
		OK(a.await(1)[0].Err)
	}
	OK(efa.Crash(ended.Port))
	testproc.Order(t, "cut", "efa_1")
	for conn, want := range []string{"has stopped answering; check that its instance runs", "process has ended or closed its Worker (vendor code 9)"} {
		a.post(hal.Descriptor{Conn: hal.Conn(conn), Flags: hal.SignalRemote})
		Says(a.await(1)[0].Err, hal.ErrPeerLost, want)
	}
	connect(t, a, openWire(t, 2, nil), 2)
	testproc.Order(t, "fail", "efa_0")
	Says(a.await(1)[0].Err, hal.ErrPeerLost, "the device has failed", "dmesg")
}

func TestTheDevicesLimitIsNamed(t *testing.T) {
	if !testproc.OnModel(t, "") {
		return
	}
	gone, cancel := context.WithCancel(t.Context())
	cancel()
	for ports := 0; ; ports++ {
		unanswered, _ := haltest.Loop()
		if err := openWire(t, 0, hal.Options{"receive_buffers": "8"}).Connect(gone, 0, unanswered); !errors.Is(err, context.Canceled) {
			Expect(ports == 128 && strings.Contains(err.Error(), "share the device's queue pairs"), "port %d: %v", ports, err)
			return
		}
	}
}
