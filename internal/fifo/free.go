package fifo

// Free keeps spent objects for reuse by one goroutine. The most recently spent
// comes back first, since it is the likeliest to be in cache.
type Free[T any] struct{ spent []*T }

// Get returns a spent object, or nil if there is none.
func (f *Free[T]) Get() *T {
	n := len(f.spent) - 1
	if n < 0 {
		return nil
	}
	v := f.spent[n]
	f.spent = f.spent[:n]
	return v
}

// Len returns how many objects are kept.
func (f *Free[T]) Len() int { return len(f.spent) }

// Put keeps v for a later Get.
func (f *Free[T]) Put(v *T) { f.spent = append(f.spent, v) }
