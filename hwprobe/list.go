package hwprobe

import (
	"cmp"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/sysfs"
)

// listedDevice is the JSON of one device. What is unknown is null.
type listedDevice struct {
	Name    string       `json:"name"`
	Backend string       `json:"backend"`
	Usable  bool         `json:"usable"`
	Reason  string       `json:"reason"`
	Advice  string       `json:"advice"`
	Native  []string     `json:"native"`
	Ports   []listedPort `json:"ports"`
}

type listedPort struct {
	Number   int      `json:"number"`
	State    *string  `json:"state"`
	RateGbps *float64 `json:"rate_gbps"`
	GIDIndex *int     `json:"gid_index"`
	RNR      *uint64  `json:"rnr_count"`
}

func listCommand() *cobra.Command {
	var asJSON bool
	var tree string
	cmd := &cobra.Command{
		Use:     "list",
		Short:   "List the devices, and say why any cannot be used",
		Example: "  hwprobe list --json\n  hwprobe list --sysfs ./saved-tree",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			devices, err := list(tree)
			if err != nil {
				return err
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), map[string]any{"devices": devices})
			}
			return printDevices(cmd.OutOrStdout(), devices)
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print JSON")
	cmd.Flags().StringVar(&tree, "sysfs", "", "list the RDMA devices of this saved copy of /sys")
	return cmd
}

// list asks each backend, and adds the RDMA devices that none has claimed.
func list(tree string) ([]listedDevice, error) {
	devices := []listedDevice{}
	claimed := map[string]bool{}
	reasons := map[string]string{}
	if tree == "" {
		for _, driver := range hal.Drivers() {
			backend := driver.Info().Name
			infos, err := driver.Probe(hal.OptionsFrom(driver, os.Getenv))
			if err != nil {
				reasons[backend] = err.Error()
			}
			for _, info := range infos {
				devices, claimed[info.Name] = append(devices, listed(backend, info)), true
			}
		}
	} else if info, err := os.Stat(tree); err != nil {
		return nil, err
	} else if !info.IsDir() {
		return nil, fmt.Errorf("%s is no folder; unpack it first", tree)
	}
	for _, d := range sysfs.RDMADevices(cmp.Or(tree, "/sys")) {
		if claimed[d.Name] {
			continue
		}
		info := d.Info()
		if info.Unusable = "it is in a saved tree"; tree == "" {
			info.Unusable = cmp.Or(reasons[d.Backend()], "this program has no "+d.Backend()+" backend")
		}
		devices = append(devices, listed(d.Backend(), info))
	}
	return devices, nil
}

func listed(backend string, info hal.DeviceInfo) listedDevice {
	d := listedDevice{
		Name: info.Name, Backend: backend, Usable: info.Unusable == "", Reason: info.Unusable,
		Advice: info.Advice, Native: info.Native.Names(), Ports: []listedPort{},
	}
	for _, p := range info.Ports {
		port := listedPort{Number: p.Number, RateGbps: p.RateGbps, GIDIndex: p.GIDIndex, RNR: p.RNR}
		if p.State != "" {
			port.State = &p.State
		}
		d.Ports = append(d.Ports, port)
	}
	return d
}

func printDevices(out io.Writer, devices []listedDevice) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	fmt.Fprintln(table, "DEVICE\tBACKEND\tPORTS\tUSABLE")
	for _, d := range devices {
		var ports []string
		for _, p := range d.Ports {
			state, rate := "unknown", ""
			if p.State != nil {
				state = *p.State
			}
			if p.RateGbps != nil {
				rate = " " + strconv.FormatFloat(*p.RateGbps, 'f', -1, 64) + " Gb/s"
			}
			ports = append(ports, state+rate)
		}
		usable := "yes"
		if !d.Usable {
			usable = strings.TrimSuffix("no: "+d.Reason+"; "+d.Advice, "; ")
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", printable(d.Name), d.Backend, printable(cmp.Or(strings.Join(ports, ", "), "-")), printable(usable))
	}
	return table.Flush()
}
