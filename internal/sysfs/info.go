package sysfs

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/doorbell/doorbell/hal"
)

// Info returns what sysfs knows of a hal.DeviceInfo. A port's fault is fatal if no other port is sound.
func (d RDMADevice) Info() hal.DeviceInfo {
	info := hal.DeviceInfo{Name: d.Name}
	sound := slices.ContainsFunc(d.Ports, func(p RDMAPort) bool { return !d.Fault(p).Fatal })
	for _, p := range d.Ports {
		port := hal.PortInfo{Number: p.Number, State: p.State, RateGbps: p.RateGbps, RNR: p.RNR}
		if gid, ok := p.BestGID(); ok {
			port.GIDIndex = &gid.Index
		}
		info.Ports = append(info.Ports, port)
		if f := d.Fault(p); f.Code != "" && !d.IWARP {
			f.Fatal = f.Fatal && !sound
			info.Findings = append(info.Findings, f)
		}
	}
	if d.IWARP {
		info.Reject("unsupported", "it speaks iWARP, and not InfiniBand or RoCE", "")
	}
	return info
}

// Fault returns what is known to be wrong with a port, or the zero Finding.
func (d RDMADevice) Fault(p RDMAPort) hal.Finding {
	link, roce := cmp.Or(p.Interface, "INTERFACE"), p.LinkLayer == "Ethernet"
	down := func(why, advice string) hal.Finding {
		return hal.Finding{Code: "port-down", Fatal: true, Cause: fmt.Sprintf("port %d is %s%s", p.Number, p.State, why), Advice: advice}
	}
	noGID := func(fatal bool, cause, advice string) hal.Finding {
		return hal.Finding{Code: "no-gid", Fatal: fatal, Cause: fmt.Sprintf("port %d %s", p.Number, cause), Advice: advice}
	}
	addAddress := "ip address add ADDRESS/PREFIX dev " + hal.ShellWord(link)
	best, found := p.BestGID()
	switch active := p.State == "active" || p.State == ""; {
	case !active && roce:
		return down(": its interface is down, or has no link", "ip link set dev "+hal.ShellWord(link)+" up  # and check the cable")
	case !active && p.State != "down":
		return down(": it has a link, but no subnet manager has set it up", "systemctl start opensm  # on one host of the subnet")
	case !active && p.Physical == "Disabled":
		return down(": it has been disabled", fmt.Sprintf("ibportstate -C %s -P %d -D 0 %[2]d enable", hal.ShellWord(d.Name), p.Number))
	case !active:
		return down(": it has no link", "check the cable, and the port at its far end")
	case p.NoGID && roce:
		return noGID(true, "has no GID, since its interface has no address", addAddress)
	case p.NoGID:
		return noGID(true, "has no GID", "dmesg | grep "+hal.ShellWord(cmp.Or(d.Card().Driver, d.Name))+"  # to see why")
	case found && roce && best.Address.IsLinkLocalUnicast():
		return noGID(false, "has only link-local GIDs, which no router passes on", addAddress)
	}
	return hal.Finding{}
}
