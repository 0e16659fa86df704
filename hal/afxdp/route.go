package afxdp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/roce"
)

// neighbourTime is how long a next hop has to answer. The kernel asks once a second.
const neighbourTime = 8 * time.Second

// route asks the kernel for the way to an address, and the largest payload that fits it.
func (d *device) route(ctx context.Context, to netip.Addr) (path roce.Path, mtu uint16, err error) {
	link, err := netlink.LinkByIndex(d.link.Index) // its MTU may have changed
	if err != nil {
		return path, 0, err
	}
	// The last two bits of the class would invite marks of congestion, which nothing here reads.
	path = roce.Path{
		SourceMAC: [6]byte(link.Attrs().HardwareAddr), Source: d.address, Target: to, TrafficClass: uint8(d.options.class) &^ 3,
		Tagged: d.vlan >= 0, VLAN: uint16(d.options.priority&7<<13 | d.vlan),
	}
	size := link.Attrs().MTU
	if sibling := linkWith(to); sibling != nil { // the kernel does not answer its own questions for a neighbour
		copy(path.NextMAC[:], sibling.Attrs().HardwareAddr)
	} else {
		routes, err := netlink.RouteGetWithOptions(to.AsSlice(), &netlink.RouteGetOptions{OifIndex: d.link.Index, SrcAddr: d.address.AsSlice()})
		if err != nil || len(routes) == 0 || routes[0].LinkIndex != d.link.Index {
			return path, 0, errors.Join(fmt.Errorf("%w: no route leads through it", hal.ErrUnusable), err)
		}
		hop := net.IP(to.AsSlice())
		if via, ok := routes[0].Via.(*netlink.Via); ok {
			hop = via.Addr
		} else if routes[0].Gw != nil {
			hop = routes[0].Gw
		}
		if path.NextMAC, err = d.neighbour(ctx, hop); err != nil {
			return path, 0, err
		}
		size = min(size, cmp.Or(routes[0].MTU, size))
	}
	if mtu = uint16(roce.MTU(size, d.address)); mtu == 0 {
		err = fmt.Errorf("%w: the route's MTU of %d is too small", hal.ErrUnusable, size)
	}
	return path, mtu, err
}

// linkWith returns the interface of this host that has an address, or nil.
func linkWith(address netip.Addr) netlink.Link {
	all, _ := netlink.AddrList(nil, netlink.FAMILY_ALL) // or else a route is tried
	for _, a := range all {
		if a.IP.Equal(address.AsSlice()) {
			link, _ := netlink.LinkByIndex(a.LinkIndex) // likewise
			return link
		}
	}
	return nil
}

// neighbour has the kernel find a hardware address, unless it knows one.
func (d *device) neighbour(ctx context.Context, ip net.IP) (mac [6]byte, err error) {
	family := netlink.FAMILY_V6
	if ip.To4() != nil {
		family = netlink.FAMILY_V4
	}
	for start, pause := time.Now(), time.Millisecond/4; time.Since(start) < neighbourTime; pause = min(2*pause, 100*time.Millisecond) {
		known, err := netlink.NeighList(d.link.Index, family)
		if err != nil && !errors.Is(err, netlink.ErrDumpInterrupted) {
			return mac, err
		}
		for _, n := range known {
			if n.IP.Equal(ip) && len(n.HardwareAddr) == len(mac) && n.State&(netlink.NUD_INCOMPLETE|netlink.NUD_FAILED) == 0 {
				return [6]byte(n.HardwareAddr), nil
			}
		}
		if err := netlink.NeighSet(&netlink.Neigh{LinkIndex: d.link.Index, Family: family, IP: ip, Flags: netlink.NTF_USE}); err != nil {
			return mac, fmt.Errorf("asking for the neighbour %v: %w", ip, err)
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return mac, ctx.Err()
		}
	}
	return mac, fmt.Errorf("%w: the neighbour %v has not answered for %v", hal.ErrPeerLost, ip, neighbourTime)
}
