package main

import (
	"bytes"
	"fmt"
	"html"
	"math"
)

// The chart is a bar for each row in each state, on a scale of powers of two, from the line at 1×.
const (
	chartWidth  = 720
	labelWidth  = 200
	rightMargin = 60
	rowHeight   = 22
)

func chart(rows []*row) []byte {
	low, high := -1.0, 2.0
	for _, r := range rows {
		if len(r.duels) > 0 {
			s := summarize(r.duels)
			low, high = min(low, math.Floor(math.Log2(s.low))), max(high, math.Ceil(math.Log2(s.high)))
		}
	}
	x := func(ratio float64) float64 {
		return labelWidth + (math.Log2(ratio)-low)/(high-low)*(chartWidth-labelWidth-rightMargin)
	}
	var body, svg bytes.Buffer
	text := func(out *bytes.Buffer, x float64, y int, attributes, s string) {
		fmt.Fprintf(out, `<text x="%.0f" y="%d" %s>%s</text>`+"\n", x, y, attributes, html.EscapeString(s))
	}
	y := 0
	for i, r := range rows {
		if i == 0 || r.suite.name != rows[i-1].suite.name {
			y += rowHeight + 4
			text(&body, 10, y, `font-weight="bold"`, r.suite.title)
		}
		for _, duels := range r.states() {
			y += rowHeight
			s, label, colour := summarize(duels), r.name, "#2b7bba"
			if r.crossesCores() {
				label += fmt.Sprintf(", line %.0f ns", s.line)
			}
			if s.ratio < 1 {
				colour = "#c8553d"
			}
			text(&body, labelWidth-10, y+4, `text-anchor="end"`, label)
			fmt.Fprintf(&body, `<rect x="%.1f" y="%d" width="%.1f" height="14" fill="%s"/>`+"\n", min(x(1), x(s.ratio)), y-7, math.Abs(x(s.ratio)-x(1)), colour)
			fmt.Fprintf(&body, `<path d="M%.1f %dv8m0 -4H%.1fm0 -4v8" stroke="#222" fill="none"/>`+"\n", x(s.low), y-4, x(s.high))
			text(&body, max(x(s.high), x(1))+6, y+4, "", fmt.Sprintf("%.2f×", s.ratio))
		}
	}
	y += rowHeight

	fmt.Fprintf(&svg, `<svg xmlns="http://www.w3.org/2000/svg" width="%d" height="%d" font-family="sans-serif" font-size="13">`+"\n", chartWidth, y+44)
	svg.WriteString(`<rect width="100%" height="100%" fill="white"/>` + "\n")
	for power := low; power <= high; power++ {
		ratio := math.Exp2(power)
		fmt.Fprintf(&svg, `<path d="M%.1f %dV%d" stroke="#ddd"/>`+"\n", x(ratio), rowHeight+12, y)
		text(&svg, x(ratio), y+14, `text-anchor="middle"`, fmt.Sprintf("%g×", ratio))
	}
	text(&svg, chartWidth/2, y+34, `text-anchor="middle" fill="#555"`, "doorbell's speed over the best peer's: the median of the rounds, and their range")
	svg.Write(body.Bytes())
	svg.WriteString("</svg>\n")
	return svg.Bytes()
}
