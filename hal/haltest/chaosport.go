package haltest

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"slices"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
)

// chaosDepth is how many descriptors a connection holds back.
const chaosDepth = 24

// chaosPort measures delays in polls, and does not sleep while it holds anything back.
type chaosPort struct {
	hal.Port
	device *chaosDevice
	bell   hal.Bell
	rng    *rand.Rand

	polls   int
	posts   []held[hal.Descriptor]
	results []held[hal.Completion]
	blocked bool // all that it holds back, the inner port has refused
	refused bool
	batch   [64]hal.Completion

	// The inner port may complete a cancelled put before it has landed, which a wire must not. So
	// an empty put to the region of the last one follows it, and sends wait until that has landed.
	lastPut  map[hal.Conn]*hal.Remote
	draining map[hal.Conn]int
}

// drainCookie is none that package soft uses.
const drainCookie = 1 << 62

type held[T any] struct {
	item T
	due  int
}

// delay is mostly short, and now and then long enough to be overtaken by many.
func (p *chaosPort) delay() int {
	if p.rng.IntN(50) == 0 {
		return p.polls + p.rng.IntN(40)
	}
	return p.polls + p.rng.IntN(3)
}

func (p *chaosPort) Post(batch []hal.Descriptor) int {
	for i, d := range batch {
		queued := 0
		for _, h := range p.posts {
			if h.item.Conn == d.Conn {
				queued++
			}
		}
		if queued >= chaosDepth {
			return i
		}
		if p.rng.IntN(8) == 0 {
			p.refused = true
			return i
		}
		if p.vet(&d); len(d.Data) <= p.device.info.Limits.Inline && d.Op <= hal.OpPut {
			d.Data = bytes.Clone(d.Data)
		}
		if d.Op == hal.OpPut && d.Remote != nil {
			p.lastPut[d.Conn] = d.Remote
		}
		d.Region, d.Flags = nil, d.Flags&^hal.Lazy
		p.posts, p.blocked = append(p.posts, held[hal.Descriptor]{d, p.delay()}), false
		p.bell.Ring() // it moves only when it is polled
		if n := p.device.breaks; n > 0 && p.rng.IntN(n) == 0 {
			p.Disconnect(d.Conn)
			err := fmt.Errorf("%w: chaos has broken the connection, on device %s", hal.ErrPeerLost, p.device.info.Name)
			p.results = append(p.results, held[hal.Completion]{item: hal.Completion{Kind: hal.Broken, Conn: d.Conn, Err: err}})
			return i + 1
		}
	}
	return len(batch)
}

// vet holds package soft to what it promises a wire.
func (p *chaosPort) vet(d *hal.Descriptor) {
	info := &p.device.info
	need := [...]hal.Caps{hal.OpPut: hal.CapPut, hal.OpGet: hal.CapGet, hal.OpFetchAdd: hal.CapAtomics, hal.OpCompareSwap: hal.CapAtomics}[d.Op]
	limit := info.Limits.MaxTransfer
	if d.Op == hal.OpSend {
		limit = info.Limits.MaxSend
	} else if d.Flags&hal.RaiseEvent != 0 {
		need |= hal.CapEvents
	}
	inline := len(d.Data) == 0 || d.Op != hal.OpGet && len(d.Data) <= info.Limits.Inline
	if info.Native&need != need || len(d.Data) > limit || len(d.Header) > 0 || !inline && !holds(d.Region, d.Data) {
		panic(fmt.Sprintf("chaos device %s cannot take operation %d of %d bytes, with flags %b", info.Name, d.Op, len(d.Data), d.Flags))
	}
}

func holds(r *hal.Region, b []byte) bool {
	start := func(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }
	return r != nil && start(b) >= start(r.Bytes) && start(b)+uintptr(len(b)) <= start(r.Bytes)+uintptr(len(r.Bytes))
}

func (p *chaosPort) Poll(out []hal.Completion) (n int) {
	p.polls++
	p.release()
	// One poll could yield only completions that are then held back, and so hide a message behind them.
	for len(p.results) < len(p.batch) && p.collect() > 0 {
	}
	// Messages, events and breaks keep their place, since only their sender may reorder them.
	p.results = slices.DeleteFunc(p.results, func(h held[hal.Completion]) bool {
		if h.due > p.polls || n == len(out) {
			return false
		}
		out[n] = h.item
		n++
		return true
	})
	return n
}

// release posts the descriptors that are due.
func (p *chaosPort) release() {
	ordered := p.device.info.Native&hal.CapOrder != 0
	var behind []hal.Conn // those with a send that has to go first
	p.blocked = true
	p.posts = slices.DeleteFunc(p.posts, func(h held[hal.Descriptor]) bool {
		send := h.item.Op == hal.OpSend
		if send && (slices.Contains(behind, h.item.Conn) || p.draining[h.item.Conn] > 0) {
			return false
		}
		if h.due <= p.polls && p.Port.Post([]hal.Descriptor{h.item}) == 1 {
			p.refused = true // there is room again
			return true
		}
		if p.blocked = p.blocked && h.due <= p.polls; send && ordered {
			behind = append(behind, h.item.Conn)
		}
		return false
	})
}

func (p *chaosPort) collect() int {
	n := p.Port.Poll(p.batch[:])
	for _, c := range p.batch[:n] {
		h := held[hal.Completion]{item: c}
		switch c.Kind {
		case hal.Message:
			h.item.Data = bytes.Clone(c.Data)
		case hal.LocalDone, hal.RemoteDone:
			if c.Cookie == drainCookie {
				p.draining[c.Conn]--
				p.blocked = false
				continue
			}
			h.due = p.delay()
		}
		if c.Kind == hal.Broken || c.Kind == hal.Message { // what completed before either is not left behind it for long
			for i := range p.results {
				p.results[i].due = min(p.results[i].due, p.polls)
			}
		}
		p.results = append(p.results, h)
	}
	return n
}

func (p *chaosPort) Cancel(conn hal.Conn, cookie uint64) {
	p.Port.Cancel(conn, cookie)
	p.posts = slices.DeleteFunc(p.posts, func(h held[hal.Descriptor]) bool {
		if h.item.Conn != conn || h.item.Cookie != cookie {
			return false
		}
		p.results = append(p.results, held[hal.Completion]{item: hal.Completion{Kind: hal.RemoteDone, Conn: conn, Cookie: cookie, Err: hal.ErrCanceled}})
		return true
	})
	if remote := p.lastPut[conn]; remote != nil {
		drain := hal.Descriptor{Op: hal.OpPut, Flags: hal.SignalRemote, Conn: conn, Cookie: drainCookie, Remote: remote}
		p.posts, p.blocked = append(p.posts, held[hal.Descriptor]{item: drain}), false
		p.draining[conn]++
	}
}

func (p *chaosPort) Arm() bool {
	refused := p.refused
	p.refused = false
	return !refused && len(p.results) == 0 && (len(p.posts) == 0 || p.blocked) && p.Port.Arm()
}

func (p *chaosPort) Disconnect(conn hal.Conn) {
	p.Port.Disconnect(conn)
	for round := 0; round < 64 && p.collect() > 0; round++ {
	}
	delete(p.lastPut, conn)
	delete(p.draining, conn)
	p.posts = slices.DeleteFunc(p.posts, func(h held[hal.Descriptor]) bool { return h.item.Conn == conn })
	p.results = slices.DeleteFunc(p.results, func(h held[hal.Completion]) bool { return h.item.Conn == conn && h.item.Kind != hal.Event })
}
