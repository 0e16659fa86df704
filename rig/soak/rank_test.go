package soak_test

import (
	"context"
	"encoding/gob"
	"errors"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// rank is a process's part in one job. A failed check panics, which the conductor sees.
type rank struct {
	*doorbell.Job
	terms
	*line
	worker *doorbell.Worker
	areas  [3]area
	actors [actors]*actor
	halted atomic.Bool

	servers [][]byte // each rank's address
}

// area is one kind of memory, on every rank.
type area struct {
	name string
	mine []byte
	all  []*dma.Remote
}

// line is the socket to the conductor.
type line struct {
	orders *gob.Decoder

	mu      sync.Mutex
	reports *gob.Encoder
	steps   [actors]int
	counts  map[string]int
}

func (l *line) say(r report) {
	l.mu.Lock()
	defer l.mu.Unlock()
	r.Steps, r.Counts = l.steps, l.counts
	_ = l.reports.Encode(r) // the reader sees an end
	clear(l.counts)
}

func (l *line) count(name string, n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.counts[name] += n
}

// counted counts an operation if it has succeeded, and returns its error.
func (l *line) counted(name string, err error) error {
	if err == nil {
		l.count(name, 1)
	}
	return err
}

func (l *line) next() (o order) {
	if l.orders.Decode(&o) != nil {
		os.Exit(0)
	}
	return o
}

// heap is an amount of live memory.
type heap struct{ KiB, Objects int }

// The most by which the heap may grow within a job, where pools fill, and over all jobs.
var jobGrowth, processGrowth = heap{96 << 10, 20_000}, heap{1 << 10, 5000}

// grownFrom returns the growth of the heap.
func grownFrom(base heap) heap {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // for sync.Pool and finalizers
	runtime.ReadMemStats(&stats)
	return heap{int(stats.HeapAlloc>>10) - base.KiB, int(stats.HeapObjects) - base.Objects}
}

func (h heap) within(limit heap) bool { return h.KiB <= limit.KiB && h.Objects <= limit.Objects }

// eventually reports whether something holds now or a moment later.
func eventually(holds func() bool) bool {
	for start := time.Now(); !holds(); time.Sleep(50 * time.Millisecond) {
		if time.Since(start) > testproc.Deadline/2 {
			return false
		}
	}
	return true
}

// serve is a rank's process. It takes part in jobs until the conductor has gone.
func serve(t *testing.T) {
	conn, number := testproc.Parent(), Must(strconv.Atoi(testproc.Role()))
	l := &line{orders: gob.NewDecoder(conn), reports: gob.NewEncoder(conn), counts: make(map[string]int)}
	go func() {
		for range time.Tick(25 * time.Millisecond) {
			l.say(report{Verb: tally})
		}
	}()
	noise() // before the heap is measured
	descriptors := func() int { return len(Must(os.ReadDir("/proc/self/fd"))) }
	for open, base := descriptors(), grownFrom(heap{}); ; {
		o, last := l.next(), report{Verb: left}
		if o.Verb != join {
			continue // for a job that could not be set up
		}
		if !t.Run("job", func(t *testing.T) {
			testproc.CheckLeaks(t)
			(&rank{terms: o.Terms, line: l}).run(number, &last)
		}) {
			return
		}
		Expect(eventually(func() bool { return descriptors() <= open }), "%d descriptors are open after Close, and %d were before Join", descriptors(), open)
		if !eventually(func() bool { last.Growth[1] = grownFrom(base); return last.Growth[1].within(processGrowth) }) {
			t.Fatalf("the heap has grown by %+v since the process began", last.Growth[1])
		}
		l.mu.Lock()
		l.steps = [actors]int{}
		l.mu.Unlock()
		l.say(last)
	}
}

func (r *rank) run(number int, last *report) {
	r.Job = Must(doorbell.Join(context.Background(), append(r.options(), doorbell.WithRank(number, ranks, r.Master))...))
	server := r.listen()
	defer server.close()
	if err := r.setUp(server.Addr().String()); err != nil {
		last.Text = errors.Join(err, r.Close()).Error()
		return
	}
	base := grownFrom(heap{})
	r.obey()
	server.awaitLastClient()
	last.Growth[0] = grownFrom(base)
	for _, a := range r.actors {
		last.Growth[0].KiB -= a.returned.size >> 10
	}
	Expect(last.Growth[0].within(jobGrowth), "the heap has grown by %+v during the job", last.Growth[0])
	if err := r.Close(); err != nil { // an injected message may wait for a Worker that has stopped
		Is(err, doorbell.ErrClosed)
	}
	for _, a := range r.actors {
		a.returned.keep(0)
		a.invitee.returned.keep(0)
		Expect(a.invitee.open.Load() == 0, "actor %d: %d invitations have not ended", a.number, a.invitee.open.Load())
	}
}

func (t terms) options() []doorbell.Option {
	return []doorbell.Option{doorbell.WithToken("soak"), doorbell.WithPeerTimeout(t.Timeout)}
}

func (r *rank) setUp(server string) error {
	ctx := context.Background()
	r.worker = Must(r.NewWorker())
	window, err := r.NewWindow(ctx, areaSize)
	if err != nil {
		return err
	}
	words, err := r.NewWindowWith(ctx, commonSize, doorbell.DeviceAtomics)
	if err != nil {
		return err
	}
	if r.servers, err = r.Allgather(ctx, []byte(server)); err != nil {
		return err
	}
	region := newRegion(&r.Process, areaSize, false)
	keys, err := r.Allgather(ctx, Must(region.Key()))
	r.areas = [...]area{{name: "window", mine: window.Bytes()}, {name: "region", mine: region.Bytes()}, deviceArea: {name: "window with device atomics"}}
	for rank := 0; rank < ranks && err == nil; rank++ {
		var imported *dma.Remote
		imported, err = r.Import(ctx, keys[rank])
		for i, remote := range []*dma.Remote{window.At(rank), imported, words.At(rank)} {
			r.areas[i].all = append(r.areas[i].all, remote)
		}
	}
	for i := 0; i < actors && err == nil; i++ {
		r.actors[i] = newActor(r, i)
	}
	return err
}

// obey runs the actors and passes the conductor's orders on, until the one to leave.
func (r *rank) obey() {
	var running sync.WaitGroup
	defer running.Wait()
	for _, a := range r.actors[:lanes] {
		running.Go(a.follow)
	}
	release := sync.OnceFunc(func() { running.Go(r.actors[loner].roam) }) // not before all ranks have their handlers
	var current [lanes]*epoch
	hand := func(to int, e *epoch) {
		r.actors[to].epochs <- e
		OK(r.worker.Post(func() {})) // to wake it
	}
	for {
		switch o := r.next(); o.Verb {
		case begin:
			current[o.Lane] = newEpoch(o)
			hand(o.Lane, current[o.Lane])
			release()
		case abort:
			if e := current[o.Lane]; e != nil {
				e.abort(o.Ranks)
			}
		case halt:
			r.halted.Store(true)
			release()
		case leave:
			for i := range lanes {
				hand(i, nil)
			}
			return
		}
	}
}
