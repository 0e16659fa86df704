package fifo

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestQueueAgainstSlice(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	var q Queue[int]
	var model []int
	for i := range 10000 {
		if rng.IntN(5) < 3 || len(model) == 0 {
			q.Push(i)
			model = append(model, i)
		} else {
			if got := q.Pop(); got != model[0] {
				t.Fatalf("step %d: popped %d, want %d", i, got, model[0])
			}
			model = model[1:]
		}
		if n := len(model); q.Len() != n || n > 0 && *q.At(n - 1) != model[n-1] {
			t.Fatalf("step %d: length or newest value differs from the model's", i)
		}
	}
}

func TestListAgainstSlice(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	var l List[int]
	var model []int
	elems := make([]Elem[int], 8)
	for step := range 2000 {
		i := rng.IntN(len(elems))
		if e := &elems[i]; e.Listed() {
			e.Remove()
			model = slices.DeleteFunc(model, func(v int) bool { return v == i })
		} else {
			e.Value = i
			l.Push(e)
			model = append(model, i)
		}
		var got []int
		for e := l.Front(); e != nil; e = e.Next() {
			got = append(got, e.Value)
		}
		if !slices.Equal(got, model) {
			t.Fatalf("step %d: list holds %v, want %v", step, got, model)
		}
	}
}
