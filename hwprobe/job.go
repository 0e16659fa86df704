package hwprobe

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/internal/launch"
)

// jobFlags are those of the commands that run traffic.
type jobFlags struct {
	backend, device string
	json            bool
	listen          string
	paired          bool // two commands have met, with no launcher
}

func (f *jobFlags) add(cmd *cobra.Command) {
	cmd.Args, cmd.ValidArgsFunction = cobra.MaximumNArgs(1), cobra.NoFileCompletions
	cmd.Flags().StringVar(&f.backend, "backend", "", "use this backend, and fail if it cannot work")
	cmd.Flags().StringVar(&f.device, "device", "", "use this device")
	cmd.Flags().BoolVar(&f.json, "json", false, "print JSON")
	cmd.Flags().StringVar(&f.listen, "listen", "", "wait for the other host, at `ADDRESS`")
	cmd.Flags().Lookup("listen").NoOptDefVal = ":" + defaultPort
	complete(cmd, "backend", backendNames)
	complete(cmd, "device", new(inspectFlags).deviceNames)
}

// prints reports whether somebody reads this rank's output.
func (f *jobFlags) prints(job *doorbell.Job) bool { return job.Rank() == 0 || f.paired }

// run calls body in each rank of the job that this process is in, or that it makes with
// another host. If there is none, it runs this very command as a job of two.
func (f *jobFlags) run(cmd *cobra.Command, args []string, body func(*doorbell.Job) error) error {
	options, exclusive, err := f.options()
	if err != nil {
		return err
	}
	var job *doorbell.Job
	listens := cmd.Flags().Changed("listen")
	switch f.paired = listens || len(args) > 0; {
	case listens:
		job, err = f.await(cmd, append(args, f.listen)[0], options)
	case f.paired:
		job, err = call(cmd, args[0], options)
	case exclusive != "" && os.Getenv("WORLD_SIZE") == "":
		return fmt.Errorf("%s takes an interface for one process, so this needs two hosts; on the first, run "+
			"hwprobe %s --backend %[1]s --device INTERFACE --listen", exclusive, cmd.Name())
	default:
		job, err = doorbell.Join(cmd.Context(), options...)
	}
	if err != nil {
		return err
	} else if job.Size() > 1 || os.Getenv("WORLD_SIZE") != "" {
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

// options also names a backend that a partner on this host could not have too.
func (f *jobFlags) options() (options []doorbell.Option, exclusive string, err error) {
	backends, err := lookUpBackends(cmp.Or(f.backend, os.Getenv("DOORBELL_BACKEND")))
	if err != nil {
		return nil, "", err
	}
	for name, d := range backends {
		if d.Info().Exclusive {
			exclusive = name
		}
	}
	if f.backend != "" {
		options = append(options, doorbell.WithBackend(f.backend))
	}
	if f.device != "" {
		if err := mustExist(f.device); err != nil {
			return nil, "", err
		}
		options = append(options, doorbell.WithDevice(f.device))
	}
	return options, exclusive, nil
}

// share gives every rank each rank's value. They must all run the same command.
func share[T any](ctx context.Context, job *doorbell.Job, command string, mine T) (all []T, err error) {
	type envelope struct {
		Command string
		Value   T
	}
	encoded, err := json.Marshal(envelope{command, mine})
	if err != nil {
		return nil, err
	}
	values, err := job.Allgather(ctx, encoded)
	for rank, value := range values {
		var e envelope
		if err := json.Unmarshal(value, &e); e.Command != command {
			return nil, fmt.Errorf("rank %d runs %q, and rank %d runs %q", job.Rank(), command, rank, e.Command)
		} else if err != nil {
			return nil, fmt.Errorf("rank %d: %w", rank, err)
		}
		all = append(all, e.Value)
	}
	return all, err
}
