package main

import (
	"fmt"
	"slices"
	"strings"
)

// goal is a case, and the ratio to the best peer that the project aims at through a Worker.
type goal struct {
	name  string
	ratio float64
}

var goals = []goal{
	{"put-rate/8", 3}, {"put-bw/1048576", 1.8}, {"get-lat/8", 3}, {"get-bw/1048576", 1.8}, {"fadd-lat/8", 3},
	{"event-lat/8", 1}, {"queue-lat/8", 1.2}, {"queue-rate/8", 4}, {"am-rate/8", 3},
	{"tag-lat/8", 1.15}, {"tag-lat/4096", 1.2}, {"tag-rate/8", 2.5}, {"tag-bw/65536", 2.5}, {"tag-bw/1048576", 2.5}, {"tag-deep/1024", 2},
	{"acc-bw/65536", 1}, {"strided-bw/8", 3.5}, {"strided-bw/64", 3.5},
	{"barrier", 1.8}, {"allreduce/8", 2}, {"allreduce/1048576", 1.6},
}

var headline, workerGoals = func() (names []string, ratios map[string]float64) {
	ratios = make(map[string]float64)
	for _, g := range goals {
		names, ratios[g.name] = append(names, g.name), g.ratio
	}
	return names, ratios
}()

// sweepSizes has odd sizes, and sizes on either side of each threshold.
var sweepSizes = []int{0, 1, 7, 24, 40, 41, 57, 509, 1072, 1080, 4097, 32751, 32769, 131072, 131080, 1048583, 16 << 20, 64 << 20}

// sweepCases returns each kind at each size.
func sweepCases(kinds []string) (cases []string) {
	for _, kind := range kinds {
		for _, size := range sweepSizes {
			if size > 0 || kind != "event-lat" && !strings.HasSuffix(kind, "-bw") {
				cases = append(cases, fmt.Sprintf("%s/%d", kind, size))
			}
		}
	}
	return cases
}

// suite is one of doorbell's APIs against its counterpart.
type suite struct {
	name, title string
	api         string
	threads     int
	goal        func(name string) float64 // zero if there is none
	anyCase     bool                      // it has those without a goal too, where there is a peer
}

var suites = []suite{
	{"worker", "Worker, against the best of Open MPI, MPICH and UCX", "worker", 1, func(name string) float64 { return workerGoals[name] }, false},
	{"shared", "Shared, against MPI_THREAD_MULTIPLE", "shared", 1, func(string) float64 { return 1 }, false},
	{"threads", "Shared from 8 goroutines, against MPI with 8 threads", "shared", 8, func(string) float64 { return 2 }, false},
	{tcpSuite, "Worker over tcp, against Open MPI and UCX on the same link", "worker", 1, func(name string) float64 { return tcpCases[name].goal }, false},
	{afxdpSuite, "Worker over afxdp, against Open MPI and UCX over TCP on the same link", "worker", 1, func(name string) float64 { return afxdpGoals[name] }, false},
	{bareSuite, "Worker over afxdp, against a bare loop on AF_XDP", "worker", 1, func(name string) float64 { return bareGoals[name] }, false},
	{perftestSuite, "Worker over verbs, against perftest", "worker", 1, func(name string) float64 { return verbsCases[name].goal }, false},
}

func (s suite) onHosts() bool {
	return s.name == tcpSuite || s.name == afxdpSuite || s.name == bareSuite
}

func (s suite) networked() bool { return s.onHosts() || s.name == perftestSuite }

func (s suite) has(name string) bool {
	if s.networked() {
		return s.goal(name) > 0 || s.anyCase && (s.name == tcpSuite || s.name == afxdpSuite) && !isOneSided(name) && !strings.HasPrefix(name, "event-")
	}
	return s.threads == 1 || strings.Contains(name, "-rate")
}

func pickSuites(names string) (picked []suite, err error) {
	for name := range strings.SplitSeq(strings.ToLower(names), ",") {
		i := slices.IndexFunc(suites, func(s suite) bool { return s.name == strings.TrimSpace(name) })
		if i < 0 {
			return nil, fmt.Errorf("unknown suite %q; there are worker, shared, threads, tcp, afxdp, bare and perftest", name)
		}
		picked = append(picked, suites[i])
	}
	return picked, nil
}

func startsWith(name string, kinds ...string) bool {
	return slices.ContainsFunc(kinds, func(kind string) bool { return strings.HasPrefix(name, kind) })
}

func isOneSided(name string) bool {
	return startsWith(name, "put-", "get-", "fadd-", "acc-", "strided", "vector-")
}

func isCollective(name string) bool { return startsWith(name, "barrier", "allreduce", "broadcast") }

func isLatency(name string) bool { return isCollective(name) || strings.Contains(name, "-lat") }

// crossesCores reports whether a case's time depends on the distance between the two cores.
func (r *row) crossesCores() bool { return !r.suite.networked() && !isOneSided(r.name) && !r.crowded }
