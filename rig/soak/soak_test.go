// Package soak_test runs random operations of every layer on every backend, and checks all their data,
// while ranks are killed, stopped and cut off and calls are cancelled. docs/soak.md describes it.
package soak_test

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"strings"
	"testing"
	"time"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

var (
	duration = flag.Duration("time", 0, "how long to soak, in equal parts for the settings; without it, the short form")
	seed     = flag.Uint64("seed", 1, "of the operations and the faults; 0 picks one")
	inside   = flag.Bool("inside", false, "this process is within the setting's rig already")
)

// setting is a backend, and the rig that it runs in.
type setting struct {
	name, variables string
	rig             string // hosts, softroce, or efasim and its flags
	resets          bool   // a cancelled call or a cut may cost a connection to a living peer
	breaks          bool   // so may anything
	long            bool   // it is not in the short form
}

var settings = []setting{
	{name: "shm", variables: "BACKEND=shm"},
	{name: "tcp", variables: "BACKEND=tcp", rig: "hosts"},
	{name: "afxdp", variables: "BACKEND=afxdp DEVICE=eth0", rig: "hosts", resets: true},
	{name: "efa", variables: "BACKEND=efa", rig: "efasim -generation write", resets: true},
	{name: "efa-send", variables: "BACKEND=efa", rig: "efasim -generation send -rnr 1", resets: true, long: true},
	{name: "chaos", variables: "BACKEND=chaos", resets: true},
	{name: "chaos-bare", variables: "BACKEND=chaos CHAOS_WITHOUT=order,put,get,atomics,events CHAOS_BREAK=5000", breaks: true, long: true},
	{name: "verbs", variables: "BACKEND=verbs", rig: "softroce", resets: true, long: true},
}

func TestSoak(t *testing.T) {
	if *seed == 0 {
		*seed = 1 + rand.Uint64N(1<<30)
	}
	for _, s := range settings {
		if s.long && *duration == 0 && testproc.Role() == "" {
			continue
		}
		t.Run(s.name, func(t *testing.T) {
			switch {
			case testproc.Role() != "":
				serve(t)
			case *inside:
				conduct(t, s, *duration/time.Duration(len(settings)))
			default:
				enter(t, s)
			}
		})
	}
}

// enter runs the test again within the setting's rig.
func enter(t *testing.T, s setting) {
	flags := []string{"-time", duration.String(), "-seed", fmt.Sprint(*seed)}
	argv := slices.Concat(rigOf(t, s), []string{Must(os.Executable()), "-test.v", "-test.run", "^TestSoak$/^" + s.name + "$", "-inside"}, flags)
	if *duration == 0 {
		t.Parallel() // much of the short form is waiting
	}
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), fmt.Sprint("DOORBELL_CHAOS_SEED=", *seed))
	for variable := range strings.FieldsSeq(s.variables) {
		cmd.Env = append(cmd.Env, "DOORBELL_"+variable)
	}
	out, err := cmd.CombinedOutput()
	if _, summary, ok := strings.Cut(string(out), summaryMark); err == nil && ok {
		summary, _, _ = strings.Cut(summary, "\n")
		t.Logf("seed %d: %s", *seed, summary)
		return
	}
	t.Errorf("%v\n%s\nTo repeat it: go test ./rig/soak -run 'TestSoak/^%s$' -timeout 0 %s", err, out, s.name, strings.Join(flags, " "))
}

// rigOf returns the start of a command that runs the rest within the setting's rig.
func rigOf(t *testing.T, s setting) []string {
	rig, flags, _ := strings.Cut(s.rig, " ")
	if info, _ := debug.ReadBuildInfo(); rig != "" && rig != "hosts" && slices.Contains(info.Settings, debug.BuildSetting{Key: "CGO_ENABLED", Value: "0"}) {
		testproc.Skip(t, "it needs cgo")
	}
	switch rig {
	case "hosts":
		if Root(t); Err(exec.LookPath("nft")) != nil {
			testproc.Skip(t, "it needs iproute2 and nftables")
		}
		return []string{"../hosts", "-first", "-hosts", fmt.Sprint(ranks)}
	case "efasim":
		return testproc.Model(t, fmt.Sprint(flags, " -seed ", *seed))
	case "softroce":
		return []string{testproc.Build(t, "rig/softroce") + "/softroce", "-timeout", fmt.Sprint(*duration + 10*time.Minute)}
	}
	return nil
}
