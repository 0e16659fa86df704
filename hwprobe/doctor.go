package hwprobe

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/dustin/go-humanize/english"
	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell/hal"
)

// A finding's severity is also the exit code, as for a Nagios plugin.
const (
	note = iota
	warning
	failure
	exitUnknown
)

var severities = []string{note: "note", warning: "warning", failure: "error"}

// finding is the JSON of one.
type finding struct {
	Severity string   `json:"severity"`
	Code     string   `json:"code"`
	Devices  []string `json:"devices"`
	Backend  *string  `json:"backend"` // null if it holds for any
	Cause    string   `json:"cause"`
	Advice   string   `json:"advice"`
}

func (f *finding) level() int { return slices.Index(severities, f.Severity) }

type doctorFlags struct {
	inspectFlags
	backends, ignored []string
	interval          time.Duration
}

func doctorCommand() *cobra.Command {
	var f doctorFlags
	cmd := &cobra.Command{
		Use:   "doctor [DEVICE...]",
		Short: "Say what is wrong, and what mends it",
		Long: "Say what is wrong, and what mends it. The exit code is 0 if all is well, 1 for a\n" +
			"warning, 2 for an error, and 3 if it could not look. That a plain interface\n" +
			"cannot be used is only a note, unless it or its backend is named.",
		Example:           "  hwprobe doctor\n  hwprobe doctor mlx5_0 mlx5_1 --ignore pci-link\n  hwprobe doctor --backend afxdp eth0 --json",
		ValidArgsFunction: completer(f.deviceNames),
		RunE: func(cmd *cobra.Command, names []string) error {
			found, err := f.examine(names)
			if err != nil {
				return err
			}
			worst := note
			if len(found) > 0 {
				worst = found[0].level()
			}
			if f.json {
				err = printJSON(cmd.OutOrStdout(), map[string]any{"ok": worst == note, "findings": found})
			} else {
				err = printFindings(screenOf(cmd.OutOrStdout()), found)
			}
			if err == nil && worst != note {
				return exitCode(worst)
			}
			return err
		},
	}
	f.add(cmd)
	cmd.Flags().StringSliceVar(&f.backends, "backend", nil, "examine only these backends, which must work")
	cmd.Flags().StringSliceVar(&f.ignored, "ignore", nil, "leave out the findings with these codes")
	timeFlag(cmd, &f.interval, "interval", time.Second, "how long to watch the error counters")
	complete(cmd, "backend", backendNames)
	complete(cmd, "ignore", findingCodes)
	return cmd
}

// examination collects findings, and makes one of those that several devices share.
type examination struct {
	ignored []string
	found   []*finding
	byText  map[[3]string]*finding
}

// add takes f as a note unless it counts.
func (e *examination) add(device, backend string, f hal.Finding, counts bool) {
	if slices.Contains(e.ignored, f.Code) {
		return
	}
	level := note
	if counts && f.Fatal {
		level = failure
	} else if counts {
		level = warning
	}
	key := [3]string{severities[level], f.Cause, f.Advice}
	same := e.byText[key]
	if same == nil {
		same = &finding{severities[level], f.Code, []string{}, known(backend), f.Cause, f.Advice}
		e.found, e.byText[key] = append(e.found, same), same
	} else if same.Backend != nil && *same.Backend != backend {
		same.Backend = nil
	}
	if n := len(same.Devices); device != "" && (n == 0 || same.Devices[n-1] != device) {
		same.Devices = append(same.Devices, device)
	}
}

