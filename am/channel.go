package am

import (
	"encoding/binary"
	"fmt"
	"time"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/kernel"
)

// Channel receives the messages that are sent to one id, in each stream's order.
type Channel struct {
	inbox   fifo.Queue[entry]
	size    int
	credits int
	free    fifo.Free[[]byte]

	// OnMessage, if set, runs inside Advance when messages have arrived. It may
	// take them and send, but not wait or advance.
	OnMessage func()

	mux     *Mux
	id      string
	sources fifo.List[*source]
	unread  map[*peer]*fifo.List[*source] // closed streams that still have messages waiting
}

// Handle opens a channel for messages of up to size bytes. Each stream may have
// that many credits' worth of them waiting.
func (m *Mux) Handle(id string, size, credits int) (*Channel, error) {
	switch {
	case m.worker.Closed():
		return nil, fmt.Errorf("worker: %w", hal.ErrClosed)
	case size < 0 || credits < 1:
		return nil, fmt.Errorf("%w: %d messages of %d bytes", hal.ErrInvalid, credits, size)
	case size > MaxSize:
		return nil, fmt.Errorf("%w: messages of %d bytes, limit %d", hal.ErrTooLarge, size, MaxSize)
	case credits > MaxCredits:
		return nil, fmt.Errorf("%w: %d messages per sender, limit %d", hal.ErrTooLarge, credits, MaxCredits)
	case m.channels[id] != nil:
		return nil, fmt.Errorf("%w: the name is taken", hal.ErrInvalid)
	}
	if err := checkID(id); err != nil {
		return nil, err
	}
	c := &Channel{mux: m, id: id, size: size, credits: credits, unread: make(map[*peer]*fifo.List[*source])}
	m.channels[id] = c
	for early := m.early[id]; early != nil && early.Front() != nil; {
		c.accept(early.Front().Value)
	}
	return c, nil
}

// Close ends the channel, drops its messages and fails its streams.
func (c *Channel) Close() {
	if c.mux.channels[c.id] == c {
		delete(c.mux.channels, c.id)
	}
	for c.sources.Front() != nil {
		c.sources.Front().Value.close(frameClosed)
	}
	c.inbox, c.free = fifo.Queue[entry]{}, fifo.Free[[]byte]{}
}

// accept gives s its credits. If its peer has closed a stream with messages unread,
// s takes that one's place and gets their credits only as they are read. Opening
// a stream for each message thus stays within the same bound as keeping one.
func (c *Channel) accept(s *source) {
	s.leave()
	p := s.peer
	if left := c.unread[p]; left != nil && p.replies.Len() == 0 {
		old := left.Front().Value
		old.forget()
		old.number, old.credits, old.owed, old.dropped = s.number, old.credits+old.owed, 0, false
		s, p.sources[s.number] = old, old
	} else {
		s.channel, s.credits = c, c.credits
	}
	s.batch = max(1, c.credits/4)
	c.sources.Push(&s.place)
	p.reply(frameAccept, s)
}

// forget takes a closed stream out of Channel.unread.
func (s *source) forget() {
	if s.place.Remove(); s.channel.unread[s.peer] != nil && s.channel.unread[s.peer].Front() == nil {
		delete(s.channel.unread, s.peer)
	}
}

// source is the receiving end of a stream.
type source struct {
	peer    *peer
	channel *Channel // nil while it does not exist
	credits int      // that the sender holds, or has spent on messages still to arrive
	owed    int      // released, and not yet given back
	batch   int      // how many are worth a frame while the sender still has some
	origin  events.Endpoint
	partial *[]byte // of which filled bytes have come
	filled  int

	number   uint32
	id       string
	place    fifo.Elem[*source] // among the channel's sources, or the early ones
	patience *time.Timer
	repaying bool // a frameCredit is among the replies
	dropped  bool
}

// fromSender takes any frame from a sender but a small message that is in order.
func (p *peer) fromSender(kind, number uint32, data []byte) error {
	if grow := int(number) + 1 - len(p.sources); grow > 0 {
		p.sources = append(p.sources, make([]*source, grow)...)
	}
	s := p.sources[number]
	switch {
	case kind == frameOpen && s == nil && len(data) <= MaxID && p.replies.Len() < 4*MaxStreams:
		p.open(number, string(data))
	case s == nil && kind != frameOpen: // sent before the peer heard that it was closed
	case kind == frameBye && s.partial == nil:
		s.close(frameClosed)
		if c := s.channel; c != nil && s.credits+s.owed < c.credits {
			if c.unread[p] == nil {
				c.unread[p] = new(fifo.List[*source])
			}
			s.batch = 0 // so that each release calls repay
			c.unread[p].Push(&s.place)
		}
	case kind == frameFirst && s.credits > 0 && s.partial == nil && len(data) >= 4:
		size := int(binary.LittleEndian.Uint32(data))
		if size > s.channel.size {
			return protocolError("a message of %d bytes, limit %d", size, s.channel.size)
		}
		s.spend()
		s.partial, s.filled = s.channel.buffer(size), 0
		return s.fill(data[4:])
	case kind == frameWhole && s.credits > 0 && s.partial == nil && len(data) <= s.channel.size:
		s.spend()
		s.partial, s.filled = s.channel.buffer(len(data)), 0
		return s.fill(data)
	case kind == frameMore && s.partial != nil:
		return s.fill(data)
	case kind == frameAbort && s.partial != nil:
		s.channel.free.Put(s.partial)
		s.partial = nil
		s.release()
	default:
		return protocolError("frame %d of %d bytes is out of place on stream %d", kind, len(data), number)
	}
	return nil
}

