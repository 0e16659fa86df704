package ibv

/*
#cgo LDFLAGS: -ldl
#include <stdlib.h>
#include "shim.h"
*/
import "C"

import (
	"cmp"
	"errors"
	"math/bits"
	"os"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Load loads libibverbs, once.
var Load = sync.OnceValue(func() error { return load("libibverbs.so.1", 0) })

func load(library string, efa C.int) error {
	path := C.CString(library)
	defer C.free(unsafe.Pointer(path))
	var why [512]C.char
	if C.db_load(path, efa, &why[0], C.size_t(len(why))) != 0 {
		return errors.New(C.GoString(&why[0]))
	}
	return nil
}

// check turns the result of a call that returns an errno into an error.
func check(call string, result C.int) error {
	if result == 0 {
		return nil
	}
	return os.NewSyscallError(call, syscall.Errno(max(result, -result)))
}

// failed is the error of a call that returned nil.
func failed(call string, errno error) error {
	return os.NewSyscallError(call, cmp.Or[error](errno, unix.EINVAL))
}

// errNoProvider says that the library does not list a device that the kernel has.
var errNoProvider = errors.New("libibverbs has no provider or no device file for it")

// Context is an open device with one protection domain.
type Context struct {
	Attr    DeviceAttr
	name    string
	queried C.struct_db_device_attr
	context *C.struct_db_context
	pd      *C.struct_db_pd
	events  *watcher
}

// DeviceAttr is a device's limits.
type DeviceAttr struct {
	MaxRegion                              uint64
	MaxSends, MaxReceives, MaxCompletions  int
	MaxReadsOut, MaxReadsIn                int
	Atomics, CoherentAtomics, SharedQueues bool
}

// Open opens a device by name.
func Open(name string) (*Context, error) {
	all := List()
	defer all.Close()
	return all.Open(name)
}

// Devices is those that the library has found. Each search takes as long as there are devices.
type Devices struct {
	list   **C.struct_db_device
	byName map[string]*C.struct_db_device
	err    error
}

// List searches for devices. If that fails, Open says so.
func List() (all Devices) {
	if all.err = Load(); all.err != nil {
		return all
	}
	var n C.int
	list, errno := C.db_get_device_list(&n)
	if list == nil {
		return Devices{err: failed("ibv_get_device_list", errno)}
	}
	all.list, all.byName = list, make(map[string]*C.struct_db_device)
	for _, device := range unsafe.Slice(list, n) {
		all.byName[C.GoString(C.db_get_device_name(device))] = device
	}
	return all
}

// Open opens one of them.
func (all Devices) Open(name string) (*Context, error) {
	if all.byName[name] == nil {
		return nil, cmp.Or(all.err, errNoProvider)
	}
	return open(all.byName[name], name)
}

// Close frees the list. Open devices stay so.
func (all Devices) Close() {
	if all.list != nil {
		C.db_free_device_list(all.list)
	}
}

func open(device *C.struct_db_device, name string) (*Context, error) {
	context, errno := C.db_open_device(device)
	if context == nil {
		return nil, failed("ibv_open_device", errno)
	}
	c := &Context{name: name, context: context}
	var a C.struct_db_device_attr
	if err := check("ibv_query_device", C.db_query_device(context, &a)); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	c.queried = a
	c.Attr = DeviceAttr{
		MaxRegion: uint64(a.max_mr_size), MaxSends: int(a.max_qp_wr), MaxReceives: int(a.max_srq_wr), MaxCompletions: int(a.max_cqe),
		MaxReadsOut: int(a.max_qp_init_rd_atom), MaxReadsIn: int(a.max_qp_rd_atom),
		Atomics: a.atomic_cap != C.DB_ATOMIC_NONE, CoherentAtomics: a.atomic_cap == C.DB_ATOMIC_GLOB, SharedQueues: a.max_srq > 0,
	}
	if c.pd, errno = C.db_alloc_pd(context); c.pd == nil {
		return nil, errors.Join(failed("ibv_alloc_pd", errno), c.Close())
	}
	return c, nil
}

// Close closes the device. The caller has closed all that came from it.
func (c *Context) Close() (err error) {
	if c.events != nil {
		c.events.stop()
	}
	if c.pd != nil {
		err = check("ibv_dealloc_pd", C.db_dealloc_pd(c.pd))
	}
	return errors.Join(err, check("ibv_close_device", C.db_close_device(c.context)))
}

// PortAttr describes a physical port.
type PortAttr struct {
	Active, Ethernet, NeedsGRH bool
	LID                        uint16
	MTU, MaxMTU, MaxMessage    int
	partitions                 int
}

// Port queries a physical port.
func (c *Context) Port(number int) (PortAttr, error) {
	var a C.struct_db_port_attr
	err := check("ibv_query_port", C.db_query_port(c.context, C.uint8_t(number), &a))
	return PortAttr{
		Active: a.state == C.DB_PORT_ACTIVE, Ethernet: a.link_layer == C.DB_LINK_LAYER_ETHERNET,
		NeedsGRH: a.flags&C.DB_QPF_GRH_REQUIRED != 0, LID: uint16(a.lid),
		MTU: 256 << max(0, a.active_mtu-C.DB_MTU_256), MaxMTU: 256 << max(0, a.max_mtu-C.DB_MTU_256), MaxMessage: int(a.max_msg_sz), partitions: int(a.pkey_tbl_len),
	}, err
}

// PartitionKeys returns a port's table of partition keys.
func (c *Context) PartitionKeys(port int) ([]uint16, error) {
	attr, err := c.Port(port)
	keys := make([]uint16, attr.partitions)
	for i := 0; err == nil && i < len(keys); i++ {
		var key C.uint16_t
		if result, errno := C.db_query_pkey(c.context, C.uint8_t(port), C.int(i), &key); result != 0 {
			err = failed("ibv_query_pkey", errno)
		}
		keys[i] = bits.ReverseBytes16(uint16(key))
	}
	return keys, err
}
