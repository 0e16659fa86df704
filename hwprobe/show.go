package hwprobe

import (
	"cmp"
	"maps"
	"slices"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/sysfs"
)

// shownDevice is the JSON of show. What is unknown, or does not apply, is null.
type shownDevice struct {
	Name     string         `json:"name"`
	Driver   *string        `json:"driver"`
	Firmware *string        `json:"firmware"`
	Model    *string        `json:"model"`
	GUID     *string        `json:"guid"`
	PCI      shownPCI       `json:"pci"`
	NUMA     *int           `json:"numa_node"`
	CPUs     *string        `json:"cpus"`
	Ports    []shownPort    `json:"ports"`
	Backends []shownBackend `json:"backends"`
}

type shownPCI struct {
	Address  *string     `json:"address"`
	ID       *string     `json:"id"`
	Link     *sysfs.Link `json:"link"`
	BestLink *sysfs.Link `json:"max_link"`
}

type shownPort struct {
	listedPort
	Physical  *string           `json:"physical_state"`
	LinkLayer *string           `json:"link_layer"`
	LID       *int              `json:"lid"`
	MTU       *int              `json:"mtu"`
	MaxMTU    *int              `json:"max_mtu"`
	GIDs      []shownGID        `json:"gids"`
	Interface *interfaceDetails `json:"interface"`
	Counters  *sysfs.Counters   `json:"counters"`
}

type shownGID struct {
	Index     int     `json:"index"`
	Address   string  `json:"address"`
	Type      *string `json:"type"`
	Interface *string `json:"interface"`
	Chosen    bool    `json:"chosen"`
}

type shownBackend struct {
	usability
	Primitives map[string]string `json:"primitives"`
	Limits     map[string]uint64 `json:"limits"`
}

func showCommand() *cobra.Command {
	var f inspectFlags
	cmd := &cobra.Command{
		Use:               "show [DEVICE...]",
		Short:             "Show all that is known of a device",
		Example:           "  hwprobe show mlx5_0\n  hwprobe show eth0 --json",
		ValidArgsFunction: completer(f.deviceNames),
		RunE: func(cmd *cobra.Command, names []string) error {
			inv, devices, err := surveyFor(f.tree, names)
			if err != nil {
				return err
			} else if f.json {
				return printJSON(cmd.OutOrStdout(), map[string]any{"devices": inv.show(devices)})
			}
			return printShown(screenOf(cmd.OutOrStdout()), inv.show(devices))
		},
	}
	f.add(cmd)
	return cmd
}

func (inv *inventory) show(devices []*device) []shownDevice {
	all := []shownDevice{}
	for _, d := range devices {
		first, c := &d.offers[0], d.card
		var firmware, model, guid string
		if d.rdma != nil {
			firmware, model, guid = d.rdma.Identity()
		} else if d.link != nil {
			firmware = d.link.firmware
		}
		shown := shownDevice{
			Name: d.name, Driver: known(c.Driver), Firmware: known(cmp.Or(first.Firmware, firmware)), Model: known(model), GUID: known(guid),
			PCI: shownPCI{known(c.Address), known(c.ID), c.Link, c.BestLink}, NUMA: c.NUMA, CPUs: known(c.CPUs), Ports: []shownPort{},
		}
		for _, p := range first.Ports {
			shown.Ports = append(shown.Ports, inv.showPort(d, p))
		}
		for _, o := range d.offers {
			shown.Backends = append(shown.Backends, shownBackend{o.usability(), primitives(&o), limits(&o)})
		}
		all = append(all, shown)
	}
	return all
}

func (inv *inventory) showPort(d *device, info hal.PortInfo) shownPort {
	shown := shownPort{listedPort: listPort(info), MTU: known(info.MTU), MaxMTU: known(info.MaxMTU), GIDs: []shownGID{}}
	if d.link != nil {
		shown.Interface, shown.Counters = d.link.details(), &d.link.Counters
	}
	p, found := d.rdmaPort(info.Number)
	if !found {
		return shown
	}
	for _, g := range p.GIDs {
		chosen := info.GIDIndex != nil && *info.GIDIndex == g.Index
		shown.GIDs = append(shown.GIDs, shownGID{g.Index, g.Address.String(), known(g.Type), known(g.Interface), chosen})
	}
	shown.Physical, shown.LinkLayer, shown.LID, shown.Counters = known(p.Physical), known(p.LinkLayer), p.LID, new(p.Counters())
	if shown.Interface = inv.interfaceOf(p).details(); shown.Interface == nil && p.Interface != "" {
		shown.Interface = &interfaceDetails{Name: p.Interface} // it is in another namespace, or was not saved
	}
	return shown
}

// rdmaPort returns a port, with the interface of the GID that its backend has chosen.
func (d *device) rdmaPort(number int) (p sysfs.RDMAPort, found bool) {
	if d.rdma == nil {
		return p, false
	}
	i := slices.IndexFunc(d.rdma.Ports, func(p sysfs.RDMAPort) bool { return p.Number == number })
	if i < 0 {
		return p, false
	}
	p = d.rdma.Ports[i]
	for _, info := range d.offers[0].Ports {
		for _, g := range p.GIDs {
			if info.Number == number && info.GIDIndex != nil && *info.GIDIndex == g.Index {
				p.Interface = cmp.Or(g.Interface, p.Interface)
			}
		}
	}
	return p, true
}

const native, software, absent = "native", "software", "absent"

// allPrimitives has what stands in for each that a device lacks.
var allPrimitives = []struct {
	name      string
	needs     hal.Caps
	otherwise string
}{
	{"send", 0, absent}, {"order", hal.CapOrder, software}, {"put", hal.CapPut, software}, {"get", hal.CapGet, software},
	{"atomics", hal.CapAtomics, software}, {"coherent-atomics", hal.CapAtomics | hal.CapCoherent, software},
	{"events", hal.CapEvents, software}, {"mapping", hal.CapMapping, absent},
}

// primitives returns nil for a device that could not be asked.
func primitives(o *offer) map[string]string {
	if o.Unusable != "" && o.Native == 0 {
		return nil
	}
	how := make(map[string]string)
	for _, p := range allPrimitives {
		if how[p.name] = p.otherwise; o.Native&p.needs == p.needs {
			how[p.name] = native
		}
	}
	return how
}

func limits(o *offer) map[string]uint64 {
	all := make(map[string]uint64)
	for name, n := range map[string]int{"inline": o.Limits.Inline, "max_send": o.Limits.MaxSend, "max_transfer": o.Limits.MaxTransfer} {
		if n > 0 {
			all[name] = uint64(n)
		}
	}
	maps.Copy(all, o.Capacities)
	return all
}
