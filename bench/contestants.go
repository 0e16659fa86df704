package main

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// sample is one run of one case, and the bare line's time before and after it.
type sample struct {
	who   string
	value float64
	unit  string
	lines [2]float64
}

type contestant struct {
	name string
	run  func(ctx context.Context) (sample, error)
}

const bareLine = "line-lat"

// ucxSharedMemory keeps UCX off the network; MPICH runs on it too.
var ucxSharedMemory = []string{"UCX_TLS=sm,self", "UCX_WARN_UNUSED_ENV_VARS=n"}

// plain reports whether the work is what ucx_perftest can do too.
func (o options) plain() bool { return o.offset == 0 && o.ranks == 2 && !o.p99 }

func (o options) oversubscribed(name string) bool {
	return isCollective(name) && o.ranks > runtime.NumCPU()
}

// ours returns the command that times some cases through doorbell.
func (f *field) ours(s suite, o options, backend string, cases ...string) []string {
	return []string{
		f.hwprobe, "bench", "--json", "--backend", backend, "--api", s.api, "--goroutines", strconv.Itoa(s.threads), "--time", o.time.String(),
		"--offset", strconv.Itoa(o.offset), fmt.Sprint("--percentiles=", o.p99), fmt.Sprint("--collect=", o.collect), "--case", strings.Join(cases, ","),
	}
}

// theirs returns the arguments that do the same through an MPI.
func theirs(s suite, o options, cases ...string) []string {
	threads, percentile := strconv.Itoa(s.threads), "0"
	if s.api == "worker" {
		threads = "0"
	}
	if o.p99 {
		percentile = "99"
	}
	return append([]string{threads, fmt.Sprint(o.time.Seconds()), strconv.Itoa(o.offset), percentile}, cases...)
}

// openMPIRun has ranks yield while they wait where that is faster: if more work than there are cores.
func (f *field) openMPIRun(name string, o options) []string {
	yield := "0"
	if o.oversubscribed(name) {
		yield = "1"
	}
	return []string{f.mpirun, "--allow-run-as-root", "--bind-to", "none", "--oversubscribe", "--mca", "mpi_yield_when_idle", yield, "-n", strconv.Itoa(o.ranks)}
}

