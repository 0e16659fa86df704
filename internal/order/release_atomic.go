//go:build !amd64 || race

package order

import "sync/atomic"

// StoreRelease stores v after all earlier loads and stores. It is an STLR on
// arm64, and the form that the race detector understands.
func StoreRelease(p *uint64, v uint64) { atomic.StoreUint64(p, v) }
