package order

import "sync/atomic"

// Fence orders all earlier loads and stores before all later ones.
func Fence() {
	// A locked instruction on the stack is cheaper than MFENCE, and inlines.
	var word uint32
	atomic.SwapUint32(&word, 0)
}

// LoadFence orders earlier loads before later loads, as amd64 always does.
func LoadFence() {}
