package afxdp

import (
	"context"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
	"github.com/doorbell/doorbell/internal/rcwire"
	"github.com/doorbell/doorbell/internal/roce"
)

// device is one user of an interface's engine, with regions of its own. Package soft wraps it.
type device struct {
	soft.NoRegions // for Alloc; the other three are below
	iface
	options options
	engine  *engine
	memory  roce.Memory // under the engine's lock
	local   hal.Region  // stands for all memory that only this device touches, which needs no pinning
}

func (d *device) Info() hal.DeviceInfo { return d.info }

func (d *device) Register(buf []byte, access hal.Access) (*hal.Region, error) {
	if access >= hal.Source {
		return &d.local, nil
	}
	d.engine.mu.Lock()
	defer d.engine.mu.Unlock()
	key := rcwire.Key{Size: uint64(len(buf)), Access: access}
	key.Addr, key.RKey = d.memory.Expose(buf, access == hal.ReadOnly)
	return &hal.Region{Bytes: buf, Access: access, Key: key.Encode(), Handle: key.RKey}, nil
}

func (d *device) Deregister(r *hal.Region) error {
	if rkey, ok := r.Handle.(uint32); ok {
		d.engine.mu.Lock()
		defer d.engine.mu.Unlock()
		d.memory.Withdraw(rkey)
	}
	return nil
}

func (d *device) Import(_ context.Context, key []byte) (*hal.Remote, error) {
	return rcwire.Import(key)
}

func (d *device) NewPort(bell hal.Bell) (hal.Port, error) {
	p := &port{device: d, engine: d.engine, bell: bell, conns: make(map[hal.Conn]*conn)}
	p.asleep.Value = p
	return p, nil
}

func (d *device) Close() error { return d.engine.release() }
