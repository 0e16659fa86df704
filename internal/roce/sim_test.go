package roce

import (
	"bytes"
	"container/heap"
	"encoding/binary"
	"flag"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/doorbell/doorbell/hal"
)

var seed = flag.Uint64("seed", 1, "of the simulations")

// weather is what a simulated link does to frames, each as a probability.
type weather struct{ loss, reorder, duplicate, corrupt, busy float64 }

// link carries frames one way, one in each interval, and drops those beyond its queue.
type link struct {
	interval, free Time
	queue          int
}

type arrival struct {
	at    Time
	order int
	to    *end
	frame []byte
}

// network is the frames in flight, as a heap, and the clock.
type network struct {
	weather
	t       testing.TB
	rng     *rand.Rand
	now     Time
	flying  []arrival
	carried int
	ends    []*end
}

func (n *network) Len() int      { return len(n.flying) }
func (n *network) Swap(i, j int) { n.flying[i], n.flying[j] = n.flying[j], n.flying[i] }
func (n *network) Push(a any)    { n.flying = append(n.flying, a.(arrival)) }
func (n *network) Less(i, j int) bool {
	a, b := n.flying[i], n.flying[j]
	return a.at < b.at || a.at == b.at && a.order < b.order
}
func (n *network) Pop() any {
	last := n.flying[len(n.flying)-1]
	n.flying = n.flying[:len(n.flying)-1]
	return last
}

func (n *network) chance(p float64) bool { return n.rng.Float64() < p }

// end is a queue pair and its Host.
type end struct {
	*QP
	net    *network
	peer   *end
	link   *link
	framer Framer
	memory Memory
	window []byte
	addr   uint64
	rkey   uint32

	sent     []Packet        // without their payloads
	reads    map[uint32]bool // the last numbers of its reads and atomics
	messages [][]byte
	events   []uint32
	done     func(w *Work, value uint64)
	err      error
	refused  *Work
}

func (e *end) Buffer() []byte {
	if e.net.chance(e.net.busy) {
		return nil
	}
	return make([]byte, 8192)
}

func (e *end) Message(data []byte, imm uint32) {
	e.messages = append(e.messages, be.AppendUint32(data, imm))
}

func (e *end) Event(imm uint32) bool {
	if e.net.chance(e.net.busy) {
		return false
	}
	e.events = append(e.events, imm)
	return true
}

func (e *end) Done(w *Work, value uint64) {
	if e.done != nil {
		e.done(w, value)
	}
}

func (e *end) Failed(err error, refused *Work) {
	if e.err != nil {
		e.net.t.Errorf("it failed twice: %v, and %v", e.err, err)
	}
	if e.err = err; refused != nil {
		e.refused = new(*refused)
	}
}

func newNetwork(t testing.TB, w weather, stream uint64) *network {
	return &network{weather: w, t: t, rng: rand.New(rand.NewPCG(*seed, stream))}
}

// pair connects two ends with windows of that size. Their sequence numbers soon wrap.
func (n *network) pair(mtu, size int, unasked bool) (a, b *end) {
	a, b = new(end), new(end)
	psns := [2]uint32{1<<24 - 1 - n.rng.Uint32N(300), 1<<24 - 1 - n.rng.Uint32N(300)}
	addresses := [][2]string{{"192.0.2.1", "192.0.2.2"}, {"2001:db8::1", "2001:db8::2"}}[n.rng.IntN(2)]
	for i, e := range []*end{a, b} {
		*e = end{net: n, peer: []*end{b, a}[i], link: &link{interval: time.Microsecond, queue: 1000}, window: make([]byte, size), reads: map[uint32]bool{}}
		e.addr, e.rkey = e.memory.Expose(e.window, false)
		e.framer = NewFramer(Path{Source: netip.MustParseAddr(addresses[i]), Target: netip.MustParseAddr(addresses[1-i]), Tagged: i == 0})
		e.QP = NewQP(Config{
			SendPSN: psns[i], ReceivePSN: psns[1-i], MTU: mtu, ReadsOut: []int{4, ReadsIn}[i], AcksUnasked: unasked,
			MinTimeout: 2 * time.Millisecond, GiveUp: 30 * time.Second,
		}, e, &e.memory)
		n.ends = append(n.ends, e)
	}
	return a, b
}

