package shm

import (
	"math/rand/v2"
	"testing"

	"github.com/doorbell/doorbell/hal"
)

func TestQuietLinksAreStillHeard(t *testing.T) {
	const links = 40
	l, out, rng := &lane{bell: hal.NewBell()}, make([]hal.Completion, 4), rand.New(rand.NewPCG(1, 2))
	var far [links]writer
	for conn := range far {
		mem, err := mmap(-1, nil, linkSize, readWrite, anonymous)
		if err != nil {
			t.Fatal(err)
		}
		defer unmap(mem)
		e := l.newEnd(hal.Conn(conn), &link{mem: mem})
		e.used.Store(true)
		far[conn].ring = e.rx.ring
		l.add(e)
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
			far[busy].write(0, nil, nil)
			l.Poll(out)
		}
		far[rare].write(0, nil, nil)
		for polls, heard := 0, false; !heard; polls++ {
			if polls > round%2*quietShare {
				t.Fatalf("round %d: link %d is not heard in %d polls", round, rare, polls)
			} else if round%2 == 1 {
				far[busy].write(0, nil, nil)
			}
			for _, c := range out[:l.Poll(out)] {
				heard = heard || c.Conn == hal.Conn(rare)
			}
		}
	}
}
