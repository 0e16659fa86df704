//go:build cgo

package verbs

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
	"github.com/doorbell/doorbell/internal/ibv"
	"github.com/doorbell/doorbell/internal/memlock"
	"github.com/doorbell/doorbell/internal/rcwire"
)

// device is the NIC itself. Package soft wraps it.
type device struct {
	soft.NoRegions // for Alloc; the other three are below

	info     hal.DeviceInfo
	options  options
	context  *ibv.Context
	link     ibv.PortAttr
	path     ibv.Path // this end's part
	gid      [16]byte
	software bool

	mu       sync.Mutex
	ports    map[*wirePort]struct{}
	portDown *time.Timer
	closing  chan struct{}
	watchdog sync.WaitGroup
}

// try opens each device, to learn whether that works and what it can do.
func try(candidates []candidate, o options) {
	all, limit := ibv.List(), memlock.Findings(uint64(o[receiveBuffers])*rcwire.FrameSize, memlock.Unbounded)
	defer all.Close()
	for i := range candidates {
		c := &candidates[i]
		if c.iWARP {
			continue
		}
		c.info.Findings = append(c.info.Findings, limit...)
		context, err := all.Open(c.info.Name)
		if err != nil {
			ibv.Reject(&c.info, c.file, err)
			continue
		}
		context.Describe(&c.info)
		if c.info.Native = caps(context.Attr); !context.Attr.SharedQueues {
			c.info.Reject("unsupported", "it has no shared receive queues", "")
		}
		_ = context.Close() // nothing came from it
	}
}

func caps(a ibv.DeviceAttr) hal.Caps {
	native := hal.CapOrder | hal.CapStrict | hal.CapPut | hal.CapGet | hal.CapEvents
	if a.Atomics {
		native |= hal.CapAtomics
	}
	if a.CoherentAtomics {
		native |= hal.CapCoherent
	}
	return native
}

func open(c candidate, o options) (hal.Device, error) {
	d, err := openBare(c, o)
	if err != nil {
		return nil, fmt.Errorf("%w: %s: %w", hal.ErrUnusable, c.info.Name, err)
	}
	return soft.Wrap(d), nil
}

func openBare(c candidate, o options) (d *device, err error) {
	d = &device{info: c.info, options: o, software: c.software, gid: c.gid.Address.As16(), ports: make(map[*wirePort]struct{}), closing: make(chan struct{})}
	if d.context, err = ibv.Open(c.info.Name); err != nil {
		return nil, err
	}
	d.path = ibv.Path{
		Port: c.port.Number, GIDIndex: c.gid.Index, ServiceLevel: o[serviceLevel], TrafficClass: o[trafficClass],
		Timeout: o[ackTimeout], Forever: c.software, ReadsIn: min(d.context.Attr.MaxReadsIn, 16), Atomics: d.context.Attr.Atomics,
	}
	if d.link, err = d.context.Port(c.port.Number); err == nil {
		err = errors.Join(d.findPartition(), d.context.Watch(d.event))
	}
	if err != nil {
		return nil, errors.Join(err, d.context.Close())
	}
	d.info.Native = caps(d.context.Attr)
	d.info.Limits = hal.Limits{Inline: d.findInline(), MaxSend: rcwire.FrameSize, MaxTransfer: d.link.MaxMessage}
	if d.software {
		d.info.Limits.MaxTransfer = watchedTransfer
		d.watchdog.Go(d.watch)
	}
	return d, nil
}

// findPartition ignores the top bit of a key, which only says whether this is a full member.
func (d *device) findPartition() error {
	want := d.options[partitionKey]
	if want == unset {
		return nil
	}
	keys, err := d.context.PartitionKeys(d.path.Port)
	if d.path.PartitionIndex = slices.IndexFunc(keys, func(k uint16) bool { return int(k)&0x7fff == want&0x7fff }); d.path.PartitionIndex < 0 && err == nil {
		err = fmt.Errorf("port %d is not in partition %#x, only in %#x", d.path.Port, want, slices.DeleteFunc(keys, func(k uint16) bool { return k&0x7fff == 0 }))
	}
	return err
}

// findInline has to try, since a device does not say how much it can send inline.
func (d *device) findInline() int {
	queues, err := d.context.NewQueues(1, nil)
	if err != nil {
		return 0 // a port will say what is wrong
	}
	defer queues.Close()
	if queues.Share(1) != nil {
		return 0
	}
	for _, inline := range []int{220, 92, 32} { // with their headers, these fill 4, 2 and 1 of a NIC's 64-byte blocks
		if qp, err := queues.NewQP(1, inline); err == nil && qp.Destroy() == nil {
			return min(inline, qp.Inline)
		}
	}
	return 0
}

func (d *device) Info() hal.DeviceInfo { return d.info }

func (d *device) Register(buf []byte, access hal.Access) (*hal.Region, error) {
	remote := ibv.RemoteRead | ibv.RemoteWrite
	if d.path.Atomics {
		remote |= ibv.RemoteAtomic
	}
	return d.context.Expose(buf, access, remote)
}

func (d *device) Deregister(region *hal.Region) error { return ibv.Withdraw(region) }

func (d *device) Import(_ context.Context, encoded []byte) (*hal.Remote, error) {
	return rcwire.Import(encoded)
}

func (d *device) NewPort(bell hal.Bell) (hal.Port, error) {
	p := &wirePort{device: d, bell: bell, byQP: make(map[uint32]*conn)}
	p.refused = p.postFailed
	d.mu.Lock()
	defer d.mu.Unlock()
	d.ports[p] = struct{}{}
	return p, nil
}

// retryTime is how long a connection outlasts silence.
func (d *device) retryTime() time.Duration { return (4096 << d.path.Timeout) * (ibv.Retries + 1) }

func (d *device) event(e ibv.Event) {
	d.mu.Lock()
	defer d.mu.Unlock()
	switch {
	case e.Kind == ibv.QueuePairFailed:
		for p := range d.ports {
			p.failWhere(func(c *conn) bool { return c.qp.Number == e.Number }, e.Text)
		}
	case e.Kind == ibv.DeviceFailed:
		d.failAll(e.Text)
	case int(e.Number) != d.path.Port:
	case e.Kind == ibv.PortUp && d.portDown != nil:
		d.portDown.Stop()
		d.portDown = nil
	case e.Kind == ibv.PortDown && d.portDown == nil:
		// Busy connections ride out a flap of this length, so idle ones do too.
		d.portDown = time.AfterFunc(d.retryTime(), func() {
			d.mu.Lock()
			defer d.mu.Unlock()
			d.failAll(fmt.Sprintf("port %d is down", d.path.Port))
		})
	}
}

func (d *device) failAll(reason string) {
	for p := range d.ports {
		p.failWhere(func(*conn) bool { return true }, reason)
	}
}

func (d *device) Close() error {
	close(d.closing)
	d.watchdog.Wait()
	err := d.context.Close()
	if d.portDown != nil {
		d.portDown.Stop()
	}
	return err
}
