package hwprobe

import (
	"errors"
	"fmt"
	"slices"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/either"
)

type benchFlags struct {
	jobFlags
	plan
	csv bool
}

func benchCommand() *cobra.Command {
	var f benchFlags
	cmd := &cobra.Command{
		Use:   "bench [HOST[:PORT]]",
		Short: "Time operations between processes",
		Long: "Time operations between the first two ranks of the job, with the host that\n" +
			"listens, or else with a partner that it starts. A case is a kind and a size,\n" +
			"or a range of sizes, which is also plotted. The kinds are:\n\n" + describeKinds(),
		Example: `  hwprobe bench
  hwprobe bench --case put-bw/64k,queue-lat/8 --api shared --json
  hwprobe bench --case tag-lat/8..1M --percentiles --csv
  hwprobe bench --listen    # and on the other host, what it prints`,
		RunE: func(cmd *cobra.Command, args []string) error {
			if _, err := f.parse(); err != nil {
				return err
			}
			return f.run(cmd, args, func(job *doorbell.Job) error { return f.bench(cmd, job) })
		},
	}
	f.jobFlags.add(cmd)
	f.plan.add(cmd)
	cmd.Flags().BoolVar(&f.csv, "csv", false, "print CSV")
	cmd.MarkFlagsMutuallyExclusive("csv", "json")
	return cmd
}

func (f *benchFlags) bench(cmd *cobra.Command, job *doorbell.Job) error {
	ctx := cmd.Context()
	if job.Size() < 2 {
		return errors.New("bench needs a job of two ranks or more")
	} else if err := f.agree(ctx, job); err != nil {
		return err
	}
	cases, err := f.parse()
	if err != nil {
		return err
	}
	busy := 2
	if slices.ContainsFunc(cases, func(c benchCase) bool { return slices.Contains(collectives, c.name) }) {
		busy = job.Size()
	}
	if err = pin(ctx, job, busy, f.Goroutines); err != nil {
		return err
	}
	route, err := job.Route(max(0, 1-job.Rank()))
	if err != nil {
		return err
	}
	var worker *doorbell.Worker
	if f.API == either.Worker {
		if worker, err = job.NewWorker(); err != nil {
			return err
		}
	}
	if err := connectAll(ctx, job, worker); err != nil {
		return err
	}
	pair, err := job.World().Split(ctx, min(0, 1-job.Rank()), 0) // a negative colour is in no group
	if err != nil {
		return err
	}
	report := f.newReport(cmd, f.prints(job), route)
	defer report.progress(0, nil)
	for i, c := range cases {
		report.progress(i, cases)
		t := &trial{plan: &f.plan, ctx: ctx, job: job, worker: worker, size: c.size, team: pair}
		if slices.Contains(collectives, c.name) {
			t.team = job.World()
		}
		mine, err := t.measure(c)
		if err != nil {
			return fmt.Errorf("%v: %w", c, err)
		}
		all, err := share(ctx, job, "bench", mine)
		if err == nil {
			err = report.add(c, all[0], i+1 == len(cases) || cases[i+1].benchKind != c.benchKind)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
