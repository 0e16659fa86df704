// Package shm is the backend for processes on one host. Importing it registers it.
//
// Memory is sealed memfds, passed over an abstract Unix socket. So it leaves no
// file behind, and needs no rights, no space in /dev/shm and no shared pid
// namespace; only a shared network namespace, which is what scopes such sockets.
//
// Peers map each other's allocated regions. Registered memory cannot be mapped,
// and is served by package soft.
package shm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"sync"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
	"github.com/doorbell/doorbell/internal/order"
	"github.com/doorbell/doorbell/internal/sockets"
)

// name is that of the backend and of its one device.
const name = "shm"

const inline = 32 << 10

var limits = hal.Limits{Inline: inline, MaxSend: inline}

func init() { hal.Register(driver{}) }

type driver struct{}

func (driver) Info() hal.DriverInfo {
	return hal.DriverInfo{Name: name, Priority: 100, HostOnly: true}
}

func (driver) Probe(hal.Options) ([]hal.DeviceInfo, error) {
	return []hal.DeviceInfo{probe()}, nil
}

func probe() hal.DeviceInfo {
	info := hal.DeviceInfo{
		Name:   name,
		Native: hal.CapOrder | hal.CapPut | hal.CapGet | hal.CapAtomics | hal.CapEvents | hal.CapMapping | hal.CapCoherent,
		Limits: limits,
	}
	boot, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	namespace, nsErr := os.Readlink("/proc/thread-self/ns/net")
	if err = errors.Join(err, nsErr); err != nil {
		info.Reject("no-proc", "cannot tell which host this is: "+err.Error(), "mount -t proc proc /proc")
		return info
	}
	info.Wire = name + "/" + strings.TrimSpace(string(boot)) + "/" + namespace
	file, err := newMemfd("probe", 0)
	if err != nil {
		info.Reject("no-rights", err.Error(), "allow memfd_create in the seccomp profile")
		return info
	}
	_ = file.Close() // nothing was written
	return info
}

func (driver) Open(want string, _ hal.Options) (hal.Device, error) {
	info := probe()
	if want != name {
		return nil, fmt.Errorf("%w: shm has no device %q, only %q", hal.ErrUnusable, want, name)
	}
	if info.Unusable != "" {
		return nil, fmt.Errorf("%w: shm: %s", hal.ErrUnusable, info.Unusable)
	}
	return open(info, order.Register())
}

func open(info hal.DeviceInfo, membarrier bool) (*device, error) {
	links, err := sockets.NewSet()
	if err != nil {
		return nil, err
	}
	desk, err := newDesk(newSecret())
	if err != nil {
		links.Close()
		return nil, err
	}
	return &device{
		info: info, desk: desk, links: links, membarrier: membarrier,
		regions: make(map[*allocated]struct{}), owners: make(map[secret]*owner),
	}, nil
}

type device struct {
	info       hal.DeviceInfo
	desk       *desk
	links      *sockets.Set
	membarrier bool // this process takes part in order.FenceOthers
	registered soft.Regions
	watchers   sync.WaitGroup

	mu      sync.Mutex
	closed  bool
	regions map[*allocated]struct{}
	owners  map[secret]*owner // by the name of their desk
}

var errDeviceClosed = fmt.Errorf("shm device: %w", hal.ErrClosed)

func (d *device) Info() hal.DeviceInfo { return d.info }

func (d *device) Register(buf []byte, access hal.Access) (*hal.Region, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.closed {
		return nil, errDeviceClosed
	}
	return d.registered.Register(buf, access)
}

func (d *device) Deregister(r *hal.Region) error {
	if a, ok := r.Handle.(*allocated); ok {
		return a.withdraw(true)
	}
	return d.registered.Deregister(r)
}

func (d *device) Import(ctx context.Context, key []byte) (*hal.Remote, error) {
	if len(key) > 0 && key[0] == mappedKeyVersion {
		return d.importMapped(ctx, key)
	}
	return soft.Import(key)
}

func (d *device) Close() error {
	d.mu.Lock()
	regions, owners := d.regions, d.owners
	d.closed, d.regions, d.owners = true, nil, nil
	d.mu.Unlock()

	d.registered.Close()
	var errs []error
	for a := range regions {
		if err := a.withdraw(true); !errors.Is(err, hal.ErrClosed) {
			errs = append(errs, err)
		}
	}
	for _, o := range owners {
		o.lose(errDeviceClosed)
	}
	d.desk.close()
	d.links.Close()
	d.watchers.Wait()
	return errors.Join(errs...)
}
