package kernel

// The loops here are hidden from the race detector, for the reason that move gives.

// applyPlain is the twin of the vector kernels, and serves what they lack.
func (c *Combiner) applyPlain(dst, a, b []byte) {
	switch c.Type {
	case Int8:
		integers[int8](c, dst, a, b)
	case Int16:
		integers[int16](c, dst, a, b)
	case Int32:
		integers[int32](c, dst, a, b)
	case Int64:
		integers[int64](c, dst, a, b)
	case Uint8:
		integers[uint8](c, dst, a, b)
	case Uint16:
		integers[uint16](c, dst, a, b)
	case Uint32:
		integers[uint32](c, dst, a, b)
	case Uint64:
		integers[uint64](c, dst, a, b)
	case Float32:
		reals(c, Elements[float32](dst), Elements[float32](a), Elements[float32](b))
	case Float64:
		reals(c, Elements[float64](dst), Elements[float64](a), Elements[float64](b))
	case Complex64:
		complexes(c, Elements[float32](dst), Elements[float32](a), Elements[float32](b))
	case Complex128:
		complexes(c, Elements[float64](dst), Elements[float64](a), Elements[float64](b))
	}
}

//go:norace
func integers[T integer](c *Combiner, dstBytes, aBytes, bBytes []byte) {
	dst, a, b := Elements[T](dstBytes), Elements[T](aBytes), Elements[T](bBytes)
	if c.Op < And {
		reals(c, dst, a, b)
		return
	}
	for i := range dst {
		x, y := a[i], b[i]
		if c.Op >= LogicalAnd {
			x, y = truth(x), truth(y)
		}
		switch c.Op {
		case And, LogicalAnd:
			dst[i] = x & y
		case Or, LogicalOr:
			dst[i] = x | y
		default:
			dst[i] = x ^ y
		}
	}
}

func truth[T integer](x T) T {
	if x != 0 {
		return 1
	}
	return 0
}

// A conversion rounds its product, so that no compiler fuses it with the sum.
//
//go:norace
func reals[T integer | float32 | float64](c *Combiner, dst, a, b []T) {
	a, b = a[:len(dst)], b[:len(dst)]
	switch c.Op {
	case Sum:
		for i := range dst {
			dst[i] = a[i] + b[i]
		}
	case ScaledSum:
		scale := Elements[T](c.Scale[:])[0]
		for i := range dst {
			dst[i] = a[i] + T(scale*b[i]) //nolint:unconvert // it rounds
		}
	case Product:
		for i := range dst {
			dst[i] = a[i] * b[i]
		}
	case Min:
		for i := range dst {
			dst[i] = min(a[i], b[i])
		}
	case Max:
		for i := range dst {
			dst[i] = max(a[i], b[i])
		}
	}
}

// complexes works on pairs of parts. Go's own product of complex64 is rounded as
// a complex128's, which no vector instruction does.
//
//go:norace
func complexes[T float32 | float64](c *Combiner, dst, a, b []T) {
	if c.Op == Sum {
		reals(c, dst, a, b)
		return
	}
	for i := 0; i+1 < len(dst); i += 2 {
		factor := a[i:]
		if c.Op == ScaledSum {
			factor = Elements[T](c.Scale[:])
		}
		re, im := T(factor[0]*b[i])-T(factor[1]*b[i+1]), T(factor[0]*b[i+1])+T(factor[1]*b[i]) //nolint:unconvert // they round
		if c.Op == ScaledSum {
			re, im = a[i]+re, a[i+1]+im
		}
		dst[i], dst[i+1] = re, im
	}
}
