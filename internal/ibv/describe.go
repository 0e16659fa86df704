package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// Describe adds what only the open device knows to info, which has its ports.
func (c *Context) Describe(info *hal.DeviceInfo) {
	a := &c.queried
	info.Firmware, _, _ = strings.Cut(C.GoStringN(&a.fw_ver[0], C.int(len(a.fw_ver))), "\x00")
	info.Capacities = map[string]uint64{"max_mr_size": uint64(a.max_mr_size)}
	for name, n := range map[string]C.int{
		"max_qp": a.max_qp, "max_qp_wr": a.max_qp_wr, "max_sge": a.max_sge, "max_cq": a.max_cq, "max_cqe": a.max_cqe, "max_mr": a.max_mr, "max_pd": a.max_pd,
		"max_ah": a.max_ah, "max_srq": a.max_srq, "max_srq_wr": a.max_srq_wr, "max_qp_rd_atom": a.max_qp_rd_atom, "max_qp_init_rd_atom": a.max_qp_init_rd_atom,
	} {
		info.Capacities[name] = uint64(uint32(n))
	}
	for i := range info.Ports {
		if p, err := c.Port(info.Ports[i].Number); err == nil {
			info.Ports[i].MTU, info.Ports[i].MaxMTU, info.Capacities["max_msg_sz"] = p.MTU, p.MaxMTU, uint64(p.MaxMessage)
		}
	}
}

// Reject marks a device that Open has failed on. The library hides why it leaves one out, so
// this looks at the device's file in /dev/infiniband.
func Reject(info *hal.DeviceInfo, file string, err error) {
	path := "/dev/infiniband/" + file
	switch access := unix.Faccessat(unix.AT_FDCWD, path, unix.R_OK|unix.W_OK, unix.AT_EACCESS); {
	case Load() != nil:
		info.Reject("no-library", err.Error(), "apt-get install libibverbs1 ibverbs-providers  # or dnf install libibverbs")
	case file == "":
		info.Reject("no-device-file", "the kernel does not offer it to programs", "modprobe ib_uverbs")
	case errors.Is(access, os.ErrNotExist):
		info.Reject("no-device-file", path+" is missing", "udevadm trigger -s infiniband_verbs  # in a container, pass it in")
	case errors.Is(access, os.ErrPermission):
		info.Reject("no-rights", "this user may not open "+path, "chmod a+rw "+hal.ShellWord(path))
	case errors.Is(err, errNoProvider):
		info.Reject("no-provider", "libibverbs has no provider for it", "apt-get install ibverbs-providers  # or dnf install libibverbs")
	case errors.Is(err, os.ErrPermission):
		info.Reject("no-rights", err.Error(), "docker run --device "+hal.ShellWord(path)+"  # or allow it in the cgroup")
	default:
		info.Reject("unusable", err.Error(), "dmesg | tail  # to see why")
	}
}
