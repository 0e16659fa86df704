package hwprobe

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/either"
)

// checkTimeout turns a hang into a failure. It allows for emulated machines.
const checkTimeout = 2 * time.Minute

type checkReport struct {
	OK       bool          `json:"ok"`
	Ranks    int           `json:"ranks"`
	Backends []string      `json:"backends"`
	Checks   []checkResult `json:"checks"`
}

type checkResult struct {
	Name  string `json:"name"`
	API   string `json:"api"`
	OK    bool   `json:"ok"`
	Error string `json:"error,omitempty"`
}

func checkCommand() *cobra.Command {
	var flags jobFlags
	cmd := &cobra.Command{
		Use:   "check [HOST[:PORT]]",
		Short: "Run every operation between processes, and verify the bytes",
		Long: "Run every operation between processes, through both APIs, and verify the bytes.\n" +
			"It checks the job that it is a rank of, the way to the host that listens, or\nelse a partner that it starts.",
		Example: "  hwprobe check\n  doorbell-run -n 16 hwprobe check --json\n  hwprobe check --listen    # and on the other host, what it prints",
		RunE: func(cmd *cobra.Command, args []string) error {
			return flags.run(cmd, args, func(job *doorbell.Job) error {
				if _, err := share(cmd.Context(), job, "check", struct{}{}); err != nil {
					return err
				}
				report := check(cmd.Context(), job)
				if flags.prints(job) {
					if err := report.print(cmd.OutOrStdout(), flags.json); err != nil {
						return err
					}
				}
				if report.OK {
					return nil
				}
				// A launcher ends the job at the first exit, so rank 0 gets time to print.
				if first, err := job.PeerContext(0); err == nil && !flags.prints(job) {
					ctx, cancel := context.WithTimeout(first, 10*time.Second)
					defer cancel()
					<-ctx.Done()
				}
				return exitCode(1)
			})
		},
	}
	flags.add(cmd)
	return cmd
}

// check stops at the first failure, since the ranks are out of step after it.
func check(ctx context.Context, job *doorbell.Job) checkReport {
	report := checkReport{OK: true, Ranks: job.Size(), Backends: []string{}}
	for _, name := range []string{either.Shared, either.Worker} {
		api, err := either.New(job, name)
		for _, step := range checkSteps {
			if err == nil {
				err = report.run(ctx, &checker{job: job, api: api}, step.run)
			}
			result := checkResult{Name: step.name, API: name, OK: err == nil}
			if err != nil {
				result.Error, report.OK = err.Error(), false
			}
			if report.Checks = append(report.Checks, result); err != nil {
				return report
			}
		}
	}
	return report
}

// verdict is what each rank tells the others after a step.
type verdict struct {
	Wrong    string
	Backends []string
}

func (r *checkReport) run(ctx context.Context, c *checker, step func(*checker) error) error {
	var cancel context.CancelFunc
	c.ctx, cancel = context.WithTimeout(ctx, checkTimeout)
	defer cancel()
	if err := step(c); err != nil {
		return err
	}
	backends, err := backendsOf(c.job)
	if err != nil {
		return err
	}
	all, err := share(c.ctx, c.job, "check", verdict{c.wrong, backends})
	for rank, v := range all {
		if err == nil && v.Wrong != "" {
			err = fmt.Errorf("rank %d: %s", rank, v.Wrong)
		}
		r.Backends = slices.Compact(slices.Sorted(slices.Values(append(r.Backends, v.Backends...))))
	}
	return err
}

func (r *checkReport) print(out io.Writer, asJSON bool) error {
	if asJSON {
		return printJSON(out, r)
	}
	s := screenOf(out)
	for _, c := range r.Checks {
		if c.OK {
			s.say("ok    ", c.API+", "+c.Name)
		} else {
			s.say("FAIL  ", c.API+", "+c.Name+": "+c.Error)
		}
	}
	if r.OK {
		s.say("", fmt.Sprintf("All is right between %d ranks over %s.", r.Ranks, strings.Join(r.Backends, " and ")))
	}
	return s.err
}
