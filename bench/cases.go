package main

import (
	"fmt"
	"slices"
	"strings"
)

var headline = []string{
	"put-rate/8", "put-bw/1048576", "get-lat/8", "get-bw/1048576", "fadd-lat/8", "event-lat/8", "queue-lat/8", "queue-rate/8",
}

// workerGoals are the ratios to the best peer that the project aims at.
var workerGoals = map[string]float64{
	"put-rate/8": 3, "put-bw/1048576": 1.8, "get-lat/8": 3, "get-bw/1048576": 1.8,
	"fadd-lat/8": 3, "event-lat/8": 1, "queue-lat/8": 1.2, "queue-rate/8": 4,
}

// sweepCases has odd sizes, and sizes on either side of each threshold.
func sweepCases() (cases []string) {
	for _, kind := range []string{"put-rate", "get-lat", "event-lat", "queue-lat", "queue-rate"} {
		for _, size := range []int{1, 7, 24, 57, 509, 4097, 32769, 131071, 1048583, 16 << 20, 64 << 20} {
			cases = append(cases, fmt.Sprintf("%s/%d", kind, size))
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
}

var suites = []suite{
	{"worker", "Worker, against the best of Open MPI, MPICH and UCX", "worker", 1, func(name string) float64 { return workerGoals[name] }},
	{"shared", "Shared, against MPI_THREAD_MULTIPLE", "shared", 1, func(string) float64 { return 1 }},
	{"threads", "Shared from 8 goroutines, against MPI with 8 threads", "shared", 8, func(string) float64 { return 2 }},
	{tcpSuite, "Worker over tcp, against Open MPI and UCX on the same link", "worker", 1, func(name string) float64 { return tcpCases[name].goal }},
	{perftestSuite, "Worker over verbs, against perftest", "worker", 1, func(name string) float64 { return verbsCases[name].goal }},
}

func (s suite) networked() bool { return s.name == tcpSuite || s.name == perftestSuite }

func (s suite) has(name string) bool {
	if s.networked() {
		return s.goal(name) > 0
	}
	return s.threads == 1 || strings.Contains(name, "-rate")
}

func pickSuites(names string) (picked []suite, err error) {
	for name := range strings.SplitSeq(strings.ToLower(names), ",") {
		i := slices.IndexFunc(suites, func(s suite) bool { return s.name == strings.TrimSpace(name) })
		if i < 0 {
			return nil, fmt.Errorf("unknown suite %q; there are worker, shared, threads, tcp and perftest", name)
		}
		picked = append(picked, suites[i])
	}
	return picked, nil
}

// crossesCores reports whether a case's time depends on the distance between the two cores.
func (r *row) crossesCores() bool {
	name := r.name
	return !r.suite.networked() && !strings.HasPrefix(name, "put-") && !strings.HasPrefix(name, "get-") && !strings.HasPrefix(name, "fadd-")
}
