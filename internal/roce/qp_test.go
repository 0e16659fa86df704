package roce

import (
	"bytes"
	"encoding/binary"
	"errors"
	"net/netip"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/doorbell/doorbell/hal"
)

func count(packets []Packet, matches func(Packet) bool) int {
	return len(slices.DeleteFunc(slices.Clone(packets), func(p Packet) bool { return !matches(p) }))
}

func TestAcknowledgementsAreCoalesced(t *testing.T) {
	for _, unasked := range []bool{true, false} {
		n := newNetwork(t, weather{}, 0)
		a, b := n.pair(1024, 0, unasked)
		for i := range 100 { // one at a time, as in a ping-pong
			for a.post(Work{}); len(b.messages) <= i; {
				n.step()
			}
		}
		n.settle()
		if asked := count(a.sent, func(p Packet) bool { return p.AckReq }); a.Resent > 0 || a.out.acked != 100 || unasked && len(b.sent) > 10 || !unasked && asked != 100 {
			t.Errorf("100 sends asked for %d acknowledgements and got %d; %+v", asked, len(b.sent), a.Stats)
		}
	}
}

func TestAGapGetsOneNAK(t *testing.T) {
	n := newNetwork(t, weather{}, 0)
	a, b := n.pair(256, 8192, true)
	a.post(Work{Op: hal.OpPut, Data: make([]byte, 8192), Urgent: true})
	a.Next(0, new(Packet)) // which is lost
	n.settle()
	if naks := count(b.sent, func(p Packet) bool { return p.Syndrome == nakSequence }); naks != 1 || a.Timeouts > 0 || a.out.acked != 32 || a.out.window.threshold != firstWindow/2 {
		t.Errorf("%d NAKs, %+v, and the window is %+v", naks, a.Stats, a.out.window)
	}
}

func TestTheTimerFollowsThePath(t *testing.T) {
	n := newNetwork(t, weather{}, 0)
	a, _ := n.pair(256, 8, true)
	a.link.interval = 20 * time.Millisecond // ten times the least timeout
	for i := range 50 {
		if a.post(Work{Op: hal.OpFetchAdd}); i == 20 {
			a.Timeouts = 0
		}
		n.settle()
	}
	if a.Timeouts > 0 || a.err != nil {
		t.Errorf("it has not learnt the path's delay: %+v, %v", a.Stats, a.err)
	}

	n.loss = 1
	start := n.now
	a.post(Work{})
	n.settle()
	if waited := n.now - start; !errors.Is(a.err, hal.ErrPeerLost) || waited < a.GiveUp || waited > a.GiveUp+maxTimeout || a.Timeouts > 150 {
		t.Errorf("after %v and %d timeouts: %v", waited, a.Timeouts, a.err)
	}
}

func TestKeyRangeAndAccessAreChecked(t *testing.T) {
	for op := hal.OpPut; op <= hal.OpCompareSwap; op++ {
		for _, fault := range []string{"key", "past the end", "before the start", "read-only", "withdrawn on the way"} {
			n := newNetwork(t, weather{}, 0)
			a, b := n.pair(256, 100_000, true)
			w := Work{Op: op, Operand: 1, Addr: b.addr, RKey: b.rkey, Ticket: hal.Ticket{Cookie: 7}}
			if op <= hal.OpGet {
				w.Data = bytes.Repeat([]byte{1}, len(b.window))
			}
			switch fault {
			case "key":
				w.RKey++
			case "past the end":
				w.Addr += uint64(len(b.window) - len(w.Data) + 8)
			case "before the start":
				w.Addr -= 8
			case "read-only":
				w.Addr, w.RKey = b.memory.Expose(b.window, true)
			}
			if a.post(w); fault == "withdrawn on the way" {
				for op <= hal.OpGet && len(b.sent) == 0 {
					n.step()
				}
				b.memory.Withdraw(b.rkey)
				clear(b.window)
			}
			n.settle()
			if fault == "read-only" && op == hal.OpGet {
				if a.err != nil || w.Data[0] != 0 {
					t.Errorf("a read of read-only memory: %v", a.err)
				}
			} else if a.refused == nil || a.refused.Ticket.Cookie != 7 || !errors.Is(b.err, hal.ErrPeerLost) || slices.Max(b.window) > 0 {
				t.Errorf("operation %d, %s: %v, and %v", op, fault, a.err, b.err)
			}
		}
	}
}

func TestAbandonedWorkLetsGoOfItsMemory(t *testing.T) {
	n := newNetwork(t, weather{loss: 0.1}, 0)
	a, b := n.pair(256, 50_000, true)
	data := n.random(len(b.window))
	source, sink := bytes.Clone(data), make([]byte, len(data))
	a.post(Work{Op: hal.OpPut, Data: source, Ticket: hal.Ticket{Cookie: 1, Owed: hal.Signals}})
	a.post(Work{Op: hal.OpGet, Data: sink, Ticket: hal.Ticket{Cookie: 2, Owed: hal.Signals}})
	if n.step(); a.Abandon(1) == nil || a.Abandon(2) == nil || a.Abandon(3) != nil {
		t.Fatal("the wrong works were found")
	}
	clear(source)
	if n.settle(); a.err != nil || a.out.works.Len() > 0 || !bytes.Equal(b.window, data) || slices.Max(sink) > 0 {
		t.Errorf("memory was touched after it was given back, or %v", a.err)
	}
}

