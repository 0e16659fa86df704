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
	"sync"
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

// enterRig runs this command again, on the first of as many hosts as there are ranks.
func enterRig(ctx context.Context, o options) error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	shape := []string{"-pair"}
	if o.ranks > 2 {
		shape = []string{"-hosts", strconv.Itoa(o.ranks)}
	}
	cmd := exec.CommandContext(ctx, "rig/hosts", slices.Concat(shape, []string{"-first", "-mtu", strconv.Itoa(o.mtu), self}, os.Args[1:])...)
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd.Run()
}

// onHost wraps a command whose words need no quoting but for spaces.
func onHost(host int, argv ...string) []string {
	return []string{hostsRig, "on", strconv.Itoa(host), "exec '" + strings.Join(argv, "' '") + "'"}
}

func single(ctx context.Context, env []string, argv ...string) (sample, error) {
	results, err := readResults(ctx, 1, env, argv...)
	if err != nil {
		return sample{}, err
	}
	return sample{value: results[0].figure(), unit: results[0].Unit}, nil
}

// onAllHosts is a contestant that runs as a rank on each, of which the first prints.
func onAllHosts(name string, ranks int, argv ...string) contestant {
	return contestant{name, func(ctx context.Context) (s sample, err error) {
		env := []string{fmt.Sprint("WORLD_SIZE=", ranks), "MASTER_ADDR=192.0.2.1", "DOORBELL_TOKEN=" + rand.Text()}
		var others sync.WaitGroup
		errs := make([]error, ranks)
		for rank := 1; rank < ranks; rank++ {
			others.Go(func() {
				_, errs[rank] = output(ctx, slices.Concat(env, []string{fmt.Sprint("RANK=", rank)}), onHost(rank, argv...)...)
			})
		}
		s, errs[0] = single(ctx, slices.Concat(env, []string{"RANK=0"}), argv...)
		others.Wait()
		return s, errors.Join(errs...)
	}}
}

func (f *field) networkContestants(s suite, name string, o options) []contestant {
	all := []contestant{onAllHosts("doorbell", o.ranks, append(f.ours(s, o, strings.Replace(s.name, bareSuite, afxdpSuite, 1), name), "--device", "eth0")...)}
	if s.name == bareSuite {
		return append(all, onAllHosts("bare AF_XDP", 2, f.bare, name, o.time.String()))
	}
	kind, size, _ := strings.Cut(name, "/")
	if !isOneSided(name) {
		all = append(all, contestant{"Open MPI", func(ctx context.Context) (sample, error) {
			return single(ctx, nil, slices.Concat(f.openMPIRun(name, o), []string{
				"-H", os.Getenv("DOORBELL_TEST_HOSTS"), "--mca", "plm_rsh_agent", hostsRig + " on", "--mca", "plm_rsh_no_tree_spawn", "1", "--mca", "pml", "ob1", "--mca", "btl", "tcp,self", f.openMPI,
			}, theirs(s, o, name))...)
		}})
	}
	for _, test := range tcpCases[name].ucx {
		if len(all) > 1 && !o.plain() {
			break
		}
		all = append(all, contestant{"UCX " + test[0], func(ctx context.Context) (s sample, err error) {
			n := int(o.time / tcpCases[name].each)
			out, err := pair(ctx, []string{"UCX_TLS=tcp", "UCX_NET_DEVICES=eth0"}, func(port, core string) (server, client []string) {
				common := []string{f.perftest, "-p", port, "-c", core}
				return onHost(1, common...), slices.Concat(common, []string{"192.0.2.2", "-s", size, "-f", "-v", "-n", strconv.Itoa(n), "-w", strconv.Itoa(n / 10), "-t"}, test)
			})
			if err == nil {
				s.value, s.unit, err = parseUCX(kind, out)
			}
			return s, err
		}})
	}
	return all
}
