// Package soft supplies in software, once for all backends, what a NIC lacks. A
// backend implements hal.Device for what its hardware does, declares that in its
// DeviceInfo, and returns [Wrap] of it from its driver's Open.
//
// The work at a target belongs to its port's responder. A Poll runs the
// responder, and a goroutine does when nobody polls, so that one-sided
// operations complete while the target's program computes or sleeps.
package soft

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/doorbell/doorbell/hal"
)

// Wrap returns a device that keeps the whole contract of package hal, on one that
// needs only to send. The wrapped device, the wire, has less to do:
//
//   - Sends must be reliable, and of any size up to its Limits.MaxSend, from 64. They
//     have no Header. Without hal.CapOrder they may arrive in any order. RemoteDone
//     means that the peer's Poll will find the message even if this end now closes.
//   - It gets only valid descriptors, of the kinds that it has declared and within
//     its limits. Its keys have at most 200 bytes. Data over Limits.Inline comes with its Region.
//   - It needs no completions for a connection that has broken or been disconnected.
//   - Its ports are never polled while messages are on loan to others, nor called
//     by two goroutines at once but for Connect. Their Cancel may do nothing, and
//     a cancelled put completes only once it cannot land after a later send.
//   - If it has no one-sided operations and copies every send, it needs no
//     regions, and can embed [NoRegions].
func Wrap(wire hal.Device) hal.Device {
	d := &device{wire: wire, info: wire.Info()}
	d.bare = d.info.Limits
	if d.bare.MaxTransfer < slotSize(d.bare) {
		d.info.Native &^= oneSided
	}
	d.regions.deviceAtomics = d.info.Native.AtomicsApart()
	inline := max(hal.MinInline, min(d.bare.MaxSend, maxRecord)-recordHeader-Overhead)
	d.info.Limits = hal.Limits{Inline: inline, MaxSend: inline}
	return d
}

const oneSided = hal.CapPut | hal.CapGet | hal.CapAtomics | hal.CapEvents

// NoRegions is the memory methods of a wire that needs none.
type NoRegions struct{}

// Alloc is never called.
func (NoRegions) Alloc(int, hal.Access) (*hal.Region, error) { return nil, errors.ErrUnsupported }

// Register is never called.
func (NoRegions) Register([]byte, hal.Access) (*hal.Region, error) { return nil, errors.ErrUnsupported }

// Deregister is never called.
func (NoRegions) Deregister(*hal.Region) error { return errors.ErrUnsupported }

// Import is never called.
func (NoRegions) Import(context.Context, []byte) (*hal.Remote, error) {
	return nil, errors.ErrUnsupported
}

type device struct {
	wire    hal.Device
	info    hal.DeviceInfo
	bare    hal.Limits // the wire's own
	regions Regions
	pinned  pinned
	closed  atomic.Bool
}

// exposed is the Handle of a region.
type exposed struct {
	served *hal.Region
	native *hal.Region // nil if the wire does not know it
}

// imported is the Handle of a remote region.
type imported struct {
	id     regionID
	native *hal.Remote
	stale  atomic.Bool // its owner has said so
}

var errDeviceClosed = fmt.Errorf("device: %w", hal.ErrClosed)

func (d *device) Info() hal.DeviceInfo { return d.info }

func (d *device) Alloc(size int, access hal.Access) (*hal.Region, error) {
	if err := hal.CheckRegion(size, access); err != nil {
		return nil, err
	}
	mem, err := anonymous(size)
	if err != nil {
		return nil, err
	}
	r, err := d.Register(mem.bytes, access)
	if err != nil {
		return nil, errors.Join(err, mem.free())
	}
	r.Free = func() error {
		if err := d.Deregister(r); err != nil && !errors.Is(err, hal.ErrClosed) {
			return err // the device may still write there
		}
		return mem.free()
	}
	return r, nil
}

func (d *device) Register(buf []byte, access hal.Access) (*hal.Region, error) {
	if d.closed.Load() {
		return nil, errDeviceClosed
	}
	served, err := d.regions.Register(buf, access)
	if err != nil {
		return nil, err
	}
	e, key := &exposed{served: served}, append(served.Key, 0) // then the length of the wire's key, and that
	if d.info.Native&oneSided != 0 && len(buf) > 0 {
		if e.native, err = d.wire.Register(buf, access); err != nil {
			return nil, errors.Join(err, d.regions.Deregister(served))
		}
		d.pinned.add(e.native)
		key = slices.Concat(served.Key, []byte{byte(len(e.native.Key))}, e.native.Key)
	}
	return &hal.Region{Bytes: buf, Access: access, Key: key, Attach: served.Attach, Handle: e}, nil
}

func (d *device) Deregister(r *hal.Region) error {
	e, ok := r.Handle.(*exposed)
	if !ok {
		return fmt.Errorf("%w: the region is another device's", hal.ErrInvalid)
	}
	if err := d.regions.Deregister(e.served); err != nil || e.native == nil || !d.pinned.remove(e.native) {
		return err
	}
	return d.wire.Deregister(e.native)
}

// Import does without the wire's part of a key where only one end has one-sided operations.
func (d *device) Import(ctx context.Context, key []byte) (*hal.Remote, error) {
	if len(key) <= keySize || len(key) != keySize+1+int(key[keySize]) {
		return nil, fmt.Errorf("%w: these %d bytes are no key", hal.ErrKey, len(key))
	}
	remote, err := Import(key[:keySize])
	if err != nil {
		return nil, err
	}
	if d.info.Native&oneSided != 0 && key[keySize] > 0 {
		native, err := d.wire.Import(ctx, key[keySize+1:])
		if err != nil {
			return nil, err
		}
		remote.Handle.(*imported).native, remote.Release = native, native.Release
	}
	return remote, nil
}

func (d *device) NewPort(bell hal.Bell) (hal.Port, error) {
	if d.closed.Load() {
		return nil, errDeviceClosed
	}
	return newPort(&d.regions, d, bell, d.info.Limits, d.wire.NewPort)
}

func (d *device) Close() error {
	if d.closed.Swap(true) {
		return nil
	}
	d.regions.Close()
	var errs []error
	for _, r := range d.pinned.clear() {
		errs = append(errs, d.wire.Deregister(r.Region))
	}
	return errors.Join(append(errs, d.wire.Close())...)
}
