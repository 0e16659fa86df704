package fifo

// Elem is a place in a List. It is embedded in the value that it stands for.
type Elem[T any] struct {
	Value      T
	prev, next *Elem[T]
	list       *List[T]
}

// Next returns the element behind e, or nil.
func (e *Elem[T]) Next() *Elem[T] { return e.next }

// Listed reports whether e is in a list.
func (e *Elem[T]) Listed() bool { return e.list != nil }

// Remove takes e out of the list that it is in, if any.
func (e *Elem[T]) Remove() {
	l := e.list
	if l == nil {
		return
	}
	if e.prev == nil {
		l.front = e.next
	} else {
		e.prev.next = e.next
	}
	if e.next == nil {
		l.back = e.prev
	} else {
		e.next.prev = e.prev
	}
	e.prev, e.next, e.list = nil, nil, nil
}

// List is a queue that its elements can leave from any position, as cancelled
// work must. The zero List is empty.
type List[T any] struct{ front, back *Elem[T] }

// Front returns the oldest element, or nil.
func (l *List[T]) Front() *Elem[T] { return l.front }

// Push adds e, which is in no list, as the newest element.
func (l *List[T]) Push(e *Elem[T]) {
	e.list, e.prev = l, l.back
	if l.back == nil {
		l.front = e
	} else {
		l.back.next = e
	}
	l.back = e
}
