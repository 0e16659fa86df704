package am

import (
	"encoding/binary"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/doorbell/doorbell/events"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/fifo"
)

// ID names a handler of one endpoint.
type ID uint16

// Handler takes an active message, inside its Worker's Advance. It must not block, and
// must not use that Worker, or wait for a call of the Shared API, but through m. Its
// error or its panic goes to the sender, wrapped in ErrHandler.
type Handler func(m *Message) error

// MaxHeader bounds the header of an active message.
const MaxHeader = 256

// The header on the wire is the handler's id in 32 bits and the number of the call in
// 32, then the user's. The number is zero if the sender wants to hear only of a failure.
const prefixSize = 8

// Handlers is the active messages of one Worker, both ways. One origin's messages
// are handled in the order of their sending, but those that wait for their handler hold up no other id.
type Handlers struct {
	worker  *events.Worker
	byID    []Handler // nil also while early messages wait
	message Message   // the one that is lent
	early   map[ID]*early
	free    fifo.Free[landing]
	replies *Dialer

	// OnLost, if set, runs as a handler does when the connection to an endpoint that
	// has been sent to or watched fails, which is after its last message.
	OnLost func(events.Endpoint, error)

	origin
}

// early is the messages that wait for one handler.
type early struct {
	messages []*Inbound
	handler  Handler
	patience *time.Timer
}

// NewHandlers returns a set of handlers, which talks to those of that name on other
// Workers. Programs call doorbell.Worker.Messages.
func NewHandlers(mux *Mux, name string) *Handlers {
	h := &Handlers{worker: mux.worker, early: make(map[ID]*early)}
	h.message.handlers, h.calls, h.nextCall = h, make(map[uint32]*call), FirstNumber
	h.requests = mux.Listen(name, Prompt, (*target)(h))
	h.replies = mux.Listen(name+", replies", Prompt, (*answers)(h))
	h.requests.OnFail = h.lost
	return h
}

// Handle sets the handler of an id, or removes it if that is nil. A message that comes
// before its handler waits up to events.Patience, and then fails at its sender.
func (h *Handlers) Handle(id ID, handler Handler) {
	h.worker.Enter()
	defer h.worker.Leave()
	h.byID = append(h.byID, make([]Handler, max(0, int(id)+1-len(h.byID)))...)
	if e := h.early[id]; e == nil {
		h.byID[id] = handler
	} else if e.handler = handler; handler != nil {
		h.worker.Schedule(func() { h.release(id, e) })
	}
}

// release runs or fails the messages that have waited.
func (h *Handlers) release(id ID, e *early) {
	if h.early[id] != e {
		return
	}
	delete(h.early, id)
	if e.patience.Stop(); e.handler != nil {
		h.byID[id] = e.handler
	}
	for _, in := range e.messages {
		if in != nil && e.handler != nil {
			h.deliver(in, e.handler)
		} else if in != nil {
			h.lend(in.From(), in.Header, nil).answer(fmt.Errorf("%w after %v", events.ErrNotFound, events.Patience))
			in.Discard()
		}
	}
}

// target is Handlers as its channel sees it.
type target Handlers

func (t *target) Whole(from *events.Endpoint, header int, run []hal.Completion) (n int) {
	h := (*Handlers)(t)
	if header < prefixSize {
		return len(run)
	}
	m, running := &h.message, false
	defer func() { // once for all, which costs less than Message.run would
		if running {
			m.landLent(m.panicked(recover()))
			n++
		}
	}()
	for ; n < len(run); n++ {
		frame := run[n].Data
		h.lend(from, frame[:header:header], frame[header:])
		if int(m.id) >= len(h.byID) || h.byID[m.id] == nil {
			break
		}
		running = true
		err := h.byID[m.id](m)
		if running = false; err != nil || m.call != 0 || m.landed != nil {
			m.landLent(failed(err))
		}
	}
	return n
}

