// Package hwprobe is the command hwprobe, which inspects, checks and times the
// devices of every registered backend. A vendor builds it with their own driver:
//
//	import _ "example.com/acme/backend"
//
//	func main() { os.Exit(hwprobe.Main()) }
package hwprobe

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"unicode"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/launch"
)

// Main runs the command with the process's arguments, and returns its exit code.
func Main() int {
	root := &cobra.Command{
		Use:           "hwprobe",
		Short:         "Inspect, check and time the devices that doorbell can use",
		SilenceUsage:  true,
		SilenceErrors: true,
	}
	root.AddCommand(listCommand(), checkCommand(), benchCommand(), traceCommand())
	err := root.ExecuteContext(context.Background())
	if code, ok := errors.AsType[exitCode](err); ok {
		return int(code)
	} else if err != nil {
		fmt.Fprintln(os.Stderr, "hwprobe:", printable(err.Error()))
		return 1
	}
	return 0
}

// exitCode ends the command with nothing more to say.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprintf("exit code %d", int(c)) }

// printable keeps text from outside from acting on a terminal or breaking a line.
func printable(s string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsPrint(r) {
			return r
		}
		return '?'
	}, strings.ReplaceAll(s, "\n", "; "))
}

func printJSON(w io.Writer, v any) error { return json.NewEncoder(w).Encode(v) }

// jobFlags are those of the commands that run traffic.
type jobFlags struct {
	backend, device string
	json            bool
}

func (f *jobFlags) add(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.backend, "backend", "", "use this backend, and fail if it cannot work")
	cmd.Flags().StringVar(&f.device, "device", "", "use this device")
	cmd.Flags().BoolVar(&f.json, "json", false, "print JSON")
}

// run calls body in each rank of the job that this process is in. If it is in
// none, it runs this very command as a job of two.
func (f *jobFlags) run(ctx context.Context, body func(*doorbell.Job) error) error {
	var options []doorbell.Option
	if f.backend != "" {
		options = append(options, doorbell.WithBackend(f.backend))
	}
	if f.device != "" {
		options = append(options, doorbell.WithDevice(f.device))
	}
	if err := f.needsTwoHosts(); err != nil {
		return err
	}
	job, err := doorbell.Join(ctx, options...)
	if err != nil {
		return err
	}
	if job.Size() > 1 || os.Getenv("WORLD_SIZE") != "" {
		return errors.Join(body(job), job.Close())
	}

	// The job of one has shown that the settings work, so a mistake is reported once.
	if err := job.Close(); err != nil {
		return err
	}
	self, err := os.Executable()
	if err != nil {
		return err
	}
	code, err := launch.Ranks(2, append([]string{self}, os.Args[1:]...), false)
	if code == 1 {
		return exitCode(code) // the rank has said why
	}
	return err
}

// needsTwoHosts refuses to start a partner that could not have the device too.
func (f *jobFlags) needsTwoHosts() error {
	names := cmp.Or(f.backend, os.Getenv("DOORBELL_BACKEND"))
	for name := range strings.SplitSeq(strings.ReplaceAll(names, " ", ","), ",") {
		if d, err := hal.Lookup(name); err == nil && d.Info().Exclusive && os.Getenv("WORLD_SIZE") == "" {
			return fmt.Errorf("%s takes an interface for one process, so this needs two hosts. Run it on both with --device INTERFACE and "+
				"WORLD_SIZE=2 MASTER_ADDR=FIRST-HOST DOORBELL_TOKEN=SECRET, and with RANK=0 on the first and RANK=1 on the second", d.Info().Name)
		}
	}
	return nil
}

// backendsOf returns the backends that reach the other ranks, or this one if it is alone.
func backendsOf(job *doorbell.Job) ([]string, error) {
	used := map[string]bool{}
	for rank := range job.Size() {
		route, err := job.Route(rank)
		if err != nil {
			return nil, err
		}
		used[route.Backend] = used[route.Backend] || rank != job.Rank() || job.Size() == 1
	}
	var names []string
	for _, d := range hal.Drivers() {
		if used[d.Info().Name] {
			names = append(names, d.Info().Name)
		}
	}
	return names, nil
}
