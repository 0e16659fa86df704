package hwprobe

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/either"
)

const (
	maxBenchSize  = 1 << 30
	maxGoroutines = 1024

	// batches is how many timings a figure is the median of.
	batches = 9
)

type benchFlags struct {
	jobFlags
	cases         []string
	api           string
	duration      time.Duration
	goroutines    int
	offset        int
	registered    bool
	deviceAtomics bool
}

type benchResult struct {
	Case    string  `json:"case"`
	Backend string  `json:"backend"`
	API     string  `json:"api"`
	Value   float64 `json:"value"`
	Unit    string  `json:"unit"`
}

func benchCommand() *cobra.Command {
	var f benchFlags
	cmd := &cobra.Command{
		Use:   "bench",
		Short: "Time operations between processes",
		Long: "Time operations between the first two ranks of the job, or with a partner that\n" +
			"it starts. A case is a kind and a size. The kinds are:\n\n" + describeKinds(),
		Example: "  hwprobe bench\n  hwprobe bench --case put-bw/64k,queue-lat/8 --api shared --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			cases, err := f.parse()
			if err != nil {
				return err
			}
			return f.run(cmd.Context(), func(job *doorbell.Job) error { return f.bench(cmd, job, cases) })
		},
	}
	f.add(cmd)
	cmd.Flags().StringSliceVar(&f.cases, "case", nil, "the cases, with commas between (default: the headline ones)")
	cmd.Flags().StringVar(&f.api, "api", either.Worker, "worker or shared")
	cmd.Flags().DurationVar(&f.duration, "time", 700*time.Millisecond, "how long to time each case")
	cmd.Flags().IntVar(&f.goroutines, "goroutines", 1, "goroutines per rank in rate and bw cases; needs --api shared")
	cmd.Flags().IntVar(&f.offset, "offset", 0, "shift buffers and offsets by this many bytes")
	cmd.Flags().BoolVar(&f.registered, "registered", false, "aim at registered heap memory, not at a window")
	cmd.Flags().BoolVar(&f.deviceAtomics, "device-atomics", false, "leave atomics to the NIC")
	return cmd
}

// benchCase is a kind at one size.
type benchCase struct {
	*benchKind
	size int
}

func (c benchCase) String() string {
	if c.sizes == noSize {
		return c.name
	}
	return c.name + "/" + strconv.Itoa(c.size)
}

func (f *benchFlags) parse() (cases []benchCase, err error) {
	f.api = strings.ToLower(strings.TrimSpace(f.api))
	switch {
	case f.api != either.Worker && f.api != either.Shared:
		return nil, fmt.Errorf("unknown API %q; there are worker and shared", f.api)
	case f.goroutines < 1 || f.goroutines > maxGoroutines || f.goroutines > 1 && f.api != either.Shared:
		return nil, fmt.Errorf("--goroutines is %d; it takes 1, or up to %d with --api shared", f.goroutines, maxGoroutines)
	case f.offset < 0 || f.offset > maxBenchSize:
		return nil, fmt.Errorf("--offset is %d; it takes 0 to %d", f.offset, maxBenchSize)
	case f.duration <= 0:
		return nil, fmt.Errorf("--time is %v; it takes a time above zero", f.duration)
	case len(f.cases) == 0:
		f.cases = headline
	}
	for _, text := range f.cases {
		c, err := parseCase(text)
		if err != nil {
			return nil, err
		}
		cases = append(cases, c)
	}
	return cases, nil
}

func parseCase(text string) (benchCase, error) {
	name, size, sized := strings.Cut(strings.ToLower(text), "/")
	i := slices.IndexFunc(benchKinds, func(k benchKind) bool { return k.name == strings.TrimSpace(name) })
	if i < 0 {
		var known []string
		for _, k := range benchKinds {
			known = append(known, k.name)
		}
		return benchCase{}, fmt.Errorf("unknown case %q; the kinds are %s", text, strings.Join(known, ", "))
	}
	c := benchCase{&benchKinds[i], 8}
	if c.unit == gigabytes && c.sizes != blockSize {
		c.size = 1 << 20
	}
	if !sized {
		return c, nil
	}
	n, err := parseSize(size)
	switch {
	case err != nil:
		return c, fmt.Errorf("case %q: %w", text, err)
	case c.sizes == noSize || c.sizes == wordSize && n != 8:
		return c, fmt.Errorf("case %q: there is only %v", text, c)
	}
	c.size = n
	return c, nil
}

