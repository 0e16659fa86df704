// Package afxdp is the backend that makes an RDMA NIC of any Ethernet interface: RoCEv2 in Go,
// on AF_XDP sockets. The far end may be the same, or the verbs backend on a RoCE NIC.
//
// It attaches an XDP program to the interface, so a program has to import it, and
// DOORBELL_BACKEND and DOORBELL_DEVICE have to name it and the interface:
//
//	import _ "github.com/doorbell/doorbell/hal/afxdp"
package afxdp

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/vishvananda/netlink"
	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
	"github.com/doorbell/doorbell/internal/memlock"
	"github.com/doorbell/doorbell/internal/rcwire"
	"github.com/doorbell/doorbell/internal/roce"
	"github.com/doorbell/doorbell/internal/sysfs"
	"github.com/doorbell/doorbell/internal/xsk"
)

func init() { hal.Register(driver{}) }

type driver struct{}

func (driver) Info() hal.DriverInfo {
	return hal.DriverInfo{Name: "afxdp", Priority: 40, Explicit: true, Exclusive: true, Options: declared}
}

// iface is an interface as a device.
type iface struct {
	info    hal.DeviceInfo
	link    *netlink.LinkAttrs
	carrier int // the index of the interface that has the queues: this one, or a VLAN's parent
	vlan    int // or -1
	address netip.Addr
}

const (
	grantRights = "setcap cap_net_admin,cap_net_raw,cap_bpf,cap_perfmon,cap_ipc_lock+ep PROGRAM"
	newerKernel = "use Linux 5.18 or later, built with CONFIG_XDP_SOCKETS and CONFIG_BPF_SYSCALL"
)

// interfaces returns the Ethernet interfaces.
func interfaces(o options) (all []iface, err error) {
	links, err := netlink.LinkList()
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, fmt.Errorf("listing the interfaces: %w", err)
	}
	// Asking for each interface's in turn would list all addresses as many times.
	listed, _ := netlink.AddrList(nil, netlink.FAMILY_ALL) // an interface without one says so
	addresses := make(map[int][]netlink.Addr)
	for _, a := range listed {
		addresses[a.LinkIndex] = append(addresses[a.LinkIndex], a)
	}
	lack := missing()
	for _, l := range links {
		if l.Attrs().EncapType == "ether" && len(l.Attrs().HardwareAddr) == 6 {
			i := describe(l, addresses[l.Attrs().Index], o)
			if lack.Code != "" {
				i.info.Reject(lack.Code, lack.Cause, lack.Advice)
			}
			all = append(all, i)
		}
	}
	return all, nil
}

// missing returns what this process lacks for any interface, or the zero Finding.
func missing() hal.Finding {
	const needed = 1<<unix.CAP_NET_ADMIN | 1<<unix.CAP_NET_RAW | 1<<unix.CAP_BPF
	var caps [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &caps[0]) // or else it has none
	have := uint64(caps[1].Effective)<<32 | uint64(caps[0].Effective)
	if have&(1<<unix.CAP_SYS_ADMIN) != 0 {
		have |= 1 << unix.CAP_BPF
	}
	if have&needed != needed {
		return hal.Finding{Code: "no-rights", Cause: "it needs root, or CAP_NET_ADMIN, CAP_NET_RAW and CAP_BPF", Advice: grantRights}
	}
	fd, err := unix.Socket(unix.AF_XDP, unix.SOCK_RAW|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return hal.Finding{Code: "no-xdp", Cause: "no AF_XDP socket can be made: " + err.Error(), Advice: newerKernel + "; in a container, allow AF_XDP"}
	}
	_ = unix.Close(fd) // it was never used
	return hal.Finding{}
}

func describe(l netlink.Link, addresses []netlink.Addr, o options) iface {
	i := iface{link: l.Attrs(), carrier: l.Attrs().Index, vlan: -1}
	name := i.link.Name
	i.info = hal.DeviceInfo{
		Name: name, Ports: []hal.PortInfo{{Number: 1, State: "active", RateGbps: sysfs.InterfaceRate(sysfs.Live, name)}},
		Native: hal.CapOrder | hal.CapStrict | hal.CapPut | hal.CapGet | hal.CapEvents | hal.CapAtomics | hal.CapCoherent,
		Limits: hal.Limits{MaxSend: rcwire.FrameSize, MaxTransfer: roce.MaxMessage, Pack: 512},
	}
	vlan, tagged := l.(*netlink.Vlan)
	if tagged {
		i.carrier, i.vlan = i.link.ParentIndex, vlan.VlanId
	}
	i.address = chooseAddress(addresses, o.address)
	i.info.Wire = rcwire.RoCE(netip.AddrFrom16(i.address.As16()), true)
	i.info.Ports[0].MTU = roce.MTU(i.link.MTU, i.address)
	switch word := hal.ShellWord(name); {
	case i.link.Flags&net.FlagUp == 0:
		i.info.Ports[0].State = "down"
		i.info.Reject("port-down", "it is down", "ip link set dev "+word+" up  # and check the cable")
	case i.link.Flags&net.FlagRunning == 0:
		i.info.Ports[0].State = "down"
		i.info.Reject("port-down", "it has no link", "check the cable, and the port at its far end")
	case i.link.MasterIndex != 0:
		i.info.Reject("unsupported", "it is a member of a bridge, a bond or a VRF", "name the bridge or the bond instead")
	case tagged && (vlan.VlanProtocol != netlink.VLAN_PROTOCOL_8021Q || i.link.NetNsID >= 0):
		i.info.Reject("unsupported", "it is no 802.1Q VLAN of an interface in this namespace", "use one that is, or its parent")
	case !i.address.IsValid() && o.address.IsValid():
		i.info.Reject("setting", fmt.Sprintf("it does not have the address %v", o.address), "unset "+hal.Variable(addressOption))
	case !i.address.IsValid():
		i.info.Reject("no-address", "it has no address", "ip address add ADDRESS/PREFIX dev "+word)
	case i.info.Ports[0].MTU == 0:
		i.info.Reject("mtu", fmt.Sprintf("its MTU of %d is too small for RoCE", i.link.MTU), "ip link set dev "+word+" mtu 1500")
	}
	return i
}

