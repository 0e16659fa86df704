package soak_test

import (
	"encoding/gob"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

const summaryMark = "soaked: "

// conductor runs jobs one after another on the same processes, and replaces those that it kills.
// It is no rank itself, so any rank can be a victim.
type conductor struct {
	t       *testing.T
	setting setting
	rng     *rand.Rand
	members [ranks]*member
	reports chan report
	counts  map[string]int
	growth  [2]heap
	story   []string // of this job, for a failure

	terms  terms
	doomed []int // killed, or left silent until they are given up
	lanes  [lanes]lane
	ending bool
}

// member is a rank's process.
type member struct {
	*testproc.Process
	rank   int
	cmd    *exec.Cmd
	orders *gob.Encoder
	killed bool
	isCut  bool

	steps [actors]int
	idle  [actors]bool
	left  bool
}

type lane struct {
	epoch            int
	ranks            []int
	aborted, excused bool
	trouble          string // the first
}

func conduct(t *testing.T, s setting, d time.Duration) {
	c := &conductor{t: t, setting: s, reports: make(chan report, 1024), counts: make(map[string]int)}
	start, least := time.Now(), 2
	if d == 0 && s.rig != "" {
		least = 1 // jobs cost more there
	}
	for job := 0; job < least || time.Since(start) < d; job++ {
		c.rng = rand.New(rand.NewPCG(*seed, uint64(job)))
		c.run(c.plan(job, d-time.Since(start)))
	}
	for _, name := range operations() {
		if d > 0 && c.counts[name] == 0 {
			t.Errorf("no %s has succeeded", name)
		}
	}
	t.Logf("%s%v, heap growth up to %+v in a job and %+v over all, %s", summaryMark,
		time.Since(start).Round(time.Second/10), c.growth[0], c.growth[1], strings.TrimPrefix(fmt.Sprint(c.counts), "map"))
}

func (c *conductor) start(rank int) *member {
	m := &member{rank: rank}
	m.Process = testproc.Start(c.t, fmt.Sprint(rank), func(cmd *exec.Cmd) {
		if m.cmd, cmd.Args = cmd, append(cmd.Args, "-test.timeout=0"); c.setting.rig == "hosts" {
			cmd.Path, cmd.Args = Must(exec.LookPath("ip")), append([]string{"ip", "netns", "exec", fmt.Sprint("host", rank)}, cmd.Args...)
		}
	})
	m.orders = gob.NewEncoder(m.Conn)
	go func() {
		for in, r := gob.NewDecoder(m.Conn), (report{}); r.Verb != ended; c.reports <- r {
			if r = (report{from: m}); in.Decode(&r) != nil {
				r.Verb = ended
			}
		}
	}()
	return m
}

// run is one job, from its joining to its closing.
func (c *conductor) run(faults []func()) {
	c.story, c.doomed, c.lanes, c.ending = nil, nil, [lanes]lane{}, false
	for rank := range ranks {
		if c.terms.Hosts[rank] = "127.0.0.1"; c.setting.rig == "hosts" {
			c.terms.Hosts[rank] = fmt.Sprint("192.0.2.", rank+1)
		}
	}
	c.terms.Master = strings.Replace(Master(c.t), "127.0.0.1", c.terms.Hosts[0], 1)
	c.note("jobs", "%+v", c.terms)
	for rank, m := range c.members {
		if m == nil || m.killed {
			m = c.start(rank)
		}
		c.members[rank], m.steps, m.idle, m.left = m, [actors]int{}, [actors]bool{}, false
	}
	c.tell(c.living(), order{Verb: join, Terms: c.terms})
	c.until("the job to begin", func() bool { return c.lanes[workerLane].epoch > 0 && c.lanes[sharedLane].epoch > 0 || c.ending })
	for i := 0; i < len(faults) && !c.ending; i++ {
		c.progress()
		c.rng = rand.New(rand.NewPCG(c.terms.Seed, ^uint64(i))) // how much of it the last one used depends on time
		faults[i]()
	}
	if !c.ending {
		c.progress()
	}
	c.end(c.living())
	for _, rank := range c.doomed {
		if m := c.members[rank]; !m.killed { // it comes back to a job that has gone on without it
			m.Continue()
			c.wire("heal", rank)
			c.end([]int{rank})
		}
	}
}

func (c *conductor) end(which []int) {
	c.ending = true
	for lane := range lanes {
		c.tell(which, order{Verb: abort, Lane: lane})
	}
	c.tell(which, order{Verb: halt})
	c.until("the actors to halt", c.all(which, func(m *member) bool { return m.left || m.idle == [actors]bool{true, true, true} }))
	c.tell(which, order{Verb: leave})
	c.until("the job to close", c.all(which, func(m *member) bool { return m.left }))
}

func (c *conductor) living() (living []int) {
	for rank := range ranks {
		if !slices.Contains(c.doomed, rank) {
			living = append(living, rank)
		}
	}
	return living
}

func (c *conductor) tell(which []int, o order) {
	for _, rank := range which {
		_ = c.members[rank].orders.Encode(o) // its reader reports an end
	}
}

func (c *conductor) all(which []int, is func(*member) bool) func() bool {
	return func() bool { return !slices.ContainsFunc(which, func(rank int) bool { return !is(c.members[rank]) }) }
}

// progress waits for every living actor to take some more steps.
func (c *conductor) progress() {
	var before [ranks][actors]int
	for rank, m := range c.members {
		before[rank] = m.steps
	}
	c.until("progress", c.all(c.living(), func(m *member) bool {
		for actor, steps := range m.steps {
			if steps < before[m.rank][actor]+5 {
				return false
			}
		}
		return true
	}))
}

// until is the watchdog: whatever the conductor waits for must come.
func (c *conductor) until(what string, done func() bool) {
	if c.attend(2*testproc.Deadline, done) {
		return
	}
	for _, m := range c.members {
		c.story = append(c.story, fmt.Sprintf("rank %d has taken %v steps; idle: %v", m.rank, m.steps, m.idle))
		_ = m.cmd.Process.Signal(syscall.SIGQUIT) // for its stacks
		m.Continue()
	}
	for _, m := range c.members {
		m.Wait()
	}
	c.fail("a hang, while waiting for %s; the lanes are %+v", what, c.lanes)
}

// attend acts on reports until done says so or the time is up.
func (c *conductor) attend(d time.Duration, done func() bool) bool {
	for timeout := time.After(d); !done(); c.regroup() {
		select {
		case r := <-c.reports:
			c.hear(r)
		case <-timeout:
			return false
		}
	}
	return true
}

func (c *conductor) hear(r report) {
	m := r.from
	for name, n := range r.Counts {
		c.counts[name] += n
	}
	switch {
	case m.killed:
	case r.Verb == tally:
		m.steps = r.Steps
	case r.Verb == idle:
		m.idle[r.Actor] = true
	case r.Verb == left:
		for i, h := range r.Growth {
			c.growth[i] = heap{max(c.growth[i].KiB, h.KiB), max(c.growth[i].Objects, h.Objects)}
		}
		if m.left = true; !c.ending && !c.setting.breaks {
			c.fail("rank %d could not set up: %s", m.rank, r.Text)
		}
		c.ending = true
	case r.Verb == ended:
		m.Wait()
		c.fail("rank %d has ended", m.rank)
	case !slices.Contains(c.doomed, m.rank):
		c.judge(r)
	}
}

// judge fails the test unless a fault explains the trouble.
func (c *conductor) judge(r report) {
	blames := func(rank int) bool { return strings.Contains(r.Text, fmt.Sprint("rank ", rank)) }
	if r.Verb == stale || r.Verb == lost && !c.terms.Resets && !slices.ContainsFunc(c.doomed, blames) && !c.ending {
		c.fail("rank %d, actor %d, has an error that no fault explains: %s", r.from.rank, r.Actor, r.Text)
	}
	if r.Epoch == 0 || r.Epoch != c.lanes[r.Actor].epoch {
		return
	}
	l := &c.lanes[r.Actor]
	if l.excused = l.excused || r.Verb != broken; !l.aborted {
		l.aborted, l.trouble = true, fmt.Sprintf("rank %d: %s", r.from.rank, r.Text)
		c.tell(c.living(), order{Verb: abort, Lane: r.Actor, Ranks: c.doomed})
	}
}

// regroup begins a lane's next epoch once all its living actors are idle.
func (c *conductor) regroup() {
	living := c.living()
	for i := range c.lanes {
		l := &c.lanes[i]
		if c.ending || !c.all(living, func(m *member) bool { return m.idle[i] })() {
			continue
		}
		if l.aborted && !l.excused && !c.terms.Resets && slices.Equal(l.ranks, living) {
			c.fail("lane %d broke for no reason: %s", i, l.trouble)
		}
		*l = lane{epoch: l.epoch + 1, ranks: living}
		for _, rank := range living {
			c.members[rank].idle[i] = false
		}
		c.tell(living, order{Verb: begin, Lane: i, Epoch: l.epoch, Ranks: living})
	}
}

func (c *conductor) note(what, format string, args ...any) {
	c.counts[what]++
	c.story = append(c.story, fmt.Sprintf("%s %s %d: ", time.Now().Format("15:04:05.000"), what, c.counts[what])+fmt.Sprintf(format, args...))
}

func (c *conductor) fail(format string, args ...any) {
	fmt.Fprintln(os.Stderr, strings.Join(c.story, "\n"))
	c.t.Fatalf(time.Now().Format("15:04:05.000 ")+format, args...)
}
