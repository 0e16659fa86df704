package spin

import (
	"math/rand/v2"
	"testing"
	"time"
)

// The model: a rest that is too short doubles the time of a run, a longer one adds its
// length, and one run in fifty meets an interrupt.
func TestARestFollowsTheBestLength(t *testing.T) {
	var r Rest
	var now time.Duration
	rng := rand.New(rand.NewPCG(1, 2))
	for _, best := range []int{6, 0, restLengths - 1, 1, 12} {
		const runs = 20_000
		atBest := 0
		for range runs {
			took := 100 + 6*r.length + rng.IntN(3)
			if r.length < best {
				took = 300
			} else if r.length == best {
				atBest++
			}
			if rng.IntN(50) == 0 {
				took *= 100
			}
			now, r.count = now+time.Duration(took), r.count+restRun
			r.choose(now)
		}
		if atBest < runs*2/3 {
			t.Errorf("%d of %d runs had the best length, %d", atBest, runs, best)
		}
	}
}