func (p *peer) open(number uint32, id string) {
	m := p.mux
	s := &source{peer: p, origin: p.endpoint, number: number, id: id}
	s.place.Value, p.sources[number] = s, s
	if c := m.channels[id]; c != nil {
		c.accept(s)
		return
	}
	if m.early[id] == nil {
		m.early[id] = new(fifo.List[*source])
	}
	m.early[id].Push(&s.place)
	s.patience = time.AfterFunc(events.Patience, func() {
		m.worker.Schedule(func() {
			if s.channel == nil && !s.dropped {
				s.close(frameNotFound)
			}
		})
	})
}

// spend takes the credit of a message that has begun to arrive.
func (s *source) spend() {
	if s.credits--; s.credits == 0 {
		s.repay()
	}
}

// release owes the sender a credit. One that has none left gets it at once.
func (s *source) release() {
	if s.owed++; s.owed >= s.batch || s.credits == 0 {
		s.repay()
	}
}

func (s *source) fill(data []byte) error {
	c, message := s.channel, *s.partial
	if len(data) > len(message)-s.filled {
		return protocolError("fragments run past the %d bytes of their message", len(message))
	}
	kernel.Copy(message[s.filled:], data)
	if s.filled += len(data); s.filled == len(message) {
		c.inbox.Push(entry{source: s, large: s.partial})
		if s.partial = nil; c.OnMessage != nil {
			c.OnMessage()
		}
	}
	return nil
}

// takeSmall takes the small messages of its own that start batch, and returns how many.
func (s *source) takeSmall(batch []hal.Completion) (n int) {
	c, conn, whole := s.channel, batch[0].Conn, batch[0].Imm
	limit := min(c.size, len(entry{}.small))
	for batch = batch[:min(len(batch), s.credits)]; n < len(batch); n++ {
		in := &batch[n]
		if in.Kind != hal.Message || in.Conn != conn || in.Imm != whole || len(in.Data) > limit {
			break
		}
		if c.inbox.Full() {
			c.inbox.Grow()
		}
		e := c.inbox.Claim()
		if e.size = int32(len(in.Data)); e.source != s {
			e.source = s
		}
		if len(in.Data) == 8 {
			kernel.Word(e.small[:], in.Data)
		} else {
			copy(e.small[:], in.Data)
		}
	}
	if s.credits -= n; s.credits == 0 {
		s.repay()
	}
	if n > 0 && c.OnMessage != nil {
		c.OnMessage()
	}
	return n
}

// repay returns the credits that are owed.
func (s *source) repay() {
	if s.dropped && s.credits+s.owed == s.channel.credits {
		s.forget()
	} else if s.owed > 0 && !s.repaying && !s.dropped {
		s.repaying = true
		s.peer.reply(frameCredit, s)
	}
}

func (s *source) close(kind uint32) {
	s.drop()
	s.peer.reply(kind, s)
}

// drop forgets the stream. Its messages that have arrived whole stay valid.
func (s *source) drop() {
	s.leave()
	s.dropped, s.partial, s.peer.sources[s.number] = true, nil, nil
}

func (s *source) leave() {
	s.place.Remove()
	if s.patience == nil {
		return
	}
	s.patience.Stop()
	s.patience = nil
	if early := s.peer.mux.early; early[s.id].Front() == nil {
		delete(early, s.id)
	}
}

// reply is a frame to a sender. A stream has at most one of each kind waiting.
type reply struct {
	kind   uint32
	source *source
}

func (p *peer) reply(kind uint32, s *source) {
	if p.replies.Push(reply{kind, s}); !p.sendReplies() {
		p.link.Defer(&p.replier)
	}
}

func (p *peer) sendReplies() bool {
	for ; p.replies.Len() > 0; p.replies.Pop() {
		r := p.replies.At(0)
		s, body := r.source, p.header[:0]
		switch r.kind {
		case frameAccept:
			body = binary.LittleEndian.AppendUint32(body, uint32(s.credits))
			body = binary.LittleEndian.AppendUint32(body, uint32(s.channel.size))
		case frameCredit:
			body = binary.LittleEndian.AppendUint32(body, uint32(s.owed))
		}
		if p.link.Err() == nil && !p.link.TrySend(imm(r.kind, s.number), nil, body) {
			return false
		}
		if r.kind == frameCredit {
			s.credits, s.owed, s.repaying = s.credits+s.owed, 0, false
		}
	}
	return true
}
