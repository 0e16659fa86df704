package hwprobe

import (
	"fmt"
	"math"
	"slices"
	"strings"
)

type point struct {
	label string
	value float64
}

// plot draws a column for each point, within that width. Values that span more than a factor of 100 get a logarithmic scale.
func plot(title string, points []point, width int) string {
	const height, margin, eighths = 10, 11, 8
	blocks := []rune(" ▁▂▃▄▅▆▇█")
	points = points[:min(len(points), width-margin)]
	var values []float64
	for _, p := range points {
		values = append(values, p.value)
	}
	low, high := slices.Min(values), max(slices.Max(values), math.SmallestNonzeroFloat64)
	share, at := func(v float64) float64 { return v / high }, func(share float64) float64 { return share * high }
	if low > 0 && high/low > 100 {
		floor := low / 2
		title += ", on a logarithmic scale"
		share = func(v float64) float64 { return math.Log(v/floor) / math.Log(high/floor) }
		at = func(share float64) float64 { return floor * math.Pow(high/floor, share) }
	}
	step := min(6, (width-margin)/len(points))
	lines := []string{strings.Repeat(" ", margin) + title}
	for row := height; row > 0; row-- {
		line := fmt.Sprintf("%*s│", margin-1, "")
		if row%2 == 0 {
			line = fmt.Sprintf("%*s ┤", margin-2, threeDigits(at(float64(row)/height)))
		}
		for _, v := range values {
			filled := min(max(0, int(math.Round(share(v)*height*eighths))-(row-1)*eighths), eighths)
			line += strings.Repeat(string(blocks[filled]), max(1, step-1)) + strings.Repeat(" ", min(1, step-1))
		}
		lines = append(lines, strings.TrimRight(line, " "))
	}
	var labels string
	for i, p := range points {
		if column := margin + i*step; column > len(labels) && column+len(p.label) <= width {
			labels = fmt.Sprintf("%-*s%s", column, labels, p.label)
		}
	}
	return strings.Join(append(lines, fmt.Sprintf("%*s└%s", margin-1, "", strings.Repeat("─", step*len(points))), labels, ""), "\n")
}
