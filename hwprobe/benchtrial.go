package hwprobe

import (
	"cmp"
	"context"
	"encoding/binary"
	"slices"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
)

const (
	// batches is how many timings a figure is the median of.
	batches = 9

	maxSamples = 1 << 20
)

// trial is one case on one rank.
type trial struct {
	*plan
	ctx    context.Context
	job    *doorbell.Job
	worker *doorbell.Worker // nil for the Shared API
	size   int
	team   *coll.Group // the ranks that work; nil on the others

	// The kind's setup sets these.
	loop    func(n int) error // n rounds of the work; nil on a rank with no part in it
	ops     int               // operations in a round
	elapsed time.Duration     // set by a loop that takes its own time
	checks  []func() error    // of the data, once all ranks are done
	cleanUp []func() error

	samples []time.Duration // of single rounds, once it is not nil
}

// figure is what a case comes to, in its unit.
type figure struct {
	Value       float64            `json:"value"`
	Percentiles map[string]float64 `json:"percentiles,omitempty"`
}

var percentiles = []struct {
	name  string
	share float64
}{{"p50", 0.5}, {"p90", 0.9}, {"p99", 0.99}, {"p99.9", 0.999}}

// measure sets the case up, times it and checks its data. Rank 0 gets the figure.
func (t *trial) measure(c benchCase) (f figure, err error) {
	t.ops = 1
	if err := c.setup(t); err != nil {
		return f, err
	}
	if t.Collect && t.team != nil {
		defer collect()()
	}
	timings, rounds, err := t.batches()
	if err == nil && t.team != nil && t.Percentiles && (c.unit == nanoseconds || c.unit == microseconds) {
		t.samples, rounds = []time.Duration{}, min(rounds*batches, maxSamples)
		_, err = t.batch(&rounds)
	}
	barrier := func() error { return t.job.Barrier(t.ctx) }
	for _, step := range slices.Concat([]func() error{barrier}, t.checks, []func() error{barrier}, t.cleanUp, []func() error{barrier}) {
		if err == nil {
			err = step()
		}
	}
	if err != nil || t.job.Rank() != 0 {
		return f, err
	}
	slices.Sort(timings)
	slices.Sort(t.samples)
	if f.Value = inUnit(timings[batches/2], c.size, c.unit); len(t.samples) > 0 {
		f.Percentiles = make(map[string]float64)
		for _, p := range percentiles {
			f.Percentiles[p.name] = inUnit(float64(t.samples[int(p.share*float64(len(t.samples)))])/float64(t.ops), c.size, c.unit)
		}
	}
	return f, nil
}

// batches returns, on rank 0, the nanoseconds of an operation in each, and the rounds in one. The first batch
// connects and touches memory. Later ones grow to their length, and then count.
func (t *trial) batches() (timings []float64, rounds int, err error) {
	for n, first := 1, true; t.team != nil; first = false {
		if rounds = n; len(timings) == batches {
			n = 0
		}
		wall, err := t.batch(&n)
		if err != nil || n == 0 {
			return timings, rounds, err
		}
		switch goal := t.Time / batches; {
		case first || t.job.Rank() != 0:
		case len(timings) > 0 || wall >= goal*2/3:
			timings = append(timings, float64(t.elapsed.Nanoseconds())/float64(n*t.ops))
		default:
			n = max(n+1, int(float64(n)*min(16, float64(goal)/float64(max(wall, 1)))))
		}
	}
	return nil, 0, nil
}

// batch runs as many rounds as rank 0 says in n.
func (t *trial) batch(n *int) (time.Duration, error) {
	all, err := t.team.Values(t.ctx, "batch", binary.LittleEndian.AppendUint64(nil, uint64(*n)))
	if err != nil {
		return 0, err
	}
	if *n = int(binary.LittleEndian.Uint64(all[0])); *n == 0 || t.loop == nil {
		return t.Time, nil
	} else if t.samples != nil {
		return t.Time, t.singly(*n)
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

// singly times each of n rounds, with one reading of the clock between two.
func (t *trial) singly(n int) error {
	t.samples = slices.Repeat([]time.Duration{1}, n) // which touches its pages
	start, last := time.Now(), time.Duration(0)
	for i := range t.samples {
		t.elapsed = 0
		if err := t.loop(1); err != nil {
			return err
		}
		now := time.Since(start)
		t.samples[i], last = cmp.Or(t.elapsed, now-last), now
	}
	return nil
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