// diagnosed adds what may have passed by the time that the device is opened, and so is left for Open to refuse.
func (i iface) diagnosed() hal.DeviceInfo {
	const least, mostForQueue = 4 << 20, 10 << 20
	i.info.Findings = append(i.info.Findings, memlock.Findings(least, uint64(i.link.NumRxQueues)*mostForQueue)...)
	if xdp := i.link.Xdp; xdp != nil && xdp.Attached {
		mode := map[uint32]string{nl.XDP_ATTACHED_SKB: "generic", nl.XDP_ATTACHED_HW: "offload"}[xdp.AttachMode]
		i.info.Findings = append(i.info.Findings, hal.Finding{
			Code: "xdp-program", Fatal: true, Cause: fmt.Sprintf("an XDP program is attached, with the id %d", xdp.ProgId),
			Advice: fmt.Sprintf("ip link set dev %s xdp%s off  # or stop the process that holds it", hal.ShellWord(i.info.Name), mode),
		})
	}
	return i.info
}

// chooseAddress returns the one that is wanted, or else the one that the verbs backend would choose.
func chooseAddress(addresses []netlink.Addr, want netip.Addr) netip.Addr {
	var port sysfs.RDMAPort
	for _, a := range addresses {
		if ip, ok := netip.AddrFromSlice(a.IP.To16()); ok && a.Flags&unix.IFA_F_TENTATIVE == 0 && (!want.IsValid() || want == ip.Unmap()) {
			port.GIDs = append(port.GIDs, sysfs.GID{Address: ip, RoCEv2: true})
		}
	}
	gid, _ := port.BestGID()
	return gid.Address.Unmap()
}

func (driver) Probe(given hal.Options) (infos []hal.DeviceInfo, err error) {
	o, err := parseOptions(given)
	if err != nil {
		return nil, err
	}
	all, err := interfaces(o)
	for _, i := range all {
		infos = append(infos, i.diagnosed())
	}
	return infos, err
}

func (driver) Open(name string, given hal.Options) (hal.Device, error) {
	d, err := openBare(name, given)
	if err != nil {
		return nil, err
	}
	return soft.Wrap(d), nil
}

func find(name string, o options) (iface, error) {
	all, err := interfaces(o)
	for _, same := range []func(a, b string) bool{func(a, b string) bool { return a == b }, strings.EqualFold} {
		if i := slices.IndexFunc(all, func(i iface) bool { return same(i.info.Name, strings.TrimSpace(name)) }); i >= 0 {
			return all[i], nil
		}
	}
	return iface{}, errors.Join(fmt.Errorf("%w: there is no Ethernet interface %q", hal.ErrUnusable, name), err)
}

func openBare(name string, given hal.Options) (*device, error) {
	o, err := parseOptions(given)
	if err != nil {
		return nil, err
	}
	d := &device{options: o}
	if d.iface, err = find(name, o); err != nil {
		return nil, err
	}
	if d.info.Unusable != "" {
		return nil, fmt.Errorf("%w: %s: %s; %s", hal.ErrUnusable, name, d.info.Unusable, d.info.Advice)
	}
	if d.engine, err = share(d.carrier, d.address, o); err != nil {
		return nil, fmt.Errorf("%w: %s: %w%s", hal.ErrUnusable, name, err, advise(err, name))
	}
	return d, nil
}

// advise says what to do about a failure to take an interface over.
func advise(err error, name string) string {
	switch {
	case errors.Is(err, xsk.ErrOtherProcess):
		return "; run one process on each interface, with as many Workers as it needs, or give each a virtual function"
	case errors.Is(err, xsk.ErrOtherProgram):
		return "; it has been left alone: stop what attached it, or use another interface"
	case errors.Is(err, unix.EPERM), errors.Is(err, unix.EACCES):
		return "; run it as root, or " + grantRights + "; the rights of a user namespace are not enough"
	case errors.Is(err, xsk.ErrAttach):
		return "; try " + hal.Variable(modeOption) + "=generic, or a smaller MTU"
	case errors.Is(err, unix.ENOBUFS), errors.Is(err, unix.ENOMEM):
		return fmt.Sprintf("; raise ulimit -l, or use fewer queues: ethtool -L %s combined 4", hal.ShellWord(name))
	case errors.Is(err, unix.EBUSY):
		return "; another program has an AF_XDP socket there"
	}
	return "; " + newerKernel
}
