package afxdp

import (
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/roce"
)

// OpenBare opens a device that package soft does not wrap, so that each send is one on the wire.
func OpenBare(name string, options hal.Options) (hal.Device, error) { return openBare(name, options) }

// Report is the state of the process's engine.
type Report struct {
	roce.Stats
	MTU     int // the largest of its connections to other hosts
	Generic bool
}

// Inspect reports on the engine that is open.
func Inspect() (r Report) {
	engines.Lock()
	defer engines.Unlock()
	for _, e := range engines.byIndex {
		e.mu.Lock()
		for _, c := range e.byQP {
			if c.qp != nil && !c.local {
				r.Resent, r.Timeouts, r.RNR, r.MTU = r.Resent+c.qp.Resent, r.Timeouts+c.qp.Timeouts, r.RNR+c.qp.RNR, max(r.MTU, c.qp.MTU)
			}
		}
		r.Generic = e.nic.Mode == "generic"
		e.mu.Unlock()
	}
	return r
}
