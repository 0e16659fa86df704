package soak_test

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/doorbell/doorbell/internal/testproc"
)

// plan sets a job's terms, and returns what happens during it. Every other job has no
// cancelling and no cut, so that nothing but a death excuses an error on any backend.
func (c *conductor) plan(job int, left time.Duration) (faults []func()) {
	rough := job%2 == 0
	c.terms = terms{Seed: c.rng.Uint64(), Timeout: testproc.Deadline, Cancels: rough, Resets: rough && c.setting.resets || c.setting.breaks}
	c.terms.Withdraws = c.terms.Resets || !c.setting.resets // a NIC ends the connection of a peer that a withdrawal has waited for in vain
	brief := []func(){c.stop}
	if rough && (c.setting.rig == "hosts" || strings.HasPrefix(c.setting.rig, "efasim")) {
		brief = append(brief, c.cut)
	}
	if c.terms.Run = 255; *duration == 0 {
		c.terms.Run = 15
		return append(brief, c.kill)
	}

	// Most jobs are short, for the deaths; some are long, for the heap.
	length := min(left, time.Second<<c.rng.IntN(3))
	if job%8 == 4 {
		length = left / 3
	}
	spell := func() {
		for start := time.Now(); time.Since(start) < length/2; c.progress() {
			c.pause(500 * time.Millisecond)
			brief[c.rng.IntN(len(brief))]()
		}
	}
	death := c.kill
	if job%7 == 2 && left > silentTimeout {
		c.terms.Timeout, death = silentTimeout, c.silence
	}
	if faults = []func(){spell, death, spell}; c.rng.IntN(2) == 0 {
		faults = append(faults, c.kill)
	}
	return faults
}

// silentTimeout is well above what a brief cut and TCP's backing off add up to.
const silentTimeout = 12 * time.Second

func (c *conductor) victim() int {
	living := c.living()
	return living[c.rng.IntN(len(living))]
}

// pause lets a random time of up to that much pass.
func (c *conductor) pause(most time.Duration) {
	c.attend(time.Duration(c.rng.Int64N(int64(most))), func() bool { return false })
}

// outage lasts through a fault. Most outlast the 100 ms after which a cancelled call takes
// its memory back, and a few the 2 s after which a device gives up.
func (c *conductor) outage() {
	if *duration > 0 && c.terms.Timeout > silentTimeout && c.rng.IntN(12) == 0 {
		c.pause(4 * time.Second)
	}
	c.pause(300 * time.Millisecond)
}

func (c *conductor) stop() {
	m := c.members[c.victim()]
	c.note("stops", "rank %d", m.rank)
	m.Stop()
	c.outage()
	m.Continue()
}

func (c *conductor) cut() {
	rank := c.victim()
	c.note("cuts", "rank %d", rank)
	c.wire("cut", rank)
	c.outage()
	c.wire("heal", rank)
}

// kill spares one process throughout, so that a slow leak has time to show.
func (c *conductor) kill() {
	m := c.members[c.victim()]
	for m.rank == 1+int(*seed%(ranks-1)) {
		m = c.members[c.victim()]
	}
	if c.rng.IntN(3) == 0 { // with much waiting for it
		m.Stop()
		c.outage()
	}
	c.note("kills", "rank %d", m.rank)
	m.killed, c.doomed = true, append(c.doomed, m.rank)
	m.Kill()
}

// silence stops a rank or cuts it off until the others have finished the job.
func (c *conductor) silence() {
	m := c.members[c.victim()]
	if c.doomed = append(c.doomed, m.rank); c.setting.rig == "hosts" && c.rng.IntN(2) == 0 {
		c.note("lasting-cuts", "rank %d", m.rank)
		c.wire("cut", m.rank)
	} else {
		c.note("lasting-stops", "rank %d", m.rank)
		m.Stop()
	}
}

// wire cuts or heals a rank's host. The EFA model has one device, so there it is all ranks' data.
func (c *conductor) wire(verb string, rank int) {
	m := c.members[rank]
	if m.isCut == (verb == "cut") {
		return
	}
	m.isCut = !m.isCut
	cmd := exec.Command(os.Getenv("EFASIM"), verb)
	if c.setting.rig == "hosts" {
		cmd = exec.Command("env", fmt.Sprint("HOST=", rank), os.Getenv("DOORBELL_RIG_HOSTS"), verb)
	}
	if out, err := cmd.CombinedOutput(); err != nil {
		c.fail("%s: %v: %s", verb, err, out)
	}
}