func (t *target) Arrived(in *Inbound) {
	h := (*Handlers)(t)
	if len(in.Header) < prefixSize {
		in.Discard()
		return
	}
	id := ID(binary.LittleEndian.Uint16(in.Header))
	if int(id) < len(h.byID) && h.byID[id] != nil {
		h.deliver(in, h.byID[id])
		return
	}
	e := h.early[id]
	if e == nil {
		e = new(early)
		e.patience = time.AfterFunc(events.Patience, func() { h.worker.Schedule(func() { h.release(id, e) }) })
		h.early[id] = e
	}
	in.Note, e.messages = len(e.messages), append(e.messages, in)
}

func (t *target) Withdrawn(in *Inbound, _ error) {
	t.early[ID(binary.LittleEndian.Uint16(in.Header))].messages[in.Note.(int)] = nil
}

// deliver runs the handler of a message that is held whole, or is only offered.
func (h *Handlers) deliver(in *Inbound, handler Handler) {
	data, whole := in.Held()
	m := h.lend(in.From(), in.Header, data)
	if whole {
		m.landLent(m.run(handler))
		in.Discard()
		return
	}
	m.Data, m.Size = nil, in.Size
	if err := m.run(handler); err != nil {
		m.abandon(err)
		in.Discard()
	} else if m.landed == nil {
		m.answer(fmt.Errorf("%w, since it named no buffer for %d bytes", ErrDeclined, in.Size))
		in.Discard()
	} else {
		l := h.free.Get()
		if l == nil {
			l = new(landing)
		}
		*l, m.into, m.landed = landing(*m), nil, nil
		in.Land(in.Size, l)
	}
}

func (h *Handlers) lend(from *events.Endpoint, header, data []byte) *Message {
	m, prefix := &h.message, binary.LittleEndian.Uint64(header)
	m.From, m.Header, m.Data, m.Size = *from, header[prefixSize:], data, len(data)
	m.id, m.call, m.answered = ID(prefix), uint32(prefix>>32), false
	return m
}

// Message is what a Handler is given. It and its slices are good only until the
// handler returns, and its methods never block.
type Message struct {
	From   events.Endpoint
	Header []byte

	// Size is that of the payload. Data is the payload if that has up to MaxLent
	// bytes, and otherwise nil: the handler then calls Land, or declines by not doing so.
	Size int
	Data []byte

	handlers *Handlers
	id       ID
	call     uint32
	answered bool
	into     []byte
	landed   func(*Message, error) error
}

// Land has the payload, of any size, copied to the start of buf. After the handler, landed
// runs once, as a handler does, with that as m.Data. It gets an error instead if the handler
// then fails, or if the sender cancels or is lost. The library owns buf until then.
func (m *Message) Land(buf []byte, landed func(m *Message, err error) error) error {
	switch {
	case landed == nil || m.landed != nil:
		return fmt.Errorf("%w: a message lands once, and needs a callback", hal.ErrInvalid)
	case len(buf) < m.Size:
		return fmt.Errorf("%w: a payload of %d bytes for a buffer of %d", hal.ErrTooLarge, m.Size, len(buf))
	}
	m.into, m.landed = buf[:m.Size], landed
	return nil
}

// The budgets of Stream.Copy.
const (
	// MaxInjected bounds the injected messages that wait for one endpoint, counting 256 bytes more for each.
	MaxInjected = 256 << 10

	// MaxReplies bounds the replies that wait for one endpoint, likewise. Those of up to
	// SmallReply bytes always fit.
	MaxReplies = 256 << 20
	SmallReply = 1 << 10
)

// Reply sends a copy of data as the answer to a Call, and does nothing for other messages.
// A Call that gets no Reply is answered with no bytes.
func (m *Message) Reply(data []byte) error {
	if m.answered {
		return fmt.Errorf("%w: the message has been answered", hal.ErrInvalid)
	}
	var err error
	if m.call != 0 {
		err = m.handlers.reply(m.From, m.call, replyDone, data)
	}
	m.answered = err == nil
	return err
}