// post aims w at an offset of the peer's window, unless it has a key.
func (e *end) post(w Work) {
	if w.RKey == 0 {
		w.Addr, w.RKey = e.peer.addr+w.Addr, e.peer.rkey
	}
	e.Post(e.net.now, &w)
}

func (n *network) transmit(e *end) {
	var p Packet
	for e.Next(n.now, &p) {
		frame := make([]byte, FrameSize(e.MTU))
		frame = frame[:e.framer.Wrap(frame, &p)]
		if p.Opcode == opReadRequest {
			e.reads[(p.PSN+uint32(e.packets(int(p.Length)))-1)&psnMask] = true
		} else if p.Opcode.Is(hasOperands) {
			e.reads[p.PSN&psnMask] = true
		} else if p.Opcode == opAck && p.Syndrome.OK() && e.peer.reads[p.PSN&psnMask] {
			n.t.Fatal("a plain acknowledgement names a read or an atomic")
		}
		p.Payload = nil
		e.sent = append(e.sent, p)
		for copies := 1; copies > 0; copies-- {
			l := e.link
			if l.free = max(l.free, n.now); l.free-n.now > Time(l.queue)*l.interval || n.chance(n.loss) {
				continue
			}
			l.free += l.interval
			a := arrival{l.free + 10*time.Microsecond, n.carried, e.peer, bytes.Clone(frame)}
			if n.chance(n.reorder) {
				a.at += Time(n.rng.Int64N(int64(10*time.Microsecond) << n.rng.IntN(10)))
			}
			if n.chance(n.corrupt) {
				a.frame[n.rng.IntN(len(frame))] ^= 1 << n.rng.IntN(8)
			}
			if n.carried++; n.chance(n.duplicate) {
				copies++
			}
			heap.Push(n, a)
		}
	}
}

// step goes to the next arrival or deadline, and reports false if there is none.
func (n *network) step() bool {
	next := Never
	for _, e := range n.ends {
		n.transmit(e)
		next = min(next, e.Deadline())
	}
	if n.Len() > 0 && n.flying[0].at <= next {
		a := heap.Pop(n).(arrival)
		var p Packet
		if _, err := new(Checker).Unwrap(a.frame, &p); err == nil {
			a.to.Receive(a.at, &p)
		}
		next = a.at
	}
	if next == Never {
		return false
	}
	n.now = next
	for _, e := range n.ends {
		e.Expire(n.now)
	}
	return true
}

func (n *network) settle() {
	for start := n.now; n.step(); {
		if n.now-start > time.Hour {
			n.t.Fatal("it never comes to rest")
		}
	}
}

func (n *network) random(size int) []byte {
	b := make([]byte, size)
	for i := range b {
		b[i] = byte(n.rng.Uint32())
	}
	return b
}

// A window is two words for atomics, bytes that are only read, and bytes that are only written.
const readable, writable, windowSize = 16, 16 + 40_000, 16 + 80_000

// script is random work for one end, and what its peer must have seen at the end.
type script struct {
	*end
	left, finished int
	model          []byte
	messages       [][]byte
	events         []uint32
	adds, swaps    uint64
}

func (s *script) feed() {
	for rng := s.net.rng; s.left > 0 && s.Room() && rng.IntN(20) > 0; s.left-- {
		size := max(0, []int{rng.IntN(10), s.MTU*rng.IntN(3) + rng.IntN(7) - 3, rng.IntN(20_000)}[rng.IntN(3)])
		w := Work{Op: hal.Op(rng.IntN(5)), Urgent: rng.IntN(4) == 0, HasImm: rng.IntN(2) == 0}
		if w.HasImm {
			w.Imm = rng.Uint32()
		}
		switch w.Op {
		case hal.OpSend:
			w.Data = s.net.random(min(size, 8192))
			s.messages = append(s.messages, be.AppendUint32(bytes.Clone(w.Data), w.Imm))
		case hal.OpPut:
			w.Addr, w.Data = uint64(writable+rng.IntN(20_000)), s.net.random(size)
			if copy(s.model[w.Addr:], w.Data); w.HasImm {
				s.events = append(s.events, w.Imm)
			}
		case hal.OpGet:
			w.Addr, w.Data = uint64(readable+rng.IntN(20_000)), make([]byte, size)
		case hal.OpFetchAdd:
			w.Operand, w.Compare = 3, s.adds // which the peer ignores, and check expects
			s.adds += 3
		default:
			w.Addr, w.Compare, w.Operand = 8, s.swaps, s.swaps+1
			s.swaps++
		}
		w.Ticket.Cookie = uint64(s.left)
		s.post(w)
	}
}

