package shm

import (
	"slices"
	"sync/atomic"
)

const (
	// sweepPolls is how many polls an end must go unused to count as quiet.
	sweepPolls = 1024

	// A poll that has found something looks at only one in so many of the quiet ends.
	quietShare = 16
)

// polled keeps idle peers from slowing the others. An end that is quiet costs a poll two loads.
type polled struct {
	lively []*end
	quiet  []quietEnd
	polls  uint
	turn   int // the share of the quiet ends that was looked at last
}

type quietEnd struct {
	word *uint64 // of its next record
	lap  uint64
	trip *uint64 // the shuttle's word
	was  uint64
	end  *end
}

func (q *quietEnd) ready() bool {
	return atomic.LoadUint64(q.word)&wordLap == q.lap || atomic.LoadUint64(q.trip) != q.was
}

// sort follows a poll of the lively ends, and reports whether it has added to them. Unless that poll has
// found something, it looks at all the quiet ones, so that an empty Poll means that nothing has come.
func (p *polled) sort(found bool) (roused bool) {
	if p.polls++; p.polls%sweepPolls == 0 {
		p.sweep()
	}
	quiet, first := p.quiet, 0
	if found {
		if p.turn++; p.turn >= quietShare {
			p.turn = 0
		}
		first = len(quiet) * p.turn / quietShare
		quiet = quiet[:len(quiet)*(p.turn+1)/quietShare]
	}
	for i := len(quiet) - 1; i >= first; i-- {
		if quiet[i].ready() {
			last := len(p.quiet) - 1
			p.lively, roused = append(p.lively, quiet[i].end), true
			p.quiet[i] = p.quiet[last]
			p.quiet[last] = quietEnd{}
			p.quiet = p.quiet[:last]
		}
	}
	return roused
}

func (p *polled) sweep() {
	p.lively = slices.DeleteFunc(p.lively, func(e *end) bool {
		swept, trip := e.swept, atomic.LoadUint64(&e.shuttle.line.word)
		if e.swept = e.rx.cells + e.tx.cells + e.shuttle.next; e.swept != swept || e.rx.due() || e.ready() {
			return false
		}
		p.quiet = append(p.quiet, quietEnd{e.rx.ring.word(e.rx.cells), lap(e.rx.cells), &e.shuttle.line.word, trip, e})
		return true
	})
}

// forget drops an end, and makes the last one left lively, since a lone end is not sorted.
func (p *polled) forget(e *end) {
	p.lively = slices.DeleteFunc(p.lively, func(other *end) bool { return other == e })
	p.quiet = slices.DeleteFunc(p.quiet, func(q quietEnd) bool { return q.end == e })
	if len(p.lively) == 0 && len(p.quiet) == 1 {
		p.lively, p.quiet = append(p.lively, p.quiet[0].end), nil
	}
}
