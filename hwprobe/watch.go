package hwprobe

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
)

type watchFlags struct {
	inspectFlags
	interval   time.Duration
	count      uint
	prometheus bool
}

// portRates is the JSON of a port in watch. Each figure is for a second.
type portRates struct {
	portName
	RxBytes   *float64 `json:"rx_bytes"`
	TxBytes   *float64 `json:"tx_bytes"`
	RxPackets *float64 `json:"rx_packets"`
	TxPackets *float64 `json:"tx_packets"`
	Errors    *float64 `json:"errors"`
}

func watchCommand() *cobra.Command {
	var f watchFlags
	cmd := &cobra.Command{
		Use:               "watch [DEVICE...]",
		Short:             "Show each port's bytes, packets and errors a second",
		Example:           "  hwprobe watch\n  hwprobe watch mlx5_0 --interval 5s --count 3 --json\n  hwprobe watch --prometheus",
		ValidArgsFunction: completer(f.deviceNames),
		RunE: func(cmd *cobra.Command, names []string) error {
			inv, devices, err := surveyFor(f.tree, names)
			if err != nil {
				return err
			}
			first, err := inv.read(devices)
			if err != nil {
				return err
			} else if f.prometheus {
				return printMetrics(cmd.OutOrStdout(), first)
			} else if len(first.ports) == 0 {
				return fmt.Errorf("only RDMA devices and network interfaces have counters, and there is none in %q", cmp.Or(strings.Join(names, " "), f.tree))
			}
			ctx, stop := signal.NotifyContext(cmd.Context(), os.Interrupt, syscall.SIGTERM)
			defer stop()
			return f.watch(ctx, screenOf(cmd.OutOrStdout()), first, func() (reading, error) { return inv.read(devices) })
		},
	}
	f.add(cmd)
	timeFlag(cmd, &f.interval, "interval", time.Second, "the time between readings")
	cmd.Flags().UintVarP(&f.count, "count", "c", 0, "stop after this many")
	cmd.Flags().BoolVar(&f.prometheus, "prometheus", false, "print the counters once, in Prometheus's text format")
	cmd.MarkFlagsMutuallyExclusive("prometheus", "json")
	return cmd
}

func (f *watchFlags) watch(ctx context.Context, s *screen, before reading, read func() (reading, error)) error {
	ticks := time.Tick(f.interval)
	for n := uint(0); s.err == nil && (f.count == 0 || n < f.count); n++ {
		select {
		case <-ticks:
		case <-ctx.Done():
			return nil
		}
		after, err := read()
		if err != nil {
			return err
		}
		all := rates(before, after)
		if before = after; f.json {
			s.err = printJSON(s.out, map[string]any{"time": after.at, "ports": all})
			continue
		} else if s.moves && f.count == 0 {
			s.printf("\x1b[H\x1b[J")
		} else if n > 0 {
			s.printf("\n")
		}
		rows := [][]string{{after.at.Format(time.TimeOnly), "PORT", "   RX B/s", "   TX B/s", "RX PKT/s", "TX PKT/s", "ERRORS/s"}}
		for _, r := range all {
			rows = append(rows, []string{r.Device, strconv.Itoa(r.Port), scaled(9, r.RxBytes), scaled(9, r.TxBytes), scaled(8, r.RxPackets), scaled(8, r.TxPackets), scaled(8, r.Errors)})
		}
		s.table(rows)
	}
	return s.err
}

func rates(before, after reading) (all []portRates) {
	perSecond := func(n *uint64) *float64 {
		if n == nil {
			return nil
		}
		return new(float64(*n) / after.at.Sub(before.at).Seconds())
	}
	for _, name := range after.ports {
		a, b := before.counters[name], after.counters[name]
		var errors *uint64
		for counter := range b.Errors {
			if n := rise(a.Errors[counter], b.Errors[counter]); n != nil {
				errors = new(*cmp.Or(errors, new(uint64)) + *n)
			}
		}
		all = append(all, portRates{
			name, perSecond(rise(a.RxBytes, b.RxBytes)), perSecond(rise(a.TxBytes, b.TxBytes)),
			perSecond(rise(a.RxPackets, b.RxPackets)), perSecond(rise(a.TxPackets, b.TxPackets)), perSecond(errors),
		})
	}
	return all
}

// scaled writes a rate with k, M or G, to the right of a column.
func scaled(width int, rate *float64) string {
	if rate == nil {
		return fmt.Sprintf("%*s", width, "unknown")
	} else if *rate < 1000 {
		return fmt.Sprintf("%*s", width, humanize.FtoaWithDigits(*rate, 2))
	}
	value, prefix := humanize.ComputeSI(*rate)
	return fmt.Sprintf("%*.1f%s", width-1, value, prefix)
}
