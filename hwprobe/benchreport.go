package hwprobe

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"io"
	"math"
	"strconv"
	"strings"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell"
)

// benchResult is the JSON of a case.
type benchResult struct {
	Case    string `json:"case"`
	Backend string `json:"backend"`
	API     string `json:"api"`
	figure
	Unit string `json:"unit"`
}

// benchReport prints results as they come.
type benchReport struct {
	*benchFlags
	out, status *screen
	route       doorbell.Route
	headed      bool
	sweep       []point // of the present kind
}

func (f *benchFlags) newReport(cmd *cobra.Command, prints bool, route doorbell.Route) *benchReport {
	r := &benchReport{benchFlags: f, out: screenOf(io.Discard), status: screenOf(io.Discard), route: route}
	if prints {
		r.out, r.status = screenOf(cmd.OutOrStdout()), screenOf(cmd.ErrOrStderr())
	}
	return r
}

// progress draws a bar, or with no cases wipes it. Nothing is drawn while a case is timed.
func (r *benchReport) progress(done int, cases []benchCase) {
	const cells = 24
	if !r.status.moves {
		return
	}
	if r.status.printf("\r\x1b[K"); len(cases) > 0 {
		line := fmt.Sprintf("[%-*s] %d/%d %v", cells, strings.Repeat("=", cells*done/len(cases)), done+1, len(cases), cases[done])
		r.status.printf("%.*s", r.status.width-1, line)
	}
}

// add takes the last of a kind as the end of a sweep.
func (r *benchReport) add(c benchCase, f figure, last bool) error {
	r.progress(0, nil)
	defer func() { r.headed = true }()
	switch {
	case r.json:
		return printJSON(r.out.out, benchResult{c.String(), r.route.Backend, r.API, f, c.unit})
	case r.csv:
		return r.addCSV(c, f)
	case !r.headed:
		r.out.say("", fmt.Sprintf("Backend %s, device %s, API %s.", r.route.Backend, r.route.Device, r.API))
		r.out.printf("%s\n", strings.TrimRight(fmt.Sprintf("%-26s %10s %-6s%s", "CASE", "VALUE", "UNIT", r.columns(func(p string) string { return p })), " "))
	}
	r.out.printf("%s\n", strings.TrimRight(fmt.Sprintf("%-26v %10s %-6s%s", c, threeDigits(f.Value), c.unit, r.columns(func(p string) string {
		if x, ok := f.Percentiles[p]; ok {
			return threeDigits(x)
		}
		return ""
	})), " "))
	if r.sweep = append(r.sweep, point{shortSize(c.size), f.Value}); last {
		if len(r.sweep) > 2 {
			r.out.printf("\n%s\n", plot(c.name+" in "+c.unit+", by size", r.sweep, max(40, min(80, cmp.Or(r.out.width, 80)))))
		}
		r.sweep = nil
	}
	return r.out.err
}

// columns has a cell for each percentile, if those are taken.
func (r *benchReport) columns(cell func(percentile string) string) (row string) {
	for i := 0; r.Percentiles && i < len(percentiles); i++ {
		row += fmt.Sprintf(" %8s", cell(percentiles[i].name))
	}
	return row
}

// threeDigits keeps all those before the point.
func threeDigits(x float64) string {
	if x <= 0 {
		return "0"
	}
	return strconv.FormatFloat(x, 'f', min(max(0, 2-int(math.Floor(math.Log10(x)))), 9), 64)
}

func (r *benchReport) addCSV(c benchCase, f figure) error {
	number := func(x float64) string { return strconv.FormatFloat(x, 'g', 6, 64) }
	head := []string{"kind", "size", "backend", "device", "api", "value", "unit"}
	row := []string{c.name, strings.TrimPrefix(c.String()[len(c.name):], "/"), r.route.Backend, inert(r.route.Device), r.API, number(f.Value), c.unit}
	for i := 0; r.Percentiles && i < len(percentiles); i++ {
		head, row = append(head, percentiles[i].name), append(row, "")
		if x, ok := f.Percentiles[percentiles[i].name]; ok {
			row[len(row)-1] = number(x)
		}
	}
	if r.headed {
		return csv.NewWriter(r.out.out).WriteAll([][]string{row})
	}
	return csv.NewWriter(r.out.out).WriteAll([][]string{head, row})
}

// inert keeps a spreadsheet from taking a name for a formula.
func inert(name string) string {
	if strings.IndexAny(name, "=+-@") == 0 {
		name = "'" + name
	}
	return printable(name)
}
