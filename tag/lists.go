package tag

import (
	"slices"

	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/internal/fifo"
)

// Both sides keep their newest entries in a plain queue, and move them to tables only when
// a search misses its front. So traffic that is in order never pays for hashing.

// waiters is the receives that wait for a message.
type waiters struct {
	fresh   fifo.List[*node[receive]]
	indexed int
	classes []*class
}

// class is the receives that have one mask. A message is looked up once in each class.
type class struct {
	mask key
	table[receive]
}

// spareClasses is how many classes are kept although they are empty.
const spareClasses = 4

// find returns the oldest receive that a message with that key fits, or nil.
func (w *waiters) find(k key) *receive {
	if w.indexed > 0 {
		if r := w.lookUp(k); r != nil {
			return r
		}
	}
	front := w.fresh.Front()
	if front == nil {
		return nil
	}
	if r := front.Value.entry; k.and(r.mask) == r.node.key {
		return r
	}
	w.index()
	return w.lookUp(k)
}

func (w *waiters) lookUp(k key) (oldest *receive) {
	for _, c := range w.classes {
		if n := c.first(k.and(c.mask)); n != nil && (oldest == nil || older(n.serial, oldest.node.serial)) {
			oldest = n.entry
		}
	}
	return oldest
}

func (w *waiters) index() {
	var c *class
	for e := w.fresh.Front(); e != nil; e = w.fresh.Front() {
		r := e.Value.entry
		if c == nil || c.mask != r.mask {
			c = w.class(r.mask)
		}
		e.Remove()
		c.add(&r.node)
		r.class = c
		w.indexed++
	}
}

func (w *waiters) class(mask key) *class {
	for _, c := range w.classes {
		if c.mask == mask {
			return c
		}
	}
	w.classes = append(w.classes, &class{mask: mask})
	return w.classes[len(w.classes)-1]
}

// putBack adds a receive that may be older than the others.
func (w *waiters) putBack(r *receive) {
	w.fresh.Push(&r.node.place)
	w.index()
}

func (w *waiters) remove(r *receive) {
	c := r.class
	if c == nil {
		r.node.place.Remove()
		return
	}
	r.class = nil
	w.indexed--
	if c.remove(&r.node); c.count == 0 && len(w.classes) > spareClasses {
		w.classes = slices.DeleteFunc(w.classes, func(other *class) bool { return other == c })
	}
}

// all returns every receive, in no order.
func (w *waiters) all() (all []*receive) {
	w.index()
	for _, c := range w.classes {
		for i := range c.buckets {
			for e := c.buckets[i].Front(); e != nil; e = e.Next() {
				all = append(all, e.Value.entry)
			}
		}
	}
	return all
}

// message is one that has come before its receive.
type message struct {
	key     key
	imm     uint64
	serial  uint64
	in      *am.Inbound // nil once it is withdrawn
	engine  *Engine
	claimed bool
	err     error // why a claimed one was withdrawn

	fresh fifo.Elem[*message]
	nodes [len(views)]node[message]
}

// views is the masks under which messages are indexed. A receive that ignores some
// bits of the tag has to go through the messages of its context.
var views = [...]key{{everything, everything}, {everything, contextBits}, {0, contextBits}}

// unexpected is the messages that wait for a receive.
type unexpected struct {
	fresh  fifo.List[*message]
	tables [len(views)]table[message]
}

func (u *unexpected) empty() bool { return u.fresh.Front() == nil && u.tables[0].count == 0 }

// find returns the oldest message whose key is want under the mask, or nil.
func (u *unexpected) find(want, mask key) *message {
	if m := u.lookUp(want, mask); m != nil || u.fresh.Front() == nil {
		return m
	}
	if m := u.fresh.Front().Value; m.key.and(mask) == want {
		return m
	}
	u.index()
	return u.lookUp(want, mask)
}

func (u *unexpected) lookUp(want, mask key) *message {
	if u.tables[0].count == 0 {
		return nil
	}
	view := slices.Index(views[:], mask)
	if view < 0 {
		view = len(views) - 1
	}
	k := want.and(views[view])
	for n := u.tables[view].first(k); n != nil; n = next(n.place.Next(), k) {
		if n.entry.key.and(mask) == want {
			return n.entry
		}
	}
	return nil
}

func (u *unexpected) index() {
	for e := u.fresh.Front(); e != nil; e = u.fresh.Front() {
		e.Remove()
		for view, mask := range views {
			m := e.Value
			n := &m.nodes[view]
			n.key, n.serial, n.entry, n.place.Value = m.key.and(mask), m.serial, m, n
			u.tables[view].add(n)
		}
	}
}

func (u *unexpected) remove(m *message) {
	if m.fresh.Listed() {
		m.fresh.Remove()
		return
	}
	for view := range views {
		u.tables[view].remove(&m.nodes[view])
	}
}
