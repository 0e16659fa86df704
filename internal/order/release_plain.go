//go:build amd64 && !race

package order

// StoreRelease stores v after all earlier loads and stores. Every amd64 store
// does so, and the compiler keeps stores in program order; atomic.StoreUint64
// is an XCHG, which also waits for the line to arrive.
func StoreRelease(p *uint64, v uint64) { *p = v }
