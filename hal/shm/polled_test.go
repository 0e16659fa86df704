package shm

import (
	"math/rand/v2"
	"testing"

	"github.com/doorbell/doorbell/hal"
)

func TestQuietLinksAreStillHeard(t *testing.T) {
	const links = 40
	l, out, rng := newLane(), make([]hal.Completion, 4), rand.New(rand.NewPCG(1, 2))
	var far [links]*lane
	for conn := range far {
		far[conn] = newLane()
		join(t, hal.Conn(conn), l, far[conn])
	}
	send := func(conn int) { far[conn].write(far[conn].find(0), 0, nil, nil) }
	for conn := 0; conn < links; conn += 2 { // these peers have the shuttle, which brings their first message
		l.write(l.find(hal.Conn(conn)), 0, nil, nil)
		far[conn].Poll(out)
	}
	for round := range 50 {
		for range 2 * sweepPolls {
			if l.Poll(out) != 0 {
				t.Fatalf("round %d: %+v came from nowhere", round, out[0])
			}
		}
		if len(l.quiet) != links {
			t.Fatalf("round %d: only %d links are quiet", round, len(l.quiet))
		}
		// In odd rounds, another link has a message for every poll.
		busy, rare := 0, 1+rng.IntN(links-1)
		if round%2 == 1 {
			send(busy)
			l.Poll(out)
		}
		send(rare)
		for polls, heard := 0, false; !heard; polls++ {
			if polls > round%2*quietShare {
				t.Fatalf("round %d: link %d is not heard in %d polls", round, rare, polls)
			} else if round%2 == 1 {
				send(busy)
			}
			for _, c := range out[:l.Poll(out)] {
				heard = heard || c.Conn == hal.Conn(rare)
			}
		}
	}
}
