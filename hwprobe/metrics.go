package hwprobe

import (
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/doorbell/doorbell/internal/sysfs"
)

var escapeLabel = strings.NewReplacer(`\`, `\\`, `"`, `\"`).Replace

// printMetrics writes Prometheus's text format. A counter that is unknown is left out.
func printMetrics(out io.Writer, r reading) error {
	var all strings.Builder
	one := func(n *uint64) map[string]*uint64 { return map[string]*uint64{"": n} }
	for _, family := range []struct {
		name, help string
		of         func(sysfs.Counters) map[string]*uint64
	}{
		{"receive_bytes", "Bytes received.", func(c sysfs.Counters) map[string]*uint64 { return one(c.RxBytes) }},
		{"transmit_bytes", "Bytes sent.", func(c sysfs.Counters) map[string]*uint64 { return one(c.TxBytes) }},
		{"receive_packets", "Packets received.", func(c sysfs.Counters) map[string]*uint64 { return one(c.RxPackets) }},
		{"transmit_packets", "Packets sent.", func(c sysfs.Counters) map[string]*uint64 { return one(c.TxPackets) }},
		{"errors", "Faults of the link or the fabric.", func(c sysfs.Counters) map[string]*uint64 { return c.Errors }},
	} {
		metric := "doorbell_port_" + family.name + "_total"
		fmt.Fprintf(&all, "# HELP %s %s\n# TYPE %[1]s counter\n", metric, family.help)
		for _, p := range r.ports {
			values := family.of(r.counters[p])
			for _, name := range slices.Sorted(maps.Keys(values)) {
				if values[name] != nil {
					fmt.Fprintf(&all, "%s{device=\"%s\",kind=%q,port=\"%d\"%s} %d\n",
						metric, escapeLabel(printable(p.Device)), p.Kind, p.Port, text(",counter=%q", known(name)), *values[name])
				}
			}
		}
	}
	_, err := io.WriteString(out, all.String())
	return err
}
