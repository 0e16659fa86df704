// Package tcp is the backend that needs no rights and no special NIC, and a model
// for others: it only sends, and package soft does the rest. Importing it registers it.
//
// Each network interface is a device. So is "any", the default, which uses
// whichever of them reaches each peer.
package tcp

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
)

const (
	anyInterface = "any"
	maxSend      = 64 << 10
)

func init() { hal.Register(driver{}) }

type driver struct{}

func (driver) Info() hal.DriverInfo {
	return hal.DriverInfo{Name: "tcp", Priority: 10, Fallback: true, Options: []hal.Option{
		{Name: "tcp_ports", Help: "the ports to listen on, such as 41000-41100; each connection takes one while it is made"},
		{Name: "peer_timeout", Help: "how long a connection may go unanswered"},
	}}
}

// nic is a device, with the addresses that it offers to peers.
type nic struct {
	info      hal.DeviceInfo
	addresses []netip.Prefix
	gbps      float64
}

// nics returns "any", and then the interfaces, the fastest first.
func nics() ([]nic, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, err
	}
	// Asking each interface in turn would list all addresses as many times.
	listed, err := netlink.AddrList(nil, netlink.FAMILY_ALL)
	if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
		return nil, err
	}
	addresses := make(map[int][]netip.Prefix)
	for _, a := range listed {
		// A link-local address means nothing without the peer's name for the link.
		if p, err := netip.ParsePrefix(a.IPNet.String()); err == nil && (p.Addr().Is4() || !p.Addr().IsLinkLocalUnicast()) {
			addresses[a.LinkIndex] = append(addresses[a.LinkIndex], p)
		}
	}
	all := []nic{{info: hal.DeviceInfo{Name: anyInterface}}}
	for _, i := range interfaces {
		all = append(all, describe(i, addresses[i.Index]))
	}
	slices.SortStableFunc(all[1:], func(a, b nic) int { return cmp.Compare(b.gbps, a.gbps) })
	for i := range all {
		n := &all[i]
		n.info.Wire, n.info.Native, n.info.Limits = "tcp", hal.CapOrder, hal.Limits{Inline: maxSend, MaxSend: maxSend}
		all[0].addresses = append(all[0].addresses, n.addresses...)
	}
	if len(all[0].addresses) == 0 {
		all[0].info.Reject("port-down", "no interface is up", "ip link set lo up")
	}
	return all, nil
}

func describe(i net.Interface, addresses []netip.Prefix) nic {
	n := nic{info: hal.DeviceInfo{Name: i.Name, Ports: []hal.PortInfo{{Number: 1, State: "active"}}}}
	speed, _ := os.ReadFile("/sys/class/net/" + i.Name + "/speed") // not every interface has one
	if mbps, _ := strconv.Atoi(strings.TrimSpace(string(speed))); mbps > 0 {
		n.gbps = float64(mbps) / 1000
		n.info.Ports[0].RateGbps = new(n.gbps)
	}
	if i.Flags&net.FlagRunning == 0 {
		if n.info.Ports[0].State = "down"; i.Flags&net.FlagUp == 0 {
			n.info.Reject("port-down", "it is down", "ip link set dev "+hal.ShellWord(i.Name)+" up  # and check the cable")
		} else {
			n.info.Reject("port-down", "it has no link", "check the cable, and the port at its far end")
		}
	} else if n.addresses = addresses; len(addresses) == 0 {
		n.info.Reject("no-address", "it has no address", "ip address add ADDRESS/PREFIX dev "+hal.ShellWord(i.Name))
	}
	return n
}

func (driver) Probe(hal.Options) (infos []hal.DeviceInfo, err error) {
	all, err := nics()
	for _, n := range all {
		infos = append(infos, n.info)
	}
	return infos, err
}

func (driver) Open(name string, options hal.Options) (hal.Device, error) {
	all, err := nics()
	if err != nil {
		return nil, err
	}
	i := slices.IndexFunc(all, func(n nic) bool { return n.info.Name == name && n.info.Unusable == "" })
	if i < 0 {
		return nil, fmt.Errorf("%w: interface %q is not there, not up, or has no address", hal.ErrUnusable, name)
	}
	d := &device{nic: all[i], local: all[0].addresses}
	if d.ports, err = options.Range("tcp_ports"); err != nil {
		return nil, err
	}
	if d.timeout, err = options.Duration("peer_timeout", 30*time.Second); err != nil {
		return nil, err
	}
	return soft.Wrap(d), nil
}

type device struct {
	soft.NoRegions
	nic
	local   []netip.Prefix // of all interfaces
	ports   [2]int
	timeout time.Duration
}

func (d *device) Info() hal.DeviceInfo { return d.info }

func (d *device) Close() error { return nil }
