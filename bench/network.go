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

// The suites between two hosts. The first two are named after their backend.
const (
	tcpSuite   = "tcp"
	afxdpSuite = "afxdp"
	bareSuite  = "bare"
)

// The goals of afxdp against the peers over TCP, and against a bare loop on AF_XDP.
var (
	afxdpGoals = map[string]float64{"fadd-lat/8": 2, "queue-lat/8": 2, "tag-lat/8": 2, "queue-rate/8": 20, "tag-rate/8": 20}
	bareGoals  = map[string]float64{"put-bw/1048576": 0.8, "tag-bw/1048576": 0.8, "tag-lat/8": 0.8}
)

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
func enterRig(ctx context.Context, mtu int) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	cmd := exec.CommandContext(ctx, "rig/hosts", slices.Concat([]string{"-pair", "-first", "-mtu", strconv.Itoa(mtu), self}, os.Args[1:])...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

// onSecondHost wraps a command whose words need no quoting but for spaces.
func onSecondHost(argv ...string) []string {
	return []string{hostsRig, "on", "1", "exec '" + strings.Join(argv, "' '") + "'"}
}

func single(ctx context.Context, env []string, argv ...string) (sample, error) {
	results, err := readResults(ctx, 1, env, argv...)
	if err != nil {
		return sample{}, err
	}
	return sample{value: results[0].Value, unit: results[0].Unit}, nil
}

// onBothHosts is a contestant that runs as two ranks, of which the first prints.
func onBothHosts(name string, argv ...string) contestant {
	return contestant{name, func(ctx context.Context) (sample, error) {
		env := []string{"WORLD_SIZE=2", "MASTER_ADDR=192.0.2.1", "DOORBELL_TOKEN=" + rand.Text()}
		second := make(chan error)
		go func() {
			_, err := output(ctx, slices.Concat(env, []string{"RANK=1"}), onSecondHost(argv...)...)
			second <- err
		}()
		s, err := single(ctx, slices.Concat(env, []string{"RANK=0"}), argv...)
		return s, errors.Join(err, <-second)
	}}
}

func (f *field) networkContestants(suite, name string, duration time.Duration) []contestant {
	backend := strings.Replace(suite, bareSuite, afxdpSuite, 1)
	all := []contestant{onBothHosts("doorbell", f.hwprobe, "bench", "--json", "--backend", backend, "--device", "eth0", "--time", duration.String(), "--case", name)}
	if suite == bareSuite {
		return append(all, onBothHosts("bare AF_XDP", f.bare, name, duration.String()))
	}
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
