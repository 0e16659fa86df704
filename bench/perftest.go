package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

const perftestSuite = "perftest"

// verbsCases pairs cases with the programs of perftest that do the same work. Each
// has the column of its table to read, and what turns that into the case's unit.
// For latency that is the mean, as doorbell's figure is.
var verbsCases = map[string]struct {
	program    string
	iterations int
	column     int
	scale      float64
	unit       string
	goal       float64
}{
	"put-bw/1048576": {"ib_write_bw", 128, 3, 1.0 / 8, "GB/s", 0.9},
	"get-bw/1048576": {"ib_read_bw", 128, 3, 1.0 / 8, "GB/s", 0.9},
	"fadd-lat/8":     {"ib_atomic_lat", 5000, 5, 1e3, "ns", 0.9},
	"event-lat/8":    {"ib_write_lat", 5000, 5, 1e3, "ns", 0.9},
	"queue-lat/8":    {"ib_send_lat", 5000, 5, 1e3, "ns", 0.9},
	"queue-rate/8":   {"ib_send_bw", 20000, 4, 1, "Mop/s", 4},
}

func (f *field) verbsContestants(name string, duration time.Duration) []contestant {
	c := verbsCases[name]
	_, size, _ := strings.Cut(name, "/")
	return []contestant{
		{"doorbell", func(ctx context.Context) (sample, error) {
			return single(ctx, nil, f.hwprobe, "bench", "--json", "--backend", "verbs", "--device-atomics", "--time", duration.String(), "--case", name)
		}},
		{c.program, func(ctx context.Context) (sample, error) {
			out, err := pair(ctx, nil, func(port, core string) (server, client []string) {
				server = []string{"taskset", "-c", core, c.program, "-F", "--report_gbits", "-p", port, "-s", size, "-n", strconv.Itoa(c.iterations)}
				return server, slices.Concat(server, []string{"127.0.0.1"})
			})
			for line := range strings.Lines(string(out)) {
				if fields := strings.Fields(line); len(fields) > c.column && fields[0] == size {
					value, err := strconv.ParseFloat(fields[c.column], 64)
					return sample{value: value * c.scale, unit: c.unit}, err
				}
			}
			return sample{}, errors.Join(err, fmt.Errorf("%s printed no figures:\n%s", c.program, out))
		}},
	}
}