func TestAClosedQueuePairStillAnswers(t *testing.T) {
	n := newNetwork(t, weather{}, 0)
	a, b := n.pair(256, 8, true)
	for a.post(Work{Urgent: true}); len(b.messages) == 0; {
		n.step()
	}
	b.Next(n.now, new(Packet)) // the acknowledgement is lost
	b.Close()
	if n.settle(); a.err != nil || a.out.acked != 1 {
		t.Fatalf("the last send was not acknowledged: %v", a.err)
	}
	a.post(Work{Op: hal.OpPut, Data: []byte{1}})
	if n.settle(); a.err == nil || !strings.Contains(a.err.Error(), "ended at the other end") || b.err != nil || b.window[0] != 0 {
		t.Errorf("got %v, and %v", a.err, b.err)
	}
}

func TestDelaysAndMTUs(t *testing.T) {
	for code, want := range map[Syndrome]int{0: 655360, 1: 10, 2: 20, 3: 30, 4: 40, 5: 60, 12: 640, 13: 960, 14: 1280, 31: 491520} {
		if got := notReadyDelay(syndromeRNR | code); got != time.Duration(want)*time.Microsecond {
			t.Errorf("RNR code %d waits %v", code, got)
		}
	}
	for link, want := range map[int][2]int{300: {0, 0}, 1088: {1024, 512}, 1500: {1024, 1024}, 3498: {2048, 2048}, 4159: {2048, 2048}, 4160: {4096, 2048}, 9000: {4096, 4096}} {
		if got := [2]int{MTU(link, netip.IPv4Unspecified()), MTU(link, netip.IPv6Unspecified())}; got != want {
			t.Errorf("a link of %d gives %v", link, got)
		}
	}
}

// A frame that is accepted says the same when it is made again.
func FuzzUnwrap(f *testing.F) {
	n := newNetwork(f, weather{}, 0)
	for o := range opFetchAdd + 2 {
		a, _ := n.pair(256, 0, true)
		p, frame := Packet{Opcode: o}, make([]byte, FrameSize(256))
		if !o.Is(bare) {
			p.Payload = n.random(int(o))
		}
		f.Add(frame[:a.framer.Wrap(frame, &p)])
	}
	f.Fuzz(func(t *testing.T, frame []byte) {
		var p, again Packet
		source, err := new(Checker).Unwrap(frame, &p)
		if errors.Is(err, ErrMalformed) || len(frame) > 9000 {
			return
		}
		framer, copied := NewFramer(Path{Source: netip.AddrFrom16(source), Target: netip.AddrFrom16(source)}), make([]byte, FrameSize(len(frame)))
		if from, err := new(Checker).Unwrap(copied[:framer.Wrap(copied, &p)], &again); err != nil || from != source || !reflect.DeepEqual(p, again) {
			t.Errorf("%+v became %+v, %v", p, again, err)
		}
	})
}

// The input is packets, each after its length. They get the right keys and near sequence numbers, to go deep.
func FuzzNoPacketReachesOutsideARegion(f *testing.F) {
	for o := range opFetchAdd + 1 {
		var input []byte
		for i, p := range []Packet{{Opcode: o, Length: 256, Addr: 8}, {Opcode: opWriteFirst, Length: 512, RKey: 1}, {Opcode: o, Length: 513, RKey: 1}} {
			if p.PSN = uint32(i); !p.Opcode.Is(bare) {
				p.Payload = bytes.Repeat([]byte{7}, 256)
			}
			b := make([]byte, 300)
			_, end := p.encodeHeaders(b)
			input = append(append(input, byte(end/4)), b[:end]...)
		}
		f.Add(input)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		const outside = 0xa5
		n := newNetwork(t, weather{}, 0)
		a, _ := n.pair(256, 0, true)
		all := bytes.Repeat([]byte{outside}, 7*512)
		part := func(i int) []byte { return all[512*i:][:512] }
		clear(part(3))
		var keys [2]uint32
		_, keys[0] = a.memory.Expose(part(1), false)
		_, keys[1] = a.memory.Expose(part(3), true)
		for _, w := range []Work{{Op: hal.OpGet, Data: part(5)}, {Op: hal.OpFetchAdd}, {Data: part(3)}} {
			a.post(w)
		}
		for len(input) > 0 && len(input) > 4*int(input[0]) {
			var p Packet
			for a.Next(n.now, &p) {
				if len(p.Payload) > 0 && !bytes.Contains(part(1), p.Payload) && slices.Max(p.Payload) > 0 {
					t.Fatalf("it sends bytes from outside: %+v", p)
				}
			}
			packet := input[1:][:4*int(input[0])]
			if input = input[1+len(packet):]; p.Decode(packet) != nil {
				n.now += time.Duration(len(packet)) * time.Millisecond
				a.Expire(n.now)
				continue
			}
			if p.PKey, p.RKey = defaultPKey, keys[p.RKey%2]; p.Opcode >= opReadFirst && p.Opcode <= opAtomicAck {
				p.PSN += a.SendPSN
			} else {
				p.PSN += a.ReceivePSN
			}
			a.Receive(n.now, &p)
		}
		if slices.Max(part(3)) > 0 || bytes.Count(slices.Concat(part(0), part(2), part(4), part(6)), []byte{outside}) != 4*512 {
			t.Errorf("memory outside has changed; the first word inside is %#x", binary.NativeEndian.Uint64(part(1)))
		}
	})
}