// examine returns the findings, the worst first. On this host, what a job would be told to use counts as named.
func (f *doctorFlags) examine(names []string) ([]*finding, error) {
	ignored, err := lookUpCodes(f.ignored)
	if err != nil {
		return nil, err
	}
	inv, err := survey(f.tree)
	if err != nil {
		return nil, err
	}
	asked := strings.Join(f.backends, ",")
	if f.tree == "" {
		if asked = cmp.Or(asked, os.Getenv("DOORBELL_BACKEND")); len(names) == 0 {
			names = strings.Fields(os.Getenv("DOORBELL_DEVICE"))
		}
	}
	backends, err := lookUpBackends(asked)
	if err != nil {
		return nil, err
	}
	devices, err := inv.pick(names)
	if err != nil {
		return nil, err
	}
	before, err := inv.read(devices)
	if len(before.ports) > 0 {
		time.Sleep(f.interval)
	}
	after, again := inv.read(devices)
	if err = cmp.Or(err, again); err != nil {
		return nil, err
	}

	e := &examination{ignored: ignored, found: []*finding{}, byText: make(map[[3]string]*finding)}
	needed := inv.examineBackends(e, backends, devices, len(names) > 0)
	rdmaCards := make(map[string]bool)
	for _, d := range devices {
		if d.link == nil && !d.unsupported() {
			rdmaCards[d.card.Address] = true
		}
	}
	for _, d := range devices {
		// Hosts have many interfaces that nothing uses, and devices that doorbell has no use for.
		useful := d.link == nil && !d.unsupported()
		offers := slices.DeleteFunc(slices.Clone(d.offers), func(o offer) bool { return len(backends) > 0 && backends[o.backend] == nil })
		for _, o := range offers {
			found := o.Findings
			if obstacle := o.obstacle(); obstacle.Code == "unusable" && obstacle.Cause != inSavedTree {
				found = append(slices.Clip(found), obstacle)
			}
			for _, one := range found {
				e.add(d.name, o.backend, one, needed[o.backend] || useful && one.Advice != "" && !explicit(o.backend))
			}
		}
		if len(offers) == 0 {
			continue
		}
		matters, up := useful || len(names) > 0, d.link != nil && d.link.State != "down"
		for _, one := range d.slowLink() {
			e.add(d.name, "", one, matters || up && (rdmaCards[d.card.Address] || d.starved()))
		}
		for _, one := range slices.Concat(inv.misfits(d), d.risingErrors(before, after)) {
			e.add(d.name, "", one, matters || up)
		}
	}
	if len(devices) == 0 {
		e.add("", "", hal.Finding{Code: "no-device", Cause: noDevices}, false)
	}
	slices.SortStableFunc(e.found, func(a, b *finding) int { return b.level() - a.level() })
	return e.found, nil
}

// examineBackends finds those that have none of the devices, and returns those whose every fault counts: the devices are named,
// or it is and can use none.
func (inv *inventory) examineBackends(e *examination, asked map[string]hal.Driver, devices []*device, named bool) (needed map[string]bool) {
	has, works := make(map[string]bool), make(map[string]bool)
	for _, d := range devices {
		for _, o := range d.offers {
			has[o.backend], works[o.backend] = true, works[o.backend] || !o.obstacle().Fatal
		}
	}
	needed = make(map[string]bool)
	for _, driver := range hal.Drivers() {
		backend := driver.Info().Name
		wanted, why := asked[backend] != nil, inv.absent[backend]
		needed[backend] = named && (wanted || !explicit(backend)) || wanted && !works[backend]
		if errors.Is(why, hal.ErrInvalid) && (wanted || len(asked) == 0) {
			e.add("", backend, hal.Finding{Code: "setting", Fatal: true, Cause: why.Error(), Advice: "correct or unset that variable"}, true)
		} else if wanted && !has[backend] && (!named || !driver.Info().HostOnly) {
			why = cmp.Or(why, errors.New("it has none of the devices"))
			e.add("", backend, hal.Finding{Code: "no-device", Fatal: true, Cause: why.Error(), Advice: "hwprobe list  # shows each device's backends"}, true)
		}
	}
	return needed
}

// printFindings cuts long lists short, and does not fold a command.
func printFindings(s *screen, found []*finding) error {
	const enough = 8
	var counts [exitUnknown]int
	for _, f := range found {
		if counts[f.level()]++; f.level() == note && counts[note] > enough {
			continue
		}
		devices := strings.Join(f.Devices[:min(len(f.Devices), enough)], ", ")
		if len(f.Devices) > enough {
			devices += fmt.Sprintf(" and %d more", len(f.Devices)-enough)
		}
		s.say(f.Severity+": ", joined(" ", devices, text("under %s", f.Backend), "["+f.Code+"]"))
		s.say("  ", f.Cause)
		if f.Advice != "" {
			s.printf("  > %s\n", printable(f.Advice))
		}
		s.printf("\n")
	}
	summary := fmt.Sprintf("%s, %s and %s", english.Plural(counts[failure], "error", ""), english.Plural(counts[warning], "warning", ""), english.Plural(counts[note], "note", ""))
	if counts[failure]+counts[warning] == 0 {
		summary = "All is well: " + summary
	}
	if counts[note] > enough {
		summary += "; --json has them all"
	}
	s.say("", summary+".")
	return s.err
}
