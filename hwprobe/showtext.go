package hwprobe

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// sheet is the rows of one device in show. It leaves out what is unknown.
type sheet [][]string

func (s *sheet) heading(text string) { *s = append(*s, []string{text}) }

func (s *sheet) add(label string, parts ...string) {
	if value := joined(", ", parts...); value != "" {
		*s = append(*s, []string{"  " + label, value})
	}
}

func printShown(out *screen, devices []shownDevice) error {
	for i, d := range devices {
		var s sheet
		if i > 0 {
			s.heading("")
		}
		s.heading(d.Name)
		s.add("driver", text("%s", d.Driver))
		s.add("firmware", text("%s", d.Firmware))
		s.add("model", text("%s", d.Model))
		s.add("GUID", text("%s", d.GUID))
		s.add("PCI", text("%s", d.PCI.Address), text("id %s", d.PCI.ID))
		s.add("PCI link", text("%v", d.PCI.Link), text("at most %v", d.PCI.BestLink))
		s.add("near", text("NUMA node %d", d.NUMA), text("CPUs %s", d.CPUs))
		for _, p := range d.Ports {
			s.port(p)
		}
		for _, b := range d.Backends {
			s.backend(b)
		}
		out.table(s)
	}
	return out.err
}

func (s *sheet) port(p shownPort) {
	s.heading(fmt.Sprint("port ", p.Number))
	s.add("state", joined(" ", cmp.Or(text("%s", p.State), "unknown"), text("(%s)", p.Physical)))
	s.add("link", text("%s", p.LinkLayer), text("%v Gb/s", p.RateGbps))
	if p.LID != nil && *p.LID != 0 {
		s.add("LID", text("%d", p.LID))
	}
	s.add("RDMA MTU", text("%d", p.MTU), text("at most %d", p.MaxMTU))
	for _, g := range p.GIDs {
		s.add(fmt.Sprint("GID ", g.Index), joined(" ", joined(", ", g.Address, text("%s", g.Type), text("%s", g.Interface)), map[bool]string{true: "(chosen)"}[g.Chosen]))
	}
	if i := p.Interface; i != nil {
		s.add("interface", i.Name, text("MAC %s", i.MAC), text("MTU %d", i.MTU))
		s.add("addresses", i.Addresses...)
		s.add("queues", joined(" ", text("%d receiving", i.RxQueues), text("(at most %d)", i.MaxRxQueues)), joined(" ", text("%d sending", i.TxQueues), text("(at most %d)", i.MaxTxQueues)))
		if i.XDPFeatures != nil {
			s.add("XDP", cmp.Or(strings.Join(i.XDPFeatures, ", "), "generic mode only"))
		}
		s.add("XDP program", text("id %d", i.XDPProgram))
	}
	s.add("RNR count", text("%d", p.RNR))
	if p.Counters == nil {
		return
	}
	var counted, unknown []string
	for _, name := range slices.Sorted(maps.Keys(p.Counters.Errors)) {
		if n := p.Counters.Errors[name]; n == nil {
			unknown = append(unknown, name+"=unknown")
		} else if *n > 0 {
			counted = append(counted, fmt.Sprint(name, "=", *n))
		}
	}
	if len(unknown) == len(p.Counters.Errors) {
		unknown = []string{"unknown"}
	}
	s.add("errors", cmp.Or(joined(", ", append(counted, unknown...)...), "none"))
}

func (s *sheet) backend(b shownBackend) {
	s.heading("backend " + b.Backend)
	s.add("usable", b.verdict())
	s.add("to mend it", b.Advice)
	for _, how := range []string{native, software, absent} {
		var names []string
		for _, p := range allPrimitives {
			if b.Primitives[p.name] == how {
				names = append(names, p.name)
			}
		}
		s.add(how, names...)
	}
	var limits []string
	for _, name := range slices.Sorted(maps.Keys(b.Limits)) {
		limits = append(limits, fmt.Sprint(name, "=", b.Limits[name]))
	}
	s.add("limits", limits...)
}