// contestants returns doorbell, then its peers.
func (f *field) contestants(s suite, name string, o options) []contestant {
	if s.name == perftestSuite {
		return f.verbsContestants(name, o.time)
	}
	if s.onHosts() {
		return f.networkContestants(s, name, o)
	}
	ranks, ours := strconv.Itoa(o.ranks), f.ours(s, o, "shm", bareLine, name, bareLine)
	if o.ranks > 2 {
		ours = append([]string{filepath.Dir(f.hwprobe) + "/doorbell-run", "-n", ranks}, ours...)
	}
	all, args, mpirun := []contestant{program("doorbell", nil, ours...)}, theirs(s, o, bareLine, name, bareLine), f.openMPIRun(name, o)
	all = append(all,
		program("Open MPI", nil, slices.Concat(mpirun, []string{"--mca", "pml", "ob1", "--mca", "btl", "^tcp,openib,uct,ofi", "--mca", "osc", "^ucx", f.openMPI}, args)...),
		program("Open MPI with UCX", ucxSharedMemory, slices.Concat(mpirun, []string{"--mca", "pml", "ucx", "--mca", "btl", "^tcp,openib,uct,ofi",
			"--mca", "pml_ucx_tls", "any", "--mca", "pml_ucx_devices", "any", f.openMPI}, args)...),
		program("MPICH", ucxSharedMemory, slices.Concat([]string{f.mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", ranks, f.mpich}, args)...))
	if o.oversubscribed(name) {
		all = all[:len(all)-1] // MPICH never yields, so each of its steps takes a time slice
	}

	// ucx_perftest moves one buffer over and over, so it is a peer only where the case does too.
	kind, size, _ := strings.Cut(name, "/")
	if n, _ := strconv.Atoi(size); s.api == "worker" && o.plain() && (n == 8 || kind == "tag-lat" && n > 0) {
		for _, test := range ucxTests[kind] {
			all = append(all, contestant{"UCX " + test[0], func(ctx context.Context) (sample, error) {
				return f.runUCX(ctx, kind, n, test, o.time)
			}})
		}
	}
	return all
}

var ucxTests = map[string][][]string{
	"fadd-lat":   {{"ucp_fadd", "-O", "1"}},
	"event-lat":  {{"ucp_put_lat"}},
	"queue-lat":  {{"tag_lat"}, {"ucp_am_lat"}},
	"queue-rate": {{"ucp_am_bw"}, {"tag_bw"}},
	"am-rate":    {{"ucp_am_bw"}},
	"tag-lat":    {{"tag_lat"}},
	"tag-rate":   {{"tag_bw"}},
}

// program is a contestant that prints the bare line, its case and the bare line again.
func program(name string, env []string, argv ...string) contestant {
	return contestant{name, func(ctx context.Context) (sample, error) {
		results, err := readResults(ctx, 3, env, argv...)
		if err != nil {
			return sample{}, err
		}
		return sample{value: results[1].figure(), unit: results[1].Unit, lines: [2]float64{results[0].Value, results[2].Value}}, nil
	}}
}

type result struct {
	Value       float64
	Unit        string
	Percentiles map[string]float64
}

func (r result) figure() float64 { return cmp.Or(r.Percentiles["p99"], r.Value) }

func readResults(ctx context.Context, want int, env []string, argv ...string) (results []result, err error) {
	out, err := output(ctx, env, argv...)
	if err != nil {
		return nil, err
	}
	for line := range bytes.Lines(out) {
		var r result
		if json.Unmarshal(line, &r) == nil && r.Value > 0 { // libraries print warnings there too
			results = append(results, r)
		}
	}
	if len(results) != want {
		return nil, fmt.Errorf("%s printed %d results, not %d:\n%s", argv[0], len(results), want, out)
	}
	return results, nil
}

func (f *field) runUCX(ctx context.Context, kind string, size int, test []string, duration time.Duration) (s sample, err error) {
	for i := range s.lines {
		line, err := readResults(ctx, 1, nil, f.hwprobe, "bench", "--json", "--case", bareLine)
		if err != nil {
			return s, err
		}
		if s.lines[i] = line[0].Value; i > 0 {
			break
		}
		each := 30 * time.Nanosecond
		if kind != "fadd-lat" && strings.HasSuffix(kind, "-lat") {
			each = time.Duration(2*s.lines[0]) + time.Duration(size/8)
		}
		n := max(10, int(duration/each))
		out, err := pair(ctx, ucxSharedMemory, func(port, core string) (server, client []string) {
			server = []string{f.perftest, "-p", port, "-c", core}
			return server, slices.Concat(server, []string{"127.0.0.1", "-s", strconv.Itoa(size), "-f", "-v",
				"-n", strconv.Itoa(n), "-w", strconv.Itoa(min(n, 10_000)), "-t"}, test)
		})
		if err != nil {
			return s, err
		}
		if s.value, s.unit, err = parseUCX(kind, out); err != nil {
			return s, err
		}
	}
	return s, nil
}

// pair runs a server and a client on the cores that the other contestants use, and
// returns what the client printed. command gets the port, and the core of each.
func pair(ctx context.Context, env []string, command func(port, core string) (server, client []string)) (out []byte, err error) {
	// The port may be taken by the time that the server wants it.
	for tries := 0; tries == 0 || err != nil && tries < 3; tries++ {
		out, err = pairOnce(ctx, env, command)
	}
	return out, err
}

func pairOnce(ctx context.Context, env []string, command func(port, core string) (server, client []string)) ([]byte, error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	port := strconv.Itoa(listener.Addr().(*net.TCPAddr).Port)
	var allowed unix.CPUSet
	if err := errors.Join(listener.Close(), unix.SchedGetaffinity(0, &allowed)); err != nil {
		return nil, err
	}
	var cores []string
	for cpu := 0; len(cores) < min(2, allowed.Count()); cpu++ {
		if allowed.IsSet(cpu) {
			cores = append(cores, strconv.Itoa(cpu))
		}
	}
	server, _ := command(port, cores[len(cores)-1])
	_, client := command(port, cores[0])
	ctx, cancel := context.WithCancel(ctx)
	served := make(chan struct{})
	go func() {
		defer close(served)
		_, _ = output(ctx, env, server...) // its client reports a failure
	}()
	defer func() { cancel(); <-served }()
	for tries := 1; ; tries++ {
		time.Sleep(100 * time.Millisecond) // for the server to listen
		out, err := output(ctx, env, client...)
		if err == nil || tries == 20 {
			return out, err
		}
	}
}

// parseUCX reads the last line of CSV: iterations, the median, mean and overall
// microseconds, two bandwidths and two rates. The peer gets the better of its figures.
func parseUCX(kind string, out []byte) (value float64, unit string, err error) {
	lines := strings.Split(strings.TrimSpace(string(out)), "\n")
	fields := strings.Split(lines[len(lines)-1], ",")
	if len(fields) != 8 {
		return 0, "", fmt.Errorf("ucx_perftest printed:\n%s", out)
	}
	median, medianErr := strconv.ParseFloat(fields[1], 64)
	rate, rateErr := strconv.ParseFloat(fields[7], 64)
	if strings.HasSuffix(kind, "-rate") {
		return rate / 1e6, "Mop/s", rateErr
	}
	if strings.HasSuffix(kind, "-bw") {
		mebibytes, err := strconv.ParseFloat(fields[5], 64)
		return mebibytes * (1 << 20) / 1e9, "GB/s", err
	}
	return min(1e9/rate, median*1e3), "ns", errors.Join(medianErr, rateErr)
}
