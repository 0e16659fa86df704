package main

import (
	"context"
	"encoding/xml"
	"errors"
	"io"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/doorbell/doorbell/internal/testproc"
)

func TestJudge(t *testing.T) {
	near, far := [2]float64{50, 55}, [2]float64{50, 260}
	samples := []sample{{"doorbell", 10, "ns", near}, {"slow", 90, "ns", near}, {"fast", 30, "ns", near}}
	if d, ok := judge(samples, true); !ok || d.ratio < 2.99 || d.ratio > 3.01 || d.best.who != "fast" {
		t.Errorf("got %+v, %v", d, ok)
	}
	samples[1].lines = far
	if _, ok := judge(samples, true); ok {
		t.Error("a round in which the cores moved was counted")
	}
	if d, ok := judge([]sample{{"doorbell", 10, "GB/s", near}, {"a", 5, "GB/s", far}, {"b", 20, "GB/s", near}}, false); !ok || d.ratio != 0.5 {
		t.Errorf("got %+v, %v", d, ok)
	}
}

func TestReport(t *testing.T) {
	r := &row{suite: suites[0], name: "queue-lat/8"}
	r.suite.title = "a < b"
	for _, d := range [][2]float64{{50, 0.9}, {260, 1.3}, {52, 0.7}, {55, 0.8}} {
		r.duels = append(r.duels, duel{sample{value: 70, unit: "ns"}, sample{who: "<UCX>", value: 60}, d[1], d[0]})
	}
	rows := []*row{r, {suite: suites[0], name: "unplayed"}}
	var table strings.Builder
	if err := printTable(&table, rows); err != nil {
		t.Fatal(err)
	}
	got := strings.Join(strings.Fields(table.String()), " ")
	for _, want := range []string{"52 ns 70.0 ns 60.0 <UCX> 0.80 0.70-0.90 3 1.2 short", "1.30 1.30-1.30 1 1.2 met", "no round", "mean of 1 cases: 0.85"} {
		if !strings.Contains(got, want) {
			t.Errorf("%q is not in\n%s", want, &table)
		}
	}
	decoder := xml.NewDecoder(strings.NewReader(string(chart(rows))))
	for {
		if _, err := decoder.Token(); errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			t.Fatal("the chart is no XML: ", err)
		}
	}
}

func needPeers(t *testing.T) {
	for _, program := range []string{"mpicc.openmpi", "mpicc.mpich", "ucx_perftest"} {
		if _, err := exec.LookPath(program); err != nil || os.Getenv("DOORBELL_TEST_ALL") == "" {
			testproc.Skip(t, "it needs Debian's MPIs and UCX, and an idle machine; make test runs it")
		}
	}
}

// Every contestant runs every headline case, briefly. The figures mean nothing.
func TestAgainstTheRealPeers(t *testing.T) {
	needPeers(t)
	t.Chdir("..")
	ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
	defer cancel()
	f, err := install(ctx, "debian")
	if err != nil {
		t.Fatal(err)
	}
	for _, name := range headline {
		for _, c := range f.contestants(suites[0], name, options{time: 5 * time.Millisecond, ranks: 2}) {
			if s, err := c.run(ctx); err != nil || s.value <= 0 || s.unit == "" || s.lines[1] <= 0 {
				t.Errorf("%s, %s: %+v, %v", c.name, name, s, err)
			}
		}
	}
	for _, name := range []string{"tag-lat/8", "allreduce/24"} {
		for _, c := range f.contestants(suites[1], name, options{time: 5 * time.Millisecond, ranks: 3, p99: true, collect: true})[:2] {
			if s, err := c.run(ctx); err != nil || s.value <= 0 {
				t.Errorf("%s, %s among three: %+v, %v", c.name, name, s, err)
			}
		}
	}
}

func TestMemoryScaleAndCache(t *testing.T) {
	needPeers(t)
	t.Chdir("..")
	var memory strings.Builder
	f := &field{hwprobe: t.TempDir() + "/hwprobe", mpirun: "mpirun.openmpi", openCC: []string{"mpicc.openmpi"}}
	if err := f.compareMemory(t.Context(), &memory, 4); err != nil || strings.Count(memory.String(), "KiB for each peer") != 4 {
		t.Errorf("%v\n%s", err, &memory)
	}
	if out, err := output(t.Context(), nil, "go", "run", "./cmd/doorbell-run", "-n", "2", "go", "run", "./bench/scale", "-share", "0.01"); err != nil || strings.Count(string(out), " us ") != 14 {
		t.Errorf("%v\n%s", err, out)
	}
	if out, err := output(t.Context(), nil, "go", "run", "./bench/cache", "-rounds", "1", "-time", "20ms"); err != nil || !strings.Contains(string(out), "\n65536\t8\t") {
		t.Errorf("%v\n%s", err, out)
	}
}
