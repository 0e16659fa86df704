package hwprobe

import (
	"context"
	"encoding/json"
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
		Use:   "check",
		Short: "Run every operation between processes, and verify the bytes",
		Long: "Run every operation between processes, through both APIs, and verify the bytes.\n" +
			"As a rank of a job it checks that job; otherwise it starts its own partner.",
		Example: "  hwprobe check\n  doorbell-run -n 16 hwprobe check --json",
		Args:    cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			return flags.run(cmd.Context(), func(job *doorbell.Job) error {
				report := check(cmd.Context(), job)
				if job.Rank() == 0 {
					if err := report.print(cmd.OutOrStdout(), flags.json); err != nil {
						return err
					}
				}
				if report.OK {
					return nil
				}
				// A launcher ends the job at the first exit, so rank 0 gets time to print.
				if first, err := job.PeerContext(0); err == nil && job.Rank() != 0 {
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
	mine, err := json.Marshal(verdict{c.wrong, backends})
	if err != nil {
		return err
	}
	all, err := c.job.Allgather(c.ctx, mine)
	for rank := 0; err == nil && rank < len(all); rank++ {
		var v verdict
		if err = json.Unmarshal(all[rank], &v); err == nil && v.Wrong != "" {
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
	var text strings.Builder
	for _, c := range r.Checks {
		if c.OK {
			fmt.Fprintf(&text, "ok    %s, %s\n", c.API, c.Name)
		} else {
			fmt.Fprintf(&text, "FAIL  %s, %s: %s\n", c.API, c.Name, printable(c.Error))
		}
	}
	if r.OK {
		fmt.Fprintf(&text, "All is right between %d ranks over %s.\n", r.Ranks, printable(strings.Join(r.Backends, " and ")))
	}
	_, err := io.WriteString(out, text.String())
	return err
}
