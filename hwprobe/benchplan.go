package hwprobe

import (
	"context"
	"fmt"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/either"
)

const (
	maxGoroutines = 1024
	maxCases      = 10_000
	standardTime  = 700 * time.Millisecond
)

// plan is the flags of bench on which the ranks must agree.
type plan struct {
	Cases, Sizes  []string
	API           string
	Time          time.Duration
	Goroutines    int
	Offset        int
	Percentiles   bool
	Collect       bool
	Registered    bool
	DeviceAtomics bool
}

var standardPlan = plan{API: either.Worker, Time: standardTime, Goroutines: 1}

func (p *plan) add(cmd *cobra.Command) {
	flags := cmd.Flags()
	flags.StringSliceVar(&p.Cases, "case", nil, "the cases; by default the headline ones")
	flags.StringSliceVar(&p.Sizes, "sizes", nil, "for cases that name none: 8,100,4k or 8..1M")
	flags.StringVar(&p.API, "api", standardPlan.API, "worker or shared")
	timeFlag(cmd, &p.Time, "time", standardTime, "how long to time each case")
	flags.BoolVar(&p.Percentiles, "percentiles", false, "also time the rounds of a latency singly")
	flags.BoolVar(&p.Collect, "collect", false, "keep the garbage collector busy meanwhile")
	flags.IntVar(&p.Goroutines, "goroutines", 1, "on each rank, with --api shared")
	flags.Var((*sizeValue)(&p.Offset), "offset", "shift buffers and offsets by this many bytes")
	flags.BoolVar(&p.Registered, "registered", false, "aim at registered heap, not at a window")
	flags.BoolVar(&p.DeviceAtomics, "device-atomics", false, "leave atomics to the NIC")
	complete(cmd, "case", kindNames)
	complete(cmd, "api", func() []string { return []string{either.Worker, either.Shared} })
}

// agree has the ranks that were given no flags take the plan of those that were.
func (p *plan) agree(ctx context.Context, job *doorbell.Job) error {
	all, err := share(ctx, job, "bench", *p)
	if err != nil {
		return err
	}
	given := slices.DeleteFunc(all, func(other plan) bool { return reflect.DeepEqual(other, standardPlan) })
	for _, *p = range given {
		if !reflect.DeepEqual(*p, given[0]) {
			return fmt.Errorf("the ranks were given different flags, %+v and %+v; it is enough to give them to one", given[0], *p)
		}
	}
	return nil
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

// swept is the kinds for --sizes alone.
var swept = []string{"put-bw", "get-bw", "tag-bw", "tag-lat"}

func (p *plan) parse() (cases []benchCase, err error) {
	p.API = strings.ToLower(strings.TrimSpace(p.API))
	texts := p.Cases
	switch {
	case p.API != either.Worker && p.API != either.Shared:
		return nil, fmt.Errorf("unknown API %q; there are worker and shared", p.API)
	case p.Goroutines < 1 || p.Goroutines > maxGoroutines || p.Goroutines > 1 && p.API != either.Shared:
		return nil, fmt.Errorf("--goroutines is %d; it takes 1, or up to %d with --api shared", p.Goroutines, maxGoroutines)
	case len(texts) == 0 && len(p.Sizes) > 0:
		texts = swept
	case len(texts) == 0:
		texts = headline
	}
	var sizes []int
	for _, text := range p.Sizes {
		more, err := parseSizes(text)
		if err != nil {
			return nil, fmt.Errorf("--sizes: %w", err)
		}
		sizes = append(sizes, more...)
	}
	for _, text := range texts {
		more, err := parseCases(text, sizes)
		if err != nil {
			return nil, err
		} else if cases = append(cases, more...); len(cases) > maxCases {
			return nil, fmt.Errorf("that is over %d cases", maxCases)
		}
	}
	return cases, nil
}

func kindNames() (names []string) {
	for _, k := range benchKinds {
		names = append(names, k.name)
	}
	return names
}

// parseCases reads a kind and its sizes. If it names none and can have any, it takes those that are given.
func parseCases(text string, sizes []int) (cases []benchCase, err error) {
	name, size, sized := strings.Cut(strings.ToLower(text), "/")
	i := slices.Index(kindNames(), strings.TrimSpace(name))
	if i < 0 {
		return nil, fmt.Errorf("unknown case %q; the kinds are %s", text, strings.Join(kindNames(), ", "))
	}
	c := benchCase{&benchKinds[i], 8}
	if c.unit == gigabytes && c.sizes != blockSize {
		c.size = 1 << 20
	}
	fixed := c.sizes == noSize || c.sizes == wordSize
	if !sized && (fixed || len(sizes) == 0) {
		return []benchCase{c}, nil
	} else if sized {
		if sizes, err = parseSizes(size); err != nil {
			return nil, fmt.Errorf("case %q: %w", text, err)
		} else if c.sizes == noSize || fixed && !slices.Equal(sizes, []int{8}) {
			return nil, fmt.Errorf("case %q: there is only %v", text, c)
		}
	}
	for _, c.size = range sizes {
		cases = append(cases, c)
	}
	return cases, nil
}