func (s *script) check(w *Work, value uint64) {
	if s.finished--; int(w.Ticket.Cookie) != s.finished+1 ||
		w.Op == hal.OpGet && !bytes.Equal(w.Data, s.model[w.Addr-s.peer.addr:][:len(w.Data)]) || w.Op > hal.OpGet && value != w.Compare {
		s.net.t.Fatalf("work %d, operation %d, ended in place of %d, or with wrong data; its value is %d", w.Ticket.Cookie, w.Op, s.finished+1, value)
	}
}

func TestEveryByteIsRightAndEveryAtomicRunsOnce(t *testing.T) {
	for _, w := range []weather{
		{}, {loss: 0.01}, {loss: 0.05}, {loss: 0.2}, {reorder: 0.1}, {duplicate: 0.2}, {corrupt: 0.1}, {busy: 0.3},
		{loss: 0.2, reorder: 0.1, duplicate: 0.1, corrupt: 0.05, busy: 0.1},
	} {
		t.Run(fmt.Sprintf("%+v", w), func(t *testing.T) {
			for round := range 6 {
				const works = 300
				n := newNetwork(t, w, uint64(round))
				a, b := n.pair(256<<(round%3*2), windowSize, round%2 == 0)
				var scripts []*script
				for _, e := range n.ends {
					copy(e.peer.window[readable:], n.random(windowSize))
					s := &script{end: e, left: works, finished: works, model: bytes.Clone(e.peer.window)}
					e.done, scripts = s.check, append(scripts, s)
				}
				for a.err == nil && b.err == nil && (n.step() || scripts[0].left+scripts[1].left > 0) {
					scripts[0].feed()
					scripts[1].feed()
				}
				n.settle()
				for _, s := range scripts {
					binary.NativeEndian.PutUint64(s.model, s.adds)
					binary.NativeEndian.PutUint64(s.model[8:], s.swaps)
					switch peer := s.peer; {
					case s.err != nil || s.finished != 0:
						t.Fatalf("round %d: %d works are left: %v", round, s.finished, s.err)
					case !bytes.Equal(peer.window, s.model) || !slices.EqualFunc(peer.messages, s.messages, bytes.Equal) || !slices.Equal(peer.events, s.events):
						t.Fatalf("round %d: the memory, the messages or the events are wrong", round)
					case (s.Resent == 0) != (w == weather{}) && w.duplicate == 0, (s.RNR > 0) != (w.busy > 0):
						t.Errorf("round %d: %+v", round, s.Stats)
					case s.SendPSN+uint32(s.out.acked) < 1<<24:
						t.Errorf("round %d: the sequence numbers did not wrap", round)
					}
				}
			}
		})
	}
}

// The time is the simulation's, so these figures do not depend on the machine.
func TestThreeSendersShareALinkFairly(t *testing.T) {
	for _, op := range []hal.Op{hal.OpPut, hal.OpGet} {
		for _, queue := range []int{16, 64, 300} {
			n, neck := newNetwork(t, weather{}, 0), &link{interval: time.Microsecond, queue: queue}
			var moved [3]float64
			const size, start, stop = 64 << 10, 50 * time.Millisecond, 200 * time.Millisecond
			data := make([]byte, size)
			for i := range moved {
				a, b := n.pair(256, size, true)
				map[hal.Op]*end{hal.OpPut: a, hal.OpGet: b}[op].link, a.ReadsOut = neck, ReadsIn
				a.done = func(*Work, uint64) {
					if n.now > start {
						moved[i] += size / 256
					}
				}
			}
			for n.now < stop {
				for i := range moved { // each starts when the others have filled the link
					if a := n.ends[2*i]; n.now >= Time(i)*start/4 && a.out.works.Len() < 4 {
						a.post(Work{Op: op, Data: data, Urgent: true})
					}
				}
				n.step()
			}
			use := (moved[0] + moved[1] + moved[2]) / float64((stop-start)/neck.interval)
			if t.Log(op, queue, use, moved); use < 0.6 || slices.Max(moved[:]) > 2*slices.Min(moved[:]) {
				t.Errorf("operation %d, with a queue of %d: %.0f%% of the link did useful work, in shares of %v", op, queue, 100*use, moved)
			}
		}
	}
}
