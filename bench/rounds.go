package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"slices"
	"text/tabwriter"
	"time"
)

const (
	// sameState is how far the bare line's times may differ within a round. A
	// hypervisor that moves a core to another die changes them four times over.
	sameState = 1.5

	runTimeout = 2 * time.Minute
)

// row is one case of one suite.
type row struct {
	suite suite
	name  string
	duels []duel

	crowded bool // more than two ranks work, so two cores' distance says little
}

// duel is doorbell and the best peer in one round.
type duel struct {
	ours, best sample
	ratio      float64 // above 1 if doorbell is faster
	line       float64
}

// play runs one round. Who goes first changes from round to round.
func (r *row) play(ctx context.Context, f *field, o options, round int) error {
	all := f.contestants(r.suite, r.name, o)
	samples := make([]sample, len(all))
	for turn := range all {
		i := (turn + round) % len(all)
		ctx, cancel := context.WithTimeout(ctx, runTimeout+20*o.time)
		s, err := all[i].run(ctx)
		if cancel(); err != nil {
			return err
		}
		s.who = all[i].name
		samples[i] = s
	}
	if d, ok := judge(samples, r.crossesCores()); ok {
		r.duels = append(r.duels, d)
	}
	return nil
}

// judge compares the first sample with the best of the others. It reports false if
// the state matters and they did not all see the same.
func judge(samples []sample, stateMatters bool) (duel, bool) {
	var lines []float64
	for _, s := range samples {
		lines = append(lines, s.lines[:]...)
	}
	d := duel{ours: samples[0], line: median(lines)}
	d.best = slices.MaxFunc(samples[1:], func(a, b sample) int { return cmp.Compare(a.speed(), b.speed()) })
	d.ratio = d.ours.speed() / d.best.speed()
	return d, !stateMatters || slices.Max(lines) <= sameState*slices.Min(lines)
}

func (s sample) speed() float64 {
	if s.unit == "ns" || s.unit == "us" {
		return 1 / s.value
	}
	return s.value
}

func median(values []float64) float64 {
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// summary is the medians of some duels, and the range of their ratios.
type summary struct {
	ours, peer, line float64
	unit, who        string
	ratio, low, high float64
	rounds           int
}

func summarize(duels []duel) summary {
	column := func(f func(duel) float64) (values []float64) {
		for _, d := range duels {
			values = append(values, f(d))
		}
		return values
	}
	ratios := column(func(d duel) float64 { return d.ratio })
	middle := slices.SortedFunc(slices.Values(duels), func(a, b duel) int { return cmp.Compare(a.ratio, b.ratio) })[len(duels)/2]
	return summary{
		ours: median(column(func(d duel) float64 { return d.ours.value })),
		peer: median(column(func(d duel) float64 { return d.best.value })),
		line: median(column(func(d duel) float64 { return d.line })),
		unit: middle.ours.unit, who: middle.best.who,
		ratio: median(ratios), low: slices.Min(ratios), high: slices.Max(ratios), rounds: len(duels),
	}
}

// states groups the row's duels by the state that they saw, the nearest cores first.
func (r *row) states() (groups [][]duel) {
	for _, d := range slices.SortedFunc(slices.Values(r.duels), func(a, b duel) int { return cmp.Compare(a.line, b.line) }) {
		if last := len(groups) - 1; last >= 0 && (!r.crossesCores() || d.line <= sameState*groups[last][0].line) {
			groups[last] = append(groups[last], d)
		} else {
			groups = append(groups, []duel{d})
		}
	}
	return groups
}

func printTable(out io.Writer, rows []*row) error {
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	var logs []float64
	for i, r := range rows {
		if i == 0 || r.suite.name != rows[i-1].suite.name {
			fmt.Fprintf(table, "\n%s\ncase\tline\tdoorbell\tbest peer\t\tratio\trange\trounds\tgoal\n", r.suite.title)
			logs = nil
		}
		if len(r.duels) == 0 {
			fmt.Fprintf(table, "%s\t\t\t\tno round kept one state\t\t\t0\t\n", r.name)
		} else {
			logs = append(logs, math.Log(summarize(r.duels).ratio))
		}
		for _, duels := range r.states() {
			s, line, goal := summarize(duels), "", ""
			if r.crossesCores() {
				line = fmt.Sprintf("%.0f ns", s.line)
			}
			if want := r.suite.goal(r.name); want > 0 && s.ratio >= want {
				goal = fmt.Sprintf("%g met", want)
			} else if want > 0 {
				goal = fmt.Sprintf("%g short", want)
			}
			fmt.Fprintf(table, "%s\t%s\t%s %s\t%s\t%s\t%.2f\t%.2f-%.2f\t%d\t%s\n",
				r.name, line, figure(s.ours), s.unit, figure(s.peer), s.who, s.ratio, s.low, s.high, s.rounds, goal)
		}
		if (i == len(rows)-1 || r.suite.name != rows[i+1].suite.name) && len(logs) > 0 {
			var sum float64
			for _, l := range logs {
				sum += l
			}
			fmt.Fprintf(table, "geometric mean of %d cases: %.2f\n", len(logs), math.Exp(sum/float64(len(logs))))
		}
	}
	return table.Flush()
}

// figure has three significant digits or more, and no exponent.
func figure(v float64) string {
	decimals := max(0, 2-int(math.Floor(math.Log10(v))))
	return fmt.Sprintf("%.*f", decimals, v)
}
