package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/rcwire"
)

// The kinds of access to a memory region.
const (
	LocalWrite   = C.DB_ACCESS_LOCAL_WRITE
	RemoteWrite  = C.DB_ACCESS_REMOTE_WRITE
	RemoteRead   = C.DB_ACCESS_REMOTE_READ
	RemoteAtomic = C.DB_ACCESS_REMOTE_ATOMIC
)

// MR is registered memory.
type MR struct {
	LKey, RKey uint32
	mr         *C.struct_db_mr
}

// Address returns where b starts, as a device names it.
func Address(b []byte) uint64 { return uint64(uintptr(unsafe.Pointer(unsafe.SliceData(b)))) }

// Register registers buf, which the caller keeps in place until it deregisters it.
func (c *Context) Register(buf []byte, access int) (MR, error) {
	mr, errno := C.db_reg_mr(c.pd, C.uintptr_t(Address(buf)), C.size_t(len(buf)), C.int(access))
	if mr == nil && errors.Is(errno, unix.EFAULT) && access&LocalWrite != 0 {
		return MR{}, fmt.Errorf("registering %d bytes: %w; a NIC cannot write to a read-only mapping, nor from Linux 6.5 to a shared one of a file on disk", len(buf), failed("ibv_reg_mr", errno))
	} else if mr == nil {
		return MR{}, fmt.Errorf("registering %d bytes: %w", len(buf), explain(failed("ibv_reg_mr", errno)))
	}
	return MR{uint32(mr.lkey), uint32(mr.rkey), mr}, nil
}

// Deregister ends the registration.
func (m MR) Deregister() error { return check("ibv_dereg_mr", C.db_dereg_mr(m.mr)) }

// explain names the limit on locked memory, if that can be the cause of err.
func explain(err error) error {
	var limit unix.Rlimit
	if !errors.Is(err, unix.ENOMEM) && !errors.Is(err, unix.EPERM) ||
		unix.Getrlimit(unix.RLIMIT_MEMLOCK, &limit) != nil || limit.Cur == unix.RLIM_INFINITY {
		return err
	}
	return fmt.Errorf("%w; the limit on locked memory (ulimit -l) is %d KiB, and RDMA is best run with it unlimited", err, limit.Cur>>10)
}

// registration is the Handle of a region. It is reused, since large transfers each make one.
type registration struct {
	region hal.Region
	mr     MR
	pinner runtime.Pinner
}

var registrations = sync.Pool{New: func() any { return new(registration) }}

// stuck keeps the memory that a device would not give back from being reused.
var stuck sync.Map

// Expose is hal.Device's Register, for a device that has those kinds of remote access.
func (c *Context) Expose(buf []byte, access hal.Access, remote int) (*hal.Region, error) {
	if uint64(len(buf)) > c.Attr.MaxRegion {
		return nil, fmt.Errorf("%w: a region of %d bytes, and %s takes %d", hal.ErrTooLarge, len(buf), c.name, c.Attr.MaxRegion)
	}
	all := LocalWrite | remote
	flags := [...]int{hal.ReadWrite: all, hal.DeviceAtomics: all, hal.ReadOnly: remote & RemoteRead, hal.Source: 0, hal.Sink: LocalWrite}[access]
	r := registrations.Get().(*registration)
	r.pinner.Pin(&buf[0])
	var err error
	if r.mr, err = c.Register(buf, flags); err != nil {
		r.pinner.Unpin()
		return nil, fmt.Errorf("%s: %w", c.name, err)
	}
	if r.region = (hal.Region{Bytes: buf, Access: access, Handle: r}); access < hal.Source {
		r.region.Key = rcwire.Key{Addr: Address(buf), Size: uint64(len(buf)), RKey: r.mr.RKey, Access: access}.Encode()
	}
	return &r.region, nil
}

// LocalKey returns the key by which a request names memory in a region from Expose.
func LocalKey(region *hal.Region) uint32 { return region.Handle.(*registration).mr.LKey }

// Withdraw is hal.Device's Deregister.
func Withdraw(region *hal.Region) error {
	r := region.Handle.(*registration)
	err := r.mr.Deregister()
	if err != nil && !errors.Is(err, unix.EIO) { // which means that the device has gone
		stuck.Store(r, nil)
		return err
	}
	if r.pinner.Unpin(); region.Key == nil {
		r.region = hal.Region{}
		registrations.Put(r)
	}
	return nil
}

// Arena is registered memory outside Go's heap. The zero Arena has none.
type Arena struct {
	MR
	Bytes []byte
}

// NewArena maps and registers size bytes.
func (c *Context) NewArena(size, access int) (a Arena, err error) {
	if a.Bytes, err = unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS); err != nil {
		return Arena{}, os.NewSyscallError("mmap", err)
	}
	if a.MR, err = c.Register(a.Bytes, access); err != nil {
		return Arena{}, errors.Join(err, unix.Munmap(a.Bytes))
	}
	return a, nil
}

// Close frees the memory, and leaves the zero Arena.
func (a *Arena) Close() (err error) {
	if a.Bytes != nil {
		err = errors.Join(a.Deregister(), unix.Munmap(a.Bytes))
	}
	*a = Arena{}
	return err
}
