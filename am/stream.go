package am

import (
	"encoding/binary"
	"fmt"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// MaxBacklog bounds the sends that wait on one stream.
const MaxBacklog = 1 << 18

// Stream sends messages, in order, to one channel.
type Stream struct {
	credits int
	direct  int // the largest message that may skip the backlog now, or -1
	link    *events.Link
	whole   uint32 // the immediate of a frameWhole

	// OnFail, if set, runs inside Advance when the stream fails.
	OnFail func(error)

	peer    *peer
	number  uint32
	id      string
	state   streamState
	size    int
	closing bool
	err     error
	opened  *events.Request

	backlog fifo.List[*send]
	queued  int
	pumper  events.Deferred
	free    fifo.Free[send]
}

type streamState uint8

const (
	streamNew streamState = iota

	streamOpen // frameOpen has gone
	streamOver // nothing more goes out
)

// send is a message in the backlog.
type send struct {
	stream  *Stream
	data    []byte // what is left to send
	begun   bool   // its first fragment has gone
	aborted bool
	request *events.Request
	copied  []byte         // backs data for TrySend
	promise events.Request // and stands in for its request
	place   fifo.Elem[*send]
}

// Open starts a stream to the channel with that id. It can be sent on at once,
// and r, which may be nil, ends when the channel has answered. If that does not
// exist within events.Patience, the stream fails.
func (m *Mux) Open(to events.Endpoint, id string, r *events.Request) (*Stream, error) {
	if err := checkID(id); err != nil {
		return nil, err
	}
	link, err := m.worker.Link(to)
	if err != nil {
		return nil, err
	}
	p := link.Receiver().(*peer)
	if len(p.unused) == 0 {
		if len(p.streams) == MaxStreams {
			return nil, fmt.Errorf("%w: %d senders are open to %v", hal.ErrFull, MaxStreams, to)
		}
		p.unused, p.streams = append(p.unused, uint32(len(p.streams))), append(p.streams, nil)
	}
	last := len(p.unused) - 1
	s := &Stream{direct: -1, link: link, peer: p, number: p.unused[last], id: id, size: MaxSize, opened: r}
	if err := events.Begin(m.worker, r, (*opening)(s)); err != nil {
		return nil, err
	}
	s.whole, s.pumper.Run = imm(frameWhole, s.number), s.pump
	p.unused, p.streams[s.number] = p.unused[:last], s
	s.kick()
	return s, nil
}

// opening is a Stream as the request of its Open sees it.
type opening Stream

func (o *opening) Cancel() { (*Stream)(o).Close() }

// Err returns why the stream takes no more messages, or nil.
func (s *Stream) Err() error { return s.err }

// Inject sends a message that fits one frame, if that can be done at once.
func (s *Stream) Inject(data []byte) bool {
	if s.credits > 0 && len(data) <= s.direct && s.link.Inject(s.whole, data) {
		s.credits--
		return true
	}
	return false
}

// TrySend sends a copy of data, or returns hal.ErrFull itself if it has to wait
// for credit. The end of a large message may leave in later calls of Advance.
func (s *Stream) TrySend(data []byte) error {
	if s.Inject(data) {
		return nil
	}
	if err := s.check(data); err != nil {
		return err
	}
	if s.credits == 0 || s.queued > 0 || len(data) <= s.link.Inline() {
		return hal.ErrFull
	}
	m := s.newSend()
	if err := events.Begin(s.peer.mux.worker, &m.promise, m); err != nil {
		return err
	}
	events.Promise(&m.promise)
	if s.enqueue(m, data, &m.promise); m.place.Listed() {
		m.copied = append(m.copied[:0], m.data...)
		m.data = m.copied
	}
	return nil
}

// Send sends data when it can. The stream owns data until r, which may not be
// nil, is done; the message is then with the device.
func (s *Stream) Send(data []byte, r *events.Request) error {
	if err := s.check(data); err != nil {
		return err
	}
	if s.queued == MaxBacklog {
		return fmt.Errorf("%w: %d sends are waiting", hal.ErrFull, MaxBacklog)
	}
	m := s.newSend()
	if err := events.Begin(s.peer.mux.worker, r, m); err != nil {
		return err
	}
	s.enqueue(m, data, r)
	return nil
}

func (s *Stream) check(data []byte) error {
	if s.err == nil && len(data) > s.size {
		return s.tooLarge(data)
	}
	return s.err
}

func (s *Stream) tooLarge(data []byte) error {
	return fmt.Errorf("%w: a message of %d bytes, limit %d", hal.ErrTooLarge, len(data), s.size)
}

// Close ends the stream after the messages in its backlog.
func (s *Stream) Close() {
	if s.err == nil {
		s.closing, s.err = true, fmt.Errorf("sender: %w", hal.ErrClosed)
		s.answer(hal.ErrCanceled)
		s.kick()
	}
}

func (s *Stream) newSend() *send {
	m := s.free.Get()
	if m == nil {
		m = &send{stream: s}
		m.place.Value = m
	}
	return m
}

func (s *Stream) enqueue(m *send, data []byte, r *events.Request) {
	m.data, m.begun, m.aborted, m.request = data, false, false, r
	s.backlog.Push(&m.place)
	s.queued++
	s.kick()
}

func (s *Stream) kick() {
	if !s.pump() {
		s.link.Defer(&s.pumper)
	}
}

// pump sends what it can. It reports false if it waits for room, as against credit.
func (s *Stream) pump() bool {
	s.direct = -1
	if s.state == streamOver || s.link.Err() != nil {
		return true
	}
	if s.state == streamNew {
		if !s.link.TrySend(imm(frameOpen, s.number), nil, []byte(s.id)) {
			return false
		}
		s.state = streamOpen
	}
	for e := s.backlog.Front(); e != nil; e = s.backlog.Front() {
		m := e.Value
		if !m.begun && s.credits == 0 {
			return true
		}
		err := error(nil)
		if !m.begun && len(m.data) > s.size {
			err = s.tooLarge(m.data)
		} else if !m.push() {
			return false
		}
		m.finish(err)
	}
	if !s.closing {
		s.direct = min(s.size, s.link.Inline())
		return true
	}
	if !s.link.TrySend(imm(frameBye, s.number), nil, nil) {
		return false
	}
	s.state = streamOver
	return true
}

// push sends m's frames, and reports whether the last has gone.
func (m *send) push() bool {
	s := m.stream
	if m.aborted {
		return s.link.TrySend(imm(frameAbort, s.number), nil, nil)
	}
	for !m.begun || len(m.data) > 0 {
		kind, header := uint32(frameMore), s.peer.header[:0]
		if !m.begun {
			if kind = frameWhole; len(m.data) > s.link.Inline() {
				kind, header = frameFirst, binary.LittleEndian.AppendUint32(header, uint32(len(m.data)))
			}
		}
		n := min(len(m.data), s.link.Inline())
		if kind == frameFirst {
			n -= 64 // room for the size, which keeps later fragments on cache lines
		}
		if !s.link.TrySend(imm(kind, s.number), header, m.data[:n]) {
			return false
		}
		if m.data = m.data[n:]; !m.begun {
			m.begun = true
			s.credits--
		}
	}
	return true
}

func (m *send) finish(err error) {
	r := m.request
	m.data, m.request = nil, nil
	m.place.Remove()
	m.stream.queued--
	m.stream.free.Put(m)
	events.Finish(r, err)
}

// Cancel implements events.Canceler. No part of a cancelled message is delivered.
func (m *send) Cancel() {
	if m.begun {
		r := m.request
		m.data, m.request, m.aborted = nil, nil, true
		events.Finish(r, hal.ErrCanceled)
	} else {
		m.finish(hal.ErrCanceled)
	}
	m.stream.kick()
}

func (s *Stream) fromReceiver(kind uint32, data []byte) error {
	p := s.peer
	switch {
	case s.state == streamNew:
		return protocolError("a reply for stream %d, which is not open", s.number)
	case kind == frameAccept && len(data) == 8:
		s.credits, s.size = int(binary.LittleEndian.Uint32(data)), int(binary.LittleEndian.Uint32(data[4:]))
		s.answer(nil)
	case kind == frameCredit && len(data) == 4:
		s.credits += int(binary.LittleEndian.Uint32(data))
	case kind == frameClosed, kind == frameNotFound:
		p.streams[s.number], p.unused = nil, append(p.unused, s.number)
		if kind == frameClosed {
			s.fail(fmt.Errorf("%s at %v: %w", s.id, p.endpoint, hal.ErrClosed))
		} else {
			s.fail(fmt.Errorf("%s at %v: %w after %v", s.id, p.endpoint, events.ErrNotFound, events.Patience))
		}
	default:
		return protocolError("reply %d of %d bytes", kind, len(data))
	}
	s.kick()
	return nil
}

// answer ends the request of Open.
func (s *Stream) answer(err error) {
	r := s.opened
	s.opened = nil
	events.Finish(r, err)
}

func (s *Stream) fail(err error) {
	s.state, s.direct = streamOver, -1
	if s.err == nil {
		s.err = err
	}
	s.answer(err)
	for s.backlog.Front() != nil {
		s.backlog.Front().Value.finish(err)
	}
	if s.OnFail != nil {
		s.OnFail(err)
	}
}
