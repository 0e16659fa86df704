package kernel

import (
	"bytes"
	"math"
	"math/rand/v2"
	"testing"
)

func random(n, seed int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(n)}).Read(b)
	return b
}

// holds checks each Op against its Go expression. The values repeat, so that zeros meet zeros.
func holds[T Number](t *testing.T, values []T, expressions map[Op]func(a, b, scale T) T) {
	t.Helper()
	rng := rand.New(rand.NewPCG(1, 1))
	pick := func(n int) []T {
		s := Elements[T](make([]byte, 1+n*TypeOf[T]().Size())[1:]) // misaligned
		for i := range s {
			s[i] = values[rng.IntN(len(values))]
		}
		return s
	}
	for op := range ops + 1 {
		c, want := Combiner{Op: op, Type: TypeOf[T]()}, expressions[op]
		if c.Valid() != (want != nil) {
			t.Errorf("%v of %v: Valid is %v", op, c.Type, c.Valid())
		}
		for _, n := range []int{0, 1, 63, 64, 65, 1000} {
			if want == nil {
				break
			}
			a, b, got, scale := pick(n), pick(n), pick(n+1), pick(1)
			guard := Bytes([]T{got[n]})
			copy(c.Scale[:], Bytes(scale))
			c.Apply(Bytes(got[:n]), Bytes(a), Bytes(b))
			for i := range n {
				w := []T{want(a[i], b[i], scale[0])}
				if bothNaN := got[i] != got[i] && w[0] != w[0]; !bothNaN && !bytes.Equal(Bytes(got[i:i+1]), Bytes(w)) {
					t.Fatalf("%v of %v at %d of %d: %v and %v, scale %v, give %v, not %v", op, c.Type, i, n, a[i], b[i], scale, got[i], w)
				}
			}
			if !bytes.Equal(Bytes(got[n:]), guard) {
				t.Fatalf("%v of %v wrote past %d elements", op, c.Type, n)
			}
		}
	}
}

func arithmetic[T Number]() map[Op]func(a, b, scale T) T {
	return map[Op]func(a, b, scale T) T{
		Replace:   func(_, b, _ T) T { return b },
		Sum:       func(a, b, _ T) T { return a + b },
		ScaledSum: func(a, b, scale T) T { return a + T(scale*b) }, //nolint:unconvert // it rounds
		Product:   func(a, b, _ T) T { return a * b },
	}
}

func ordered[T integer | float32 | float64]() map[Op]func(a, b, scale T) T {
	m := arithmetic[T]()
	m[Min], m[Max] = func(a, b, _ T) T { return min(a, b) }, func(a, b, _ T) T { return max(a, b) }
	return m
}

func integersHold[T integer](t *testing.T) {
	m, bit := ordered[T](), map[bool]T{true: 1}
	m[And], m[LogicalAnd] = func(a, b, _ T) T { return a & b }, func(a, b, _ T) T { return bit[a != 0 && b != 0] }
	m[Or], m[LogicalOr] = func(a, b, _ T) T { return a | b }, func(a, b, _ T) T { return bit[a != 0 || b != 0] }
	m[Xor], m[LogicalXor] = func(a, b, _ T) T { return a ^ b }, func(a, b, _ T) T { return bit[(a != 0) != (b != 0)] }
	holds(t, append(Elements[T](random(64, 1)), 0, 0, 0, 1), m)
}

func floats[T float32 | float64]() []T {
	return []T{0, T(math.Copysign(0, -1)), 1, -1, 0.1, -1.0 / 3, 1e30, -1e-40, 7.7, T(math.Inf(1)), T(math.Inf(-1)), T(math.NaN())}
}

func TestCombineAgreesWithGo(t *testing.T) {
	type named int
	for _, test := range []func(*testing.T){
		integersHold[int8], integersHold[int16], integersHold[int32], integersHold[int64], integersHold[named],
		integersHold[uint8], integersHold[uint16], integersHold[uint32], integersHold[uint64], integersHold[uint], integersHold[uintptr],
	} {
		test(t)
	}
	holds(t, floats[float32](), ordered[float32]())
	holds(t, floats[float64](), ordered[float64]())

	// These products are exact, however a compiler rounds.
	holds(t, []complex64{1 + 2i, -3 + 0.5i, 4 - 8i, 0.25 + 7i}, arithmetic[complex64]())
	holds(t, []complex128{1 + 2i, -3 + 0.5i, 4 - 8i, 0.25 + 7i}, arithmetic[complex128]())
}

func TestCombineInPlaceOverSeveralChunks(t *testing.T) {
	got, b := random(2*chunk+72, 1), random(2*chunk+72, 2)
	want, c := bytes.Clone(got), Combiner{Op: Sum, Type: Int64}
	c.applyPlain(want, want, b)
	if c.Apply(got, got, b); !bytes.Equal(got, want) {
		t.Error("the kernel differs from its twin")
	}
}

func TestRowsAgreeWithALoop(t *testing.T) {
	for _, block := range []int{0, 1, 2, 3, 4, 5, 8, 9, 16, 17, 24, 32, 33, 63, 64, 65, 100, 128, 255, 256, 4096, wideBlock + 1} {
		for _, count := range []int{0, 1, 3, 4, 70, 129, 2101, 70_001} {
			if block*count > 4*chunk {
				continue
			}
			for _, c := range []Combiner{{}, {Op: Sum}} {
				r := Rows{block, count, block + 3, block + count%3*5}
				got, src := random(count*r.DstStride, 1), random(count*r.SrcStride, 2)
				if pages := make([]byte, 1<<16); count == 129 && len(src) < len(pages) { // so that it ends where a page does
					src = append(pages[:len(pages)-len(src)], src...)[len(pages)-len(src):]
				}
				want := bytes.Clone(got)
				for i := range count * block {
					to := &want[i/block*r.DstStride+i%block]
					*to = *to*byte(c.Op) + src[i/block*r.SrcStride+i%block]
				}
				if c.ApplyRows(got, src, r); !bytes.Equal(got, want) {
					t.Errorf("%v of %+v differs from a loop", c.Op, r)
				}
			}
		}
	}
}
