package am

import (
	"github.com/doorbell/doorbell/events"
)

// entry is a whole message in a channel's inbox. It fills one cache line.
type entry struct {
	source *source
	large  *[]byte // holds the message, unless it fits in small
	size   int32
	small  [44]byte
}

// Len returns how many messages are waiting.
func (c *Channel) Len() int { return c.inbox.Len() }

// Front lends the oldest message until Pop. There must be one.
func (c *Channel) Front() (data []byte, origin *events.Endpoint) {
	e := c.inbox.At(0)
	if e.large != nil {
		return *e.large, &e.source.origin
	}
	return e.small[:e.size:e.size], &e.source.origin
}

// Pop drops the oldest message, and gives its credit back.
func (c *Channel) Pop() {
	e := c.inbox.At(0)
	if e.large != nil {
		c.free.Put(e.large)
		e.large = nil
	}
	c.inbox.Drop()
	e.source.release()
}

// PopSmall is Pop if that is only a matter of counting, and small enough to inline.
func (c *Channel) PopSmall() bool {
	e := c.inbox.At(0)
	s := e.source
	if e.large != nil || s.owed+1 >= s.batch || s.credits == 0 {
		return false
	}
	s.owed++
	c.inbox.Drop()
	return true
}

// Swap pops the oldest message and returns it, the caller's to keep. It takes
// spare in exchange, and so copies only a small message.
func (c *Channel) Swap(spare []byte) (data []byte, origin *events.Endpoint) {
	data, origin = c.Front()
	if large := c.inbox.At(0).large; large != nil {
		*large = spare
	} else {
		data = append(spare[:0], data...)
	}
	c.Pop()
	return data, origin
}

// buffer returns memory for a message. It rounds up, so that growing sizes allocate rarely.
func (c *Channel) buffer(size int) *[]byte {
	b := c.free.Get()
	if b == nil {
		b = new([]byte)
	}
	if cap(*b) < size {
		*b = make([]byte, min(c.size, size+size/4))
	}
	*b = (*b)[:size]
	return b
}
