package hwprobe

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"slices"
	"strings"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/roce"
)

// ownCodes are those of hwprobe and of this module's backends.
var ownCodes = []string{
	"errors-rising", "memlock", "mtu", "no-address", "no-device", "no-device-file", "no-gid", "no-library", "no-proc",
	"no-provider", "no-rights", "no-xdp", "pci-link", "port-down", "setting", "unsupported", "unusable", "xdp-program",
}

// findingCodes returns every code that this program knows, sorted.
func findingCodes() []string {
	codes := slices.Clone(ownCodes)
	for _, driver := range hal.Drivers() {
		codes = append(codes, driver.Info().Codes...)
	}
	slices.Sort(codes)
	return slices.Compact(codes)
}

// lookUpCodes returns the codes of those names, in any letter case.
func lookUpCodes(names []string) (codes []string, err error) {
	all := findingCodes()
	for _, name := range names {
		name = strings.TrimSpace(name)
		if i := slices.IndexFunc(all, func(code string) bool { return strings.EqualFold(code, name) }); i >= 0 {
			codes = append(codes, all[i])
		} else if name != "" {
			return nil, fmt.Errorf("--ignore: no finding has the code %q; there are %s", name, strings.Join(all, ", "))
		}
	}
	return codes, nil
}

// These are the findings that hold for a device under any backend. Each backend adds its own.

func (d *device) slowLink() []hal.Finding {
	now, best := d.card.Link, d.card.BestLink
	if now == nil || best == nil || now.GTs >= best.GTs && now.Lanes >= best.Lanes {
		return nil
	}
	return []hal.Finding{{
		Code: "pci-link", Cause: fmt.Sprintf("its PCI link runs at %v, and it can do %v; reseat the card, or move it to a slot that has that", now, best),
		Advice: "lspci -vv -PP -s " + hal.ShellWord(cmp.Or(d.card.Address, "ADDRESS")) + "  # shows the link, and the slot's bridge",
	}}
}

// starved reports whether an interface's port is faster than its PCI link. Those on a mainboard often have fewer lanes by design.
func (d *device) starved() bool {
	link, rate := d.card.Link, d.link.RateGbps
	coding := 128.0 / 130
	if link.GTs < 8 {
		coding = 8.0 / 10
	}
	return rate != nil && *rate > link.GTs*float64(link.Lanes)*coding
}

// unsupported reports whether a device's backend has no use for its kind.
func (d *device) unsupported() bool {
	return slices.ContainsFunc(d.offers[0].Findings, func(f hal.Finding) bool { return f.Code == "unsupported" })
}

// misfits compares the MTU of each RoCE port with that of the interface of its GID.
func (inv *inventory) misfits(d *device) (found []hal.Finding) {
	const largest, headers, roomy = 4096, 96, 4200 // the kernel leaves that room for headers
	for _, info := range d.offers[0].Ports {
		p, _ := d.rdmaPort(info.Number)
		link := inv.interfaceOf(p)
		if p.LinkLayer != "Ethernet" || d.rdma.IWARP || link == nil || link.MTU == nil {
			continue
		}
		gid, _ := p.BestGID()
		fits := roce.MTU(*link.MTU, cmp.Or(gid.Address, netip.IPv4Unspecified()))
		f, raise := hal.Finding{Code: "mtu", Fatal: true}, roomy
		switch {
		case fits == 0:
			f.Cause, raise = "which holds no RoCE packet", 1500
		case fits < info.MTU:
			f.Cause = fmt.Sprintf("and port %d sends payloads of %d bytes, which do not fit", p.Number, info.MTU)
		case *link.MTU >= largest && *link.MTU < largest+headers:
			f.Cause, f.Fatal = fmt.Sprintf("just too little for payloads of %d bytes and their headers", largest), false
		default:
			continue
		}
		f.Cause = fmt.Sprintf("%s has an MTU of %d, %s", link.Name, *link.MTU, f.Cause)
		f.Advice = fmt.Sprintf("ip link set dev %s mtu %d  # and on the switch", hal.ShellWord(link.Name), raise)
		found = append(found, f)
	}
	return found
}

func (d *device) risingErrors(before, after reading) (found []hal.Finding) {
	for _, port := range d.ports() {
		var risen []string
		now := after.counters[port].Errors
		for _, name := range slices.Sorted(maps.Keys(now)) {
			if n := rise(before.counters[port].Errors[name], now[name]); n != nil && *n > 0 {
				risen = append(risen, fmt.Sprint(name, " by ", *n))
			}
		}
		if risen != nil {
			found = append(found, hal.Finding{
				Code: "errors-rising", Cause: fmt.Sprintf("port %d's error counters have risen: %s; check the cable, and the switch for drops", port.Port, strings.Join(risen, ", ")),
				Advice: "hwprobe watch " + hal.ShellWord(d.name) + "  # shows when they stop",
			})
		}
	}
	return found
}
