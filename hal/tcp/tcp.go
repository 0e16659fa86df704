// Package tcp is the backend that needs no rights and no special NIC, and a model
// for others: it only sends, and package soft does the rest. Importing it registers it.
//
// Each network interface is a device. So is "any", the default, which uses
// whichever of them reaches each peer.
package tcp

import (
	"cmp"
	"fmt"
	"net"
	"net/netip"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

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
	all := []nic{{info: hal.DeviceInfo{Name: anyInterface}}}
	for _, i := range interfaces {
		all = append(all, describe(i))
	}
	slices.SortStableFunc(all[1:], func(a, b nic) int { return cmp.Compare(b.gbps, a.gbps) })
	for i := range all {
		n := &all[i]
		n.info.Wire, n.info.Native, n.info.Limits = "tcp", hal.CapOrder, hal.Limits{Inline: maxSend, MaxSend: maxSend}
		all[0].addresses = append(all[0].addresses, n.addresses...)
	}
	if len(all[0].addresses) == 0 {
		all[0].info.Unusable, all[0].info.Advice = "no interface is up", "ip link set lo up"
	}
	return all, nil
}

func describe(i net.Interface) nic {
	n := nic{info: hal.DeviceInfo{Name: i.Name, Ports: []hal.PortInfo{{Number: 1, State: "active"}}}}
	speed, _ := os.ReadFile("/sys/class/net/" + i.Name + "/speed") // not every interface has one
	if mbps, _ := strconv.Atoi(strings.TrimSpace(string(speed))); mbps > 0 {
		n.gbps = float64(mbps) / 1000
		n.info.Ports[0].RateGbps = new(n.gbps)
	}
	if i.Flags&net.FlagRunning == 0 {
		n.info.Ports[0].State, n.info.Unusable, n.info.Advice = "down", "it is down", "bring it up, and check its cable"
		return n
	}
	addresses, _ := i.Addrs() // it may just have gone
	for _, a := range addresses {
		// A link-local address means nothing without the peer's name for the link.
		if p, err := netip.ParsePrefix(a.String()); err == nil && (p.Addr().Is4() || !p.Addr().IsLinkLocalUnicast()) {
			n.addresses = append(n.addresses, p)
		}
	}
	if len(n.addresses) == 0 {
		n.info.Unusable, n.info.Advice = "it has no address", "give it one"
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
