package afxdp_test

import (
	"bytes"
	"context"
	"encoding/gob"
	"errors"
	"os"
	"testing"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/afxdp"
	"github.com/doorbell/doorbell/hal/haltest"
	"github.com/doorbell/doorbell/internal/rcwire"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// wire is a port that package soft does not wrap.
type wire struct {
	hal.Port
	device hal.Device
	bell   hal.Bell
}

func openWire(t *testing.T, options hal.Options) *wire {
	w := &wire{device: Must(afxdp.OpenBare(os.Getenv("DOORBELL_DEVICE"), options)), bell: hal.NewBell()}
	w.Port = Must(w.device.NewPort(w.bell))
	t.Cleanup(func() { OK(errors.Join(w.Close(), w.device.Close())) })
	return w
}

// await sleeps, whenever the port allows, until n completions have come.
func (w *wire) await(n int) (got []hal.Completion) {
	for out, timeout := make([]hal.Completion, 1), time.After(testproc.Deadline); len(got) < n; {
		if w.Poll(out) > 0 {
			if OK(out[0].Err); out[0].Kind != hal.Progress {
				out[0].Data = bytes.Clone(out[0].Data)
				got = append(got, out[0])
			}
		} else if w.Arm() {
			select {
			case <-w.bell:
			case <-timeout:
				Expect(false, "%d of %d completions came", len(got), n)
			}
		}
	}
	return got
}

type swapper func(mine []byte) (theirs []byte, err error)

func (s swapper) Swap(_ context.Context, mine []byte) ([]byte, error) { return s(mine) }

// meet returns a handshake with the test on the other host.
func meet(t *testing.T) swapper {
	conn := testproc.Meet(t)
	t.Cleanup(func() { _ = conn.Close() })
	out, in := gob.NewEncoder(conn), gob.NewDecoder(conn)
	return func(mine []byte) (theirs []byte, err error) {
		err = errors.Join(out.Encode(mine), in.Decode(&theirs))
		return theirs, err
	}
}

// Case X4. A tail that stayed in a ring would leave only when the timer, set to 17 s, sent it again.
func TestBurstsArriveWithNoRetransmission(t *testing.T) {
	if !inRig(t, "-pair", "-pair; DOORBELL_XDP_MODE=generic") {
		return
	}
	_, here := testproc.Hosts()
	w, h := openWire(t, hal.Options{"xdp_mode": os.Getenv("DOORBELL_XDP_MODE"), "ack_timeout": "22"}), meet(t)
	OK(w.Connect(t.Context(), 0, h))
	const mtu = 1024
	region := Must(w.device.Register(make([]byte, 1000*mtu), hal.ReadWrite))
	remote := Must(w.device.Import(t.Context(), Must(h(region.Key))))
	for _, packets := range []int{15, 16, 17, 32, 33, 1000, 1000, 33, 32} {
		data := Pattern(packets*mtu, packets)
		if here == 0 {
			w.Post([]hal.Descriptor{{Op: hal.OpPut, Flags: hal.SignalRemote | hal.Lazy | hal.RaiseEvent, Remote: remote, Data: data}})
		}
		stop := w.serveAfter(1)
		Must(h(nil))
		stop()
		Expect(here == 0 || bytes.HasPrefix(region.Bytes, data), "a burst of %d packets is wrong", packets)
		Must(h(nil))
	}
	report := afxdp.Inspect()
	Expect(report.Resent+report.Timeouts == 0 && report.MTU == mtu, "%+v", report)
}

// serveAfter awaits n completions, and then keeps the port's timers running until stop.
func (w *wire) serveAfter(n int) (stop func()) {
	w.await(n)
	quit, done := make(chan struct{}), make(chan struct{})
	go func() {
		defer close(done)
		for w.Poll(nil); ; w.Poll(nil) {
			select {
			case <-quit:
				return
			case <-time.After(time.Millisecond):
			}
		}
	}()
	return func() { close(quit); <-done }
}

// The peer's address is changed on its way, to that of a NIC whose acknowledgement does not make a write visible.
func TestAPutToANICIsFollowedByARead(t *testing.T) {
	if !inRig(t, "-pair") {
		return
	}
	_, here := testproc.Hosts()
	w, h := openWire(t, nil), meet(t)
	regions := []*hal.Region{Must(w.device.Register(make([]byte, 8), hal.ReadWrite)), Must(w.device.Register(make([]byte, 8), hal.ReadOnly))}
	remote, flush := Must(w.device.Import(t.Context(), Must(h(regions[0].Key)))), Must(rcwire.DecodeKey(Must(h(regions[1].Key))))
	OK(w.Connect(t.Context(), 0, swapper(func(mine []byte) ([]byte, error) {
		theirs, err := h(mine)
		if address, notOne := rcwire.DecodeAddress(theirs); notOne == nil {
			address.FlushAddr, address.FlushKey, address.AcksUnasked = flush.Addr+1, flush.RKey, false
			theirs = address.Encode()
		}
		return theirs, err
	})))
	put := []hal.Descriptor{{Op: hal.OpPut, Flags: hal.Signals, Remote: remote, Data: []byte{1}}}
	if here == 1 {
		defer w.serveAfter(0)()
		Must(h(nil))
		OK(w.device.Deregister(regions[1]))
		Must(h(nil))
		Must(h(nil))
		return
	}
	w.Post(put)
	Expect(w.await(2)[1].Kind == hal.RemoteDone, "the put did not complete")
	Must(h(nil))
	Must(h(nil))
	w.Post(put) // the write still lands, and the read is refused
	var kinds []hal.Kind
	for out, start := make([]hal.Completion, 1), time.Now(); out[0].Kind != hal.Broken && time.Since(start) < testproc.Deadline; {
		if w.Poll(out) > 0 && out[0].Kind != hal.Progress {
			kinds = append(kinds, out[0].Kind)
		}
	}
	Expect(len(kinds) == 2 && kinds[0] == hal.LocalDone, "without its read, a put gave completions of the kinds %v", kinds)
	Must(h(nil))
}

func TestBuffersComeBackWhileAnotherPortRunsTheEngine(t *testing.T) {
	if !inRig(t, "-hosts 1") {
		return
	}
	sender, receiver := openWire(t, nil), openWire(t, hal.Options{"receive_buffers": "8"})
	near, far := haltest.Loop()
	connected := make(chan error)
	go func() { connected <- sender.Connect(t.Context(), 0, near) }()
	OK(errors.Join(receiver.Connect(t.Context(), 0, far), <-connected))
	for i, out := 0, make([]hal.Completion, 1); i < 100; i++ {
		sender.Post([]hal.Descriptor{{Imm: uint32(i)}})
		sender.Poll(out)
		Expect(receiver.Poll(out) == 1 && out[0].Kind == hal.Message && out[0].Imm == uint32(i), "message %d found no buffer", i)
	}
}