// Later lets the answer wait beyond the handler's return. The function that it returns sends
// a copy of the reply, or the error. It is safe from any goroutine, and must be called once.
func (m *Message) Later() func(reply []byte, err error) {
	later := &Message{From: m.From, handlers: m.handlers, id: m.id, call: m.call, answered: m.answered}
	m.answered = true
	return func(reply []byte, err error) {
		reply = slices.Clone(reply)
		later.handlers.worker.Schedule(func() {
			if err != nil {
				later.answer(failed(err))
			} else if !later.answered {
				later.answer(later.Reply(reply))
			}
		})
	}
}

// Inject is Handlers.Inject, for use within a handler.
func (m *Message) Inject(to events.Endpoint, id ID, header, data []byte) error {
	if m.handlers.tryInject(to, id, header, data) {
		return nil
	}
	return m.handlers.injectLater(to, id, header, data)
}

// run calls a user's function, and turns its panic into an error.
func (m *Message) run(handler Handler) (err error) {
	returned := false
	defer func() {
		if !returned {
			err = m.panicked(recover())
		}
	}()
	err, returned = handler(m), true
	return failed(err)
}

// failed wraps a handler's error, if there is one.
func failed(err error) error {
	if err != nil {
		return fmt.Errorf("%w: %w", ErrHandler, err)
	}
	return nil
}

func (m *Message) panicked(value any) error {
	m.handlers.worker.Node().Log.Error("doorbell: a handler panicked",
		"handler", m.id, "origin", m.From.String(), "panic", value, "stack", string(debug.Stack()))
	return fmt.Errorf("%w: it panicked: %v", ErrHandler, value)
}

// landLent follows the handler of a payload that was lent.
func (m *Message) landLent(err error) {
	if err != nil || m.landed == nil {
		m.abandon(err)
		return
	}
	copy(m.into, m.Data)
	m.answer(m.callLanded(nil))
}

// abandon answers a message that will not land.
func (m *Message) abandon(err error) {
	if m.landed != nil {
		_ = m.callLanded(err) // the first error is the one to report
	}
	m.answer(err)
}

func (m *Message) callLanded(err error) error {
	if m.Data = nil; err == nil {
		m.Data = m.into
	}
	err = m.run(func(m *Message) error { return m.landed(m, err) })
	m.into, m.landed = nil, nil
	return err
}

// answer tells the sender how the message ended, if it wants to know or there was an error.
func (m *Message) answer(err error) {
	h := m.handlers
	if err != nil {
		if m.answered {
			m.call = 0 // the call is over, so its sender's next one hears of it
		}
		err = fmt.Errorf("handler %d at %v: %w", m.id, h.worker.Endpoint(), err)
		_ = h.reply(m.From, m.call, replyFailed, AppendError(nil, err)) // it fails only if the sender is lost
	} else if m.call != 0 && !m.answered {
		_ = h.reply(m.From, m.call, replyDone, nil)
	}
	m.answered = true
}

// landing is a Message whose payload is on its way.
type landing Message

func (l *landing) Fill(offset int, data []byte) { copy(l.into[offset:], data) }

func (l *landing) Landed(_ *Inbound, err error) {
	m := (*Message)(l)
	if failure := m.callLanded(err); err == nil {
		m.answer(failure)
	}
	m.Header, m.Data = nil, nil
	m.handlers.free.Put(l)
}

// The header of a reply is the number of its call in 32 bits, then one of these in 32.
const (
	replyDone   = iota // its data is the handler's
	replyFailed        // its data is an error
	replySize   = 8
)

func (h *Handlers) reply(to events.Endpoint, call uint32, status byte, data []byte) error {
	s, err := h.replies.Watch(to)
	if err != nil {
		return err
	}
	if h.words.Set(0, uint64(status)<<32|uint64(call)); s.InjectWords(&h.words, 1, data) {
		return nil
	}
	budget := MaxReplies
	if len(data) <= SmallReply && call != 0 {
		budget = hal.MaxRegion
	}
	return s.Copy(h.words[:replySize], data, budget)
}
