package kernel

import (
	"reflect"
	"unsafe"
)

// Number is Go's number types.
type Number interface {
	integer | ~float32 | ~float64 | ~complex64 | ~complex128
}

type integer interface {
	~int | ~int8 | ~int16 | ~int32 | ~int64 | ~uint | ~uint8 | ~uint16 | ~uint32 | ~uint64 | ~uintptr
}

// Type is how a Number is laid out in memory. The values go on the wire.
type Type uint8

// The types.
const (
	Int8 Type = iota
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Float32
	Float64
	Complex64
	Complex128
	types
)

var (
	typeNames = [types]string{"int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64", "float32", "float64", "complex64", "complex128"}
	typeSizes = [types]uint8{1, 2, 4, 8, 1, 2, 4, 8, 4, 8, 8, 16}
	kindTypes = [...]Type{
		reflect.Int: Int64, reflect.Int8: Int8, reflect.Int16: Int16, reflect.Int32: Int32, reflect.Int64: Int64,
		reflect.Uint: Uint64, reflect.Uint8: Uint8, reflect.Uint16: Uint16, reflect.Uint32: Uint32, reflect.Uint64: Uint64, reflect.Uintptr: Uint64,
		reflect.Float32: Float32, reflect.Float64: Float64, reflect.Complex64: Complex64, reflect.Complex128: Complex128,
	}
)

// TypeOf returns the Type of T.
func TypeOf[T Number]() Type { return kindTypes[reflect.TypeFor[T]().Kind()] }

// Size returns the bytes in one element.
func (t Type) Size() int { return int(typeSizes[t]) }

func (t Type) String() string {
	if t >= types {
		return "an unknown type"
	}
	return typeNames[t]
}

// Bytes returns the memory of s.
func Bytes[T Number](s []T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(s))), len(s)*int(unsafe.Sizeof(s[0])))
}

// Elements returns the whole elements that b holds.
//
//go:nocheckptr
func Elements[T Number](b []byte) []T {
	var element T
	return unsafe.Slice((*T)(unsafe.Pointer(unsafe.SliceData(b))), len(b)/int(unsafe.Sizeof(element)))
}

// Op is a way to combine two elements. The values go on the wire.
type Op uint8

// Each is the Go expression beside it, with Go's overflow and its rules for NaN and -0.
const (
	Replace    Op = iota // b
	Sum                  // a + b
	ScaledSum            // a + scale*b, with the product rounded
	Product              // a * b
	Min                  // min(a, b)
	Max                  // max(a, b)
	And                  // a & b
	Or                   // a | b
	Xor                  // a ^ b
	LogicalAnd           // 1 if a != 0 && b != 0, else 0
	LogicalOr            // 1 if a != 0 || b != 0, else 0
	LogicalXor           // 1 if (a != 0) != (b != 0), else 0
	ops
)

var opNames = [ops]string{"replace", "sum", "sum", "product", "min", "max", "and", "or", "xor", "logical and", "logical or", "logical xor"}

func (op Op) String() string {
	if op >= ops {
		return "an unknown operation"
	}
	return opNames[op]
}

// Combiner is an Op on one Type. The zero Combiner copies bytes.
type Combiner struct {
	Op    Op
	Type  Type
	Scale [16]byte // one element, for ScaledSum
}

// Valid reports whether the Op is defined on the Type.
func (c *Combiner) Valid() bool {
	return c.Type < types && (c.Op < Min || c.Op < And && c.Type < Complex64 || c.Op < ops && c.Type < Float32)
}

// vector is what the kernels take a multiple of.
const vector = 64

// Apply sets each element of dst to the Op of those of a and b, which are at least
// as long. dst may be a or b. Nothing needs to be aligned. The Combiner must be Valid.
func (c *Combiner) Apply(dst, a, b []byte) {
	if c.Op == Replace {
		Copy(dst, b[:len(dst)])
		return
	}
	for len(dst) >= vector {
		n := min(len(dst), chunk) &^ (vector - 1)
		if !c.applyVector(dst[:n], a[:n], b[:n], &Rows{Block: n, Count: 1}) {
			break
		}
		dst, a, b = dst[n:], a[n:], b[n:]
	}
	if len(dst) > 0 {
		c.applyPlain(dst, a[:len(dst)], b[:len(dst)])
	}
}

// kernel returns the number under which the assembly knows c, and for a ScaledSum
// two patterns to repeat across a vector: the factor of each lane, and for complex
// numbers the factor of its neighbour.
func (c *Combiner) kernel(factors *[2][16]byte) int {
	t := c.Type
	switch {
	case c.Op >= And && c.Op <= Xor:
		t = Int8
	case c.Op <= Product && t >= Uint8 && t <= Uint64:
		t -= Uint8
	case c.Op == Sum && t >= Complex64:
		t -= Complex64 - Float32
	}
	if c.Op == ScaledSum {
		size := t.Size()
		if t >= Complex64 {
			size /= 2
		}
		for at := 0; at < 16; at += size {
			copy(factors[0][at:], c.Scale[:size])
			if copy(factors[1][at:], c.Scale[size:2*size]); at/size%2 == 0 {
				factors[1][at+size-1] ^= 0x80 // the real lane subtracts
			}
		}
	}
	return int(c.Op)*16 + int(t)
}
