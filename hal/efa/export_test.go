//go:build cgo

package efa

import "github.com/doorbell/doorbell/hal"

// OpenBare opens a device that package soft does not wrap.
func OpenBare(index int, given hal.Options) (hal.Device, error) {
	o, err := parseOptions(given)
	if err != nil {
		return nil, err
	}
	return adapters()[index].openBare(o)
}

// Inspect returns the number of a bare port's queue pair, its calls into C that posted, and its device's address handles.
func Inspect(p hal.Port) (qp uint32, calls, handles int) {
	return p.(*port).sends.qp.Number, p.(*port).queues.Calls, len(p.(*port).device.handles)
}

// Crash closes a bare port as the end of its process would, with no word to its peers.
func Crash(bare hal.Port) error {
	p := bare.(*port)
	for _, c := range p.conns {
		c.gone = true
	}
	return p.Close()
}
