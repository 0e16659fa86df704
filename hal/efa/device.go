//go:build cgo

package efa

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/memlock"
	"github.com/doorbell/doorbell/internal/rcwire"
)

// maxPacket bounds a packet, whatever the device takes. A receive has 16 bits for its length.
const maxPacket = 32 << 10

// device is the NIC itself. Package soft wraps it.
type device struct {
	soft.NoRegions // for Alloc; the other three are below
	adapter
	options
	context *ibv.Context
	attr    ibv.EFAAttr
	packet  int // the largest
	remote  int // the kinds of remote access; asking for others is an error

	alive context.Context
	die   context.CancelCauseFunc

	mu      sync.Mutex
	handles map[[16]byte]*handle
}

// handle is shared by all the connections to one GID, since a device has few.
type handle struct {
	ibv.Handle
	users int
}

// try opens each device, to learn whether that works and what it can do.
func try(adapters []adapter, o options) {
	all, limit := ibv.List(), memlock.Findings(uint64(o.receiveBuffers)*(8<<10), memlock.Unbounded)
	defer all.Close()
	for i := range adapters {
		a := &adapters[i]
		a.info.Findings = append(a.info.Findings, limit...)
		if context, err := all.Open(a.info.Name); err != nil {
			ibv.Reject(&a.info, a.file, err)
		} else if d, err := a.adopt(context, o); err != nil {
			a.info.Reject("no-provider", err.Error(), "install rdma-core 28 or later, as AWS's EFA installer does")
		} else {
			a.info = d.info
			context.Describe(&a.info)
			_ = d.Close() // nothing came from it
		}
	}
}

func (a *adapter) open(o options) (hal.Device, error) {
	d, err := a.openBare(o)
	if err != nil {
		return nil, err
	}
	return soft.Wrap(d), nil
}

func (a *adapter) openBare(o options) (*device, error) {
	opened, err := ibv.Open(a.info.Name)
	if err != nil {
		return nil, err
	}
	return a.adopt(opened, o)
}

// adopt closes opened if it fails.
func (a *adapter) adopt(opened *ibv.Context, o options) (*device, error) {
	d := &device{adapter: *a, options: o, context: opened, handles: make(map[[16]byte]*handle)}
	d.alive, d.die = context.WithCancelCause(context.Background())
	link, err := d.context.Port(1)
	if err == nil {
		d.attr, err = d.context.EFA()
	}
	if err == nil {
		err = d.context.Watch(func(e ibv.Event) {
			if e.Kind == ibv.DeviceFailed {
				d.die(fmt.Errorf("the device has failed: %s; see dmesg", e.Text))
			}
		})
	}
	if err != nil {
		return nil, errors.Join(err, d.Close())
	}
	if d.attr.Read {
		d.info.Native, d.remote = hal.CapGet, ibv.RemoteRead
	}
	if d.attr.Write {
		d.info.Native, d.remote = d.info.Native|hal.CapPut|hal.CapEvents, d.remote|ibv.RemoteWrite
	}
	d.packet = min(link.MaxMessage, maxPacket)
	d.info.Limits = hal.Limits{MaxSend: d.packet - headerSize, MaxTransfer: d.attr.MaxTransfer}
	return d, nil
}

func (d *device) Info() hal.DeviceInfo { return d.info }

func (d *device) Register(buf []byte, access hal.Access) (*hal.Region, error) {
	return d.context.Expose(buf, access, d.remote)
}

func (d *device) Deregister(r *hal.Region) error { return ibv.Withdraw(r) }

func (d *device) Import(_ context.Context, key []byte) (*hal.Remote, error) {
	return rcwire.Import(key)
}

// reach returns the handle for a GID. A target needs the origin's too, or its device refuses reads and writes.
func (d *device) reach(gid [16]byte) (ibv.Handle, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.handles[gid] == nil {
		created, err := d.context.NewHandle(gid)
		switch peer := netip.AddrFrom16(gid); {
		case errors.Is(err, unix.EINVAL):
			return created, fmt.Errorf("%w: its device does not accept the address %v; EFA stays within one availability zone and one VPC: %w", hal.ErrUnusable, peer, err)
		case err != nil:
			return created, fmt.Errorf("no address handle for %v, beside the %d in use here; all processes share the device's: %w", peer, len(d.handles), err)
		}
		d.handles[gid] = &handle{Handle: created}
	}
	d.handles[gid].users++
	return d.handles[gid].Handle, nil
}

func (d *device) leave(gid [16]byte) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.handles[gid].users--; d.handles[gid].users == 0 {
		_ = d.handles[gid].Destroy() // it fails only if the device has gone
		delete(d.handles, gid)
	}
}

func (d *device) Close() error {
	d.die(hal.ErrClosed)
	return d.context.Close()
}
