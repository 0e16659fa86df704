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
