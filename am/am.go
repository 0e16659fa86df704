// Package am carries the messages of the layers above it: dispatch by id,
// credits and fragments.
//
// A receiver opens a [Channel] under an id, and each sender opens a [Stream] to
// it. A stream has its own credits, so a channel that is full stalls its own
// senders and nothing else, and a poll can always drain the port. Replies and
// control messages need no credit.
//
// Everything here belongs to the owner of the Worker.
package am

import (
	"fmt"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// Limits.
const (
	MaxID      = 512     // bytes in a channel's id
	MaxSize    = 1 << 30 // bytes in a message
	MaxCredits = 1 << 20 // messages that one stream may have waiting
	MaxStreams = 1 << 16 // streams open from one endpoint to another
)

// A frame's immediate value is its kind and the number that the sender gave the
// stream. Counts and sizes are little-endian and of 32 bits.
const (
	// From the sender.
	frameWhole = iota // a message
	frameFirst        // the message's size, then its first bytes
	frameMore         // its next bytes
	frameAbort        // forget the message that has begun
	frameOpen         // the channel's id
	frameBye          // the stream has ended

	// From the receiver.
	frameAccept   // the credits, and the largest size
	frameCredit   // more credits
	frameClosed   // the stream's number is free again
	frameNotFound // as frameClosed, for a channel that never came

	kindBits = 4
)

func imm(kind, stream uint32) uint32 { return stream<<kindBits | kind }

// Mux is the messaging of one Worker.
type Mux struct {
	worker   *events.Worker
	channels map[string]*Channel
	early    map[string]*fifo.List[*source] // streams that wait for their channel
}

// New takes over the messages of a Worker that has not yet been advanced.
func New(w *events.Worker) *Mux {
	m := &Mux{worker: w, channels: make(map[string]*Channel), early: make(map[string]*fifo.List[*source])}
	w.Attach(func(l *events.Link) events.Receiver {
		p := &peer{mux: m, link: l, endpoint: l.Peer()}
		p.replier.Run = p.sendReplies
		return p
	})
	return m
}

// Worker returns the Worker that m belongs to.
func (m *Mux) Worker() *events.Worker { return m.worker }

func checkID(id string) error {
	if len(id) > MaxID {
		return fmt.Errorf("%w: an id of %d bytes, limit %d", hal.ErrTooLarge, len(id), MaxID)
	}
	return nil
}

// peer is the streams of one link, both ways.
type peer struct {
	mux      *Mux
	link     *events.Link
	endpoint events.Endpoint

	sources []*source // by the peer's numbers
	replies fifo.Queue[reply]
	replier events.Deferred

	streams []*Stream // by our numbers
	unused  []uint32

	header [8]byte
}

// Receive implements events.Receiver.
func (p *peer) Receive(batch []hal.Completion) (int, error) {
	kind, number := batch[0].Imm&(1<<kindBits-1), batch[0].Imm>>kindBits
	if kind == frameWhole && int(number) < len(p.sources) {
		if s := p.sources[number]; s != nil && s.credits > 0 && s.partial == nil {
			if n := s.takeSmall(batch); n > 0 {
				return n, nil
			}
		}
	}
	return 1, p.receive(kind, number, batch[0].Data)
}

func (p *peer) receive(kind, number uint32, data []byte) error {
	switch {
	case number >= MaxStreams || kind > frameNotFound:
		return protocolError("frame %d for stream %d", kind, number)
	case kind < frameAccept:
		return p.fromSender(kind, number, data)
	case int(number) >= len(p.streams) || p.streams[number] == nil:
		return protocolError("a reply for stream %d, which is not open", number)
	}
	return p.streams[number].fromReceiver(kind, data)
}

// Lost implements events.Receiver.
func (p *peer) Lost(err error) {
	for _, s := range p.sources {
		if s != nil {
			s.drop()
		}
	}
	for _, s := range p.streams {
		if s != nil {
			s.fail(err)
		}
	}
}

func protocolError(format string, args ...any) error {
	return fmt.Errorf("%w: "+format, append([]any{hal.ErrProtocol}, args...)...)
}
