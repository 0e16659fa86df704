package hwprobe

import (
	"cmp"
	"errors"
	"strconv"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell/hal"
)

// listedDevice is the JSON of one device under one backend. What is unknown is null.
type listedDevice struct {
	Name string `json:"name"`
	usability
	NUMA   *int         `json:"numa_node"`
	Native []string     `json:"native"`
	Ports  []listedPort `json:"ports"`
}

type usability struct {
	Backend string `json:"backend"`
	Usable  bool   `json:"usable"`
	Reason  string `json:"reason"`
	Advice  string `json:"advice"`
}

func (o *offer) usability() usability {
	f := o.obstacle()
	return usability{o.backend, !f.Fatal, f.Cause, f.Advice}
}

func (u usability) verdict() string {
	if u.Usable {
		return "yes"
	}
	return "no: " + u.Reason
}

type listedPort struct {
	Number   int      `json:"number"`
	State    *string  `json:"state"`
	RateGbps *float64 `json:"rate_gbps"`
	GIDIndex *int     `json:"gid_index"`
	RNR      *uint64  `json:"rnr_count"`
}

func listPort(p hal.PortInfo) listedPort {
	return listedPort{p.Number, known(p.State), p.RateGbps, p.GIDIndex, p.RNR}
}

func listCommand() *cobra.Command {
	var f inspectFlags
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the devices, and say why any cannot be used",
		Example: "  hwprobe list --json\n  hwprobe list --sysfs ./saved-tree",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) > 0 {
				return errors.New("list takes no device; for one, run hwprobe show " + hal.ShellWord(args[0]))
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, _ []string) error {
			inv, err := survey(f.tree)
			if err != nil {
				return err
			} else if f.json {
				return printJSON(cmd.OutOrStdout(), map[string]any{"devices": inv.list()})
			}
			return printList(screenOf(cmd.OutOrStdout()), inv.list())
		},
	}
	f.add(cmd)
	return cmd
}

func (inv *inventory) list() []listedDevice {
	list := []listedDevice{}
	for _, d := range inv.devices {
		for _, o := range d.offers {
			listed := listedDevice{d.name, o.usability(), d.card.NUMA, o.Native.Names(), []listedPort{}}
			for _, p := range o.Ports {
				listed.Ports = append(listed.Ports, listPort(p))
			}
			list = append(list, listed)
		}
	}
	return list
}

// printList gives each further port of a device a row.
func printList(s *screen, devices []listedDevice) error {
	rows, mendable := [][]string{{"DEVICE", "BACKEND", "STATE", "SPEED", "NUMA", "USABLE"}}, false
	for _, d := range devices {
		mendable = mendable || d.Advice != ""
		rows = append(rows, []string{d.Name, d.Backend, "-", "-", cmp.Or(text("%d", d.NUMA), "-"), d.verdict()})
		for i, p := range d.Ports {
			state, rate := cmp.Or(text("%s", p.State), "unknown"), cmp.Or(text("%v Gb/s", p.RateGbps), "-")
			if i > 0 {
				rows = append(rows, []string{"  port " + strconv.Itoa(p.Number), "", state, rate})
			} else {
				copy(rows[len(rows)-1][2:], []string{state, rate})
			}
		}
	}
	if s.table(rows); len(devices) == 0 {
		s.say("", noDevices)
	} else if mendable && s.width > 0 {
		s.say("\n", "hwprobe doctor says what mends those that cannot be used.")
	}
	return s.err
}
