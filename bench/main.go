// Bench times doorbell beside Open MPI, MPICH and UCX, which it installs, and
// prints the ratio to the best of them. Run it in the checkout, on an idle machine:
//
//	go run ./bench
//
// docs/performance.md describes the method.
package main

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"strings"
	"time"
)

type options struct {
	cases                []string
	suites               []suite
	rounds               int
	time                 time.Duration
	offset               int
	mtu                  int
	ranks                int
	p99, collect, shared bool
	memory               int
	from                 string
	chart                string
}

func main() {
	log.SetFlags(0)
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	o, err := parseFlags()
	if err == nil {
		err = run(ctx, o)
	}
	if stop(); err != nil {
		log.Fatal("bench: ", err)
	}
}

func parseFlags() (o options, err error) {
	cases := flag.String("case", "", "the cases, with commas between (default: the headline ones)")
	sweep := flag.Bool("sweep", false, "time the kinds that -case names, or the main ones, at sizes from 0 B to 64 MiB")
	names := flag.String("suite", "worker,shared,threads", "the comparisons to make; there are also tcp; afxdp and bare, which need root; and perftest, which needs an RDMA device, and bin/hwprobe")
	flag.IntVar(&o.rounds, "rounds", 5, "how often each contestant runs each case")
	flag.DurationVar(&o.time, "time", 200*time.Millisecond, "how long one run times its case")
	flag.IntVar(&o.offset, "offset", 0, "shift buffers and offsets by this many bytes")
	flag.IntVar(&o.ranks, "ranks", 2, "collectives use this many; in the other cases, all but two are connected and idle")
	flag.BoolVar(&o.p99, "p99", false, "compare the 99th percentiles of the latencies")
	flag.BoolVar(&o.collect, "collect", false, "keep Go's garbage collector busy")
	flag.BoolVar(&o.shared, "shared", false, "use the Shared API between hosts")
	flag.IntVar(&o.mtu, "mtu", 1500, "of the link between two hosts")
	flag.IntVar(&o.memory, "memory", 0, "time nothing, and measure the memory for each peer among this many ranks, from 4")
	flag.StringVar(&o.from, "from", "", "conda-forge or debian (default: conda-forge if micromamba is there)")
	flag.StringVar(&o.chart, "chart", "bin/ratios.svg", "where to write the chart, if anywhere")
	flag.Parse()

	switch {
	case o.rounds < 1 || o.ranks < 2 || flag.NArg() > 0:
		return o, errors.New("it takes only flags, at least one round and at least two ranks; see -help")
	case *sweep:
		o.cases = sweepCases(strings.Split(cmp.Or(*cases, "put-rate,get-lat,event-lat,queue-lat,queue-rate,tag-lat,tag-rate,allreduce"), ","))
	case *cases != "":
		o.cases = strings.Split(*cases, ",")
	default:
		o.cases = headline
	}
	o.suites, err = pickSuites(*names)
	for i, s := range o.suites {
		if o.suites[i].anyCase = *cases != ""; o.shared && s.onHosts() {
			o.suites[i].api, o.suites[i].title = "shared", strings.Replace(s.title, "Worker", "Shared", 1)
		}
	}
	return o, err
}

func run(ctx context.Context, o options) error {
	var err error
	field := &field{hwprobe: "bin/hwprobe", versions: "perftest"}
	if len(o.suites) > 1 || o.suites[0].name != perftestSuite {
		if field, err = install(ctx, o.from); err != nil {
			return err
		}
	}
	if o.memory > 0 {
		fmt.Println(field.versions)
		return field.compareMemory(ctx, os.Stdout, max(o.memory, 4))
	}
	if hostsRig == "" && slices.ContainsFunc(o.suites, suite.onHosts) {
		return enterRig(ctx, o)
	}
	var rows []*row
	for _, s := range o.suites {
		for _, name := range o.cases {
			if s.has(name) && (!o.p99 || isLatency(name)) {
				rows = append(rows, &row{suite: s, name: name, crowded: o.ranks > 2 && isCollective(name)})
			}
		}
	}
	for round := range o.rounds {
		log.Printf("round %d of %d", round+1, o.rounds)
		for _, r := range rows {
			if err := r.play(ctx, field, o, round); err != nil {
				return fmt.Errorf("%s, %s: %w", r.suite.name, r.name, err)
			}
		}
	}
	fmt.Println(field.versions)
	if err := printTable(os.Stdout, rows); err != nil {
		return err
	}
	if o.chart == "" {
		return nil
	}
	log.Print("chart: ", o.chart)
	return os.WriteFile(o.chart, chart(rows), 0o644)
}