// parseSize reads k, M and G, with or without a B, as powers of 1,024, as the tools of this field do.
func parseSize(text string) (int, error) {
	unit := strings.TrimSuffix(strings.TrimSpace(text), "b")
	if strings.HasSuffix(unit, "k") || strings.HasSuffix(unit, "m") || strings.HasSuffix(unit, "g") {
		unit += "i"
	}
	n, err := humanize.ParseBytes(unit)
	if err != nil || n > maxBenchSize {
		return 0, fmt.Errorf("%q is no size from 0 to 1GiB, such as 65536 or 64k", text)
	}
	return int(n), nil
}

func (f *benchFlags) bench(cmd *cobra.Command, job *doorbell.Job, cases []benchCase) error {
	if job.Size() < 2 {
		return errors.New("bench needs a job of two ranks or more")
	}
	if err := pin(cmd.Context(), job, f.goroutines); err != nil {
		return err
	}
	route, err := job.Route(1)
	if err != nil {
		return err
	}
	var worker *doorbell.Worker
	if f.api == either.Worker {
		if worker, err = job.NewWorker(); err != nil {
			return err
		}
	}
	for _, c := range cases {
		t := &trial{benchFlags: f, ctx: cmd.Context(), job: job, worker: worker, size: c.size}
		result := benchResult{Case: c.String(), Backend: route.Backend, API: f.api, Unit: c.unit}
		if result.Value, err = t.measure(c); err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
		switch {
		case job.Rank() != 0:
		case f.json:
			err = printJSON(cmd.OutOrStdout(), result)
		default:
			decimals := min(max(1, 2-int(math.Floor(math.Log10(result.Value)))), 9) // for three digits that count
			_, err = fmt.Fprintf(cmd.OutOrStdout(), "%-26s %10.*f %-6s %s, %s\n", result.Case, decimals, result.Value, result.Unit, result.Backend, result.API)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// trial is one case on one rank.
type trial struct {
	*benchFlags
	ctx    context.Context
	job    *doorbell.Job
	worker *doorbell.Worker // nil for the Shared API
	size   int

	// The kind's setup sets these.
	loop    func(n int) error // n rounds of the work; nil on a rank with no part in it
	ops     int               // operations in a round
	elapsed time.Duration     // set by a loop that takes its own time
	checks  []func() error    // of the data, once all ranks are done
	cleanUp []func() error
}

// measure sets the case up, times it and checks its data. Rank 0 gets the figure.
func (t *trial) measure(c benchCase) (float64, error) {
	t.ops = 1
	if err := c.setup(t); err != nil {
		return 0, err
	}
	// The first batch connects and touches memory. Later ones grow to their length, and then count.
	var timings []float64
	for n, first := 1, true; ; first = false {
		if len(timings) == batches {
			n = 0
		}
		wall, err := t.batch(&n)
		if err != nil {
			return 0, err
		}
		if n == 0 {
			break
		}
		switch goal := t.duration / batches; {
		case first:
		case len(timings) > 0 || wall >= goal*2/3:
			timings = append(timings, float64(t.elapsed.Nanoseconds())/float64(n*t.ops))
		default:
			n = max(n+1, int(float64(n)*min(16, float64(goal)/float64(max(wall, 1)))))
		}
		if t.job.Rank() != 0 {
			timings = nil // rank 0 says when to stop
		}
	}
	barrier := func() error { return t.job.Barrier(t.ctx) }
	for _, f := range slices.Concat(t.checks, []func() error{barrier}, t.cleanUp, []func() error{barrier}) {
		if err := f(); err != nil {
			return 0, err
		}
	}
	if t.job.Rank() != 0 {
		return 0, nil
	}
	slices.Sort(timings)
	return inUnit(timings[batches/2], c.size, c.unit), nil
}

// batch runs as many rounds as rank 0 says in n.
func (t *trial) batch(n *int) (time.Duration, error) {
	all, err := t.job.Allgather(t.ctx, binary.LittleEndian.AppendUint64(nil, uint64(*n)))
	if err != nil {
		return 0, err
	}
	if *n = int(binary.LittleEndian.Uint64(all[0])); *n == 0 || t.loop == nil {
		return t.duration, nil
	}
	start := time.Now()
	t.elapsed = 0
	err = t.loop(*n)
	wall := time.Since(start)
	if t.elapsed == 0 {
		t.elapsed = wall
	}
	return wall, err
}

const (
	nanoseconds  = "ns"
	microseconds = "us"
	megaops      = "Mop/s"
	gigabytes    = "GB/s"
)

func inUnit(nsPerOp float64, size int, unit string) float64 {
	switch unit {
	case microseconds:
		return nsPerOp / 1e3
	case megaops:
		return 1e3 / nsPerOp
	case gigabytes:
		return float64(size) / nsPerOp
	}
	return nsPerOp
}
