package main

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

const tcpSuite = "tcp"

// tcpCases gives each case its goal and its tests of ucx_perftest, with the time of
// one operation to size their runs by. One-sided cases are UCX's alone.
var tcpCases = map[string]struct {
	goal float64
	each time.Duration
	ucx  [][]string
}{
	"put-bw/1048576": {1, 200 * time.Microsecond, [][]string{{"ucp_put_bw"}}},
	"fadd-lat/8":     {1, 10 * time.Microsecond, ucxTests["fadd-lat"]},
	"queue-lat/8":    {1, 10 * time.Microsecond, ucxTests["queue-lat"]},
	"queue-rate/8":   {20, 3 * time.Microsecond, ucxTests["queue-rate"]},
	"tag-lat/8":      {1, 10 * time.Microsecond, ucxTests["tag-lat"]},
	"tag-rate/8":     {20, 3 * time.Microsecond, ucxTests["tag-rate"]},
	"tag-bw/1048576": {1, 200 * time.Microsecond, [][]string{{"tag_bw"}}},
}

// hostsRig is the path of rig/hosts, when this process is on its first host.
var hostsRig = os.Getenv("DOORBELL_RIG_HOSTS")

// enterRig runs this command again, on the first of two hosts.
func enterRig(ctx context.Context) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "rig/hosts", slices.Concat([]string{"-first", self}, os.Args[1:])...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

// onSecondHost wraps a command whose words need no quoting but for spaces.
func onSecondHost(argv ...string) []string {
	return []string{hostsRig, "on", "1", "exec '" + strings.Join(argv, "' '") + "'"}
}

func (f *field) tcpContestants(name string, duration time.Duration) []contestant {
	single := func(ctx context.Context, env []string, argv ...string) (sample, error) {
		results, err := readResults(ctx, 1, env, argv...)
		if err != nil {
			return sample{}, err
		}
		return sample{value: results[0].Value, unit: results[0].Unit}, nil
	}
	all := []contestant{{"doorbell", func(ctx context.Context) (sample, error) {
		argv := []string{f.hwprobe, "bench", "--json", "--backend", "tcp", "--time", duration.String(), "--case", name}
		env := []string{"WORLD_SIZE=2", "MASTER_ADDR=192.0.2.1", "DOORBELL_TOKEN=" + rand.Text()}
		second := make(chan error)
		go func() {
			_, err := output(ctx, slices.Concat(env, []string{"RANK=1"}), onSecondHost(argv...)...)
			second <- err
		}()
		s, err := single(ctx, slices.Concat(env, []string{"RANK=0"}), argv...)
		return s, errors.Join(err, <-second)
	}}}
	kind, size, _ := strings.Cut(name, "/")
	if strings.HasPrefix(kind, "queue") || strings.HasPrefix(kind, "tag") {
		all = append(all, contestant{"Open MPI", func(ctx context.Context) (sample, error) {
			return single(ctx, nil, f.mpirun, "--allow-run-as-root", "--bind-to", "none", "-H", "192.0.2.1,192.0.2.2",
				"--mca", "plm_rsh_agent", hostsRig+" on", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self",
				f.openMPI, "0", fmt.Sprint(duration.Seconds()), "0", name)
		}})
	}
	for _, test := range tcpCases[name].ucx {
		all = append(all, contestant{"UCX " + test[0], func(ctx context.Context) (s sample, err error) {
			n := int(duration / tcpCases[name].each)
			out, err := pair(ctx, []string{"UCX_TLS=tcp", "UCX_NET_DEVICES=eth0"}, func(port, core string) (server, client []string) {
				common := []string{f.perftest, "-p", port, "-c", core}
				return onSecondHost(common...), slices.Concat(common, []string{"192.0.2.2", "-s", size, "-f", "-v", "-n", strconv.Itoa(n), "-w", strconv.Itoa(n / 10), "-t"}, test)
			})
			if err == nil {
				s.value, s.unit, err = parseUCX(kind, out)
			}
			return s, err
		}})
	}
	return all
}
