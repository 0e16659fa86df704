package coll

import "github.com/doorbell/doorbell/internal/kernel"

// Op is how a reduction combines elements.
type Op struct {
	code kernel.Op
	of   kernel.Type // that f takes
	f    func(dst, a, b []byte)
}

// The operations follow Go's operators, for overflow, NaN and -0 too. Min and Max take
// no complex numbers, and the rest after them only integers. A logical one gives 0 or 1
// where it combines, so not in a group of one.
var (
	Sum        = Op{code: kernel.Sum}
	Product    = Op{code: kernel.Product}
	Min        = Op{code: kernel.Min}
	Max        = Op{code: kernel.Max}
	And        = Op{code: kernel.And}
	Or         = Op{code: kernel.Or}
	Xor        = Op{code: kernel.Xor}
	LogicalAnd = Op{code: kernel.LogicalAnd}
	LogicalOr  = Op{code: kernel.LogicalOr}
	LogicalXor = Op{code: kernel.LogicalXor}
)

// userOp is the code of every Func.
const userOp kernel.Op = 15

// Func returns the Op of an associative function. It need not commute: a always stands
// for lower ranks than b. It runs as a handler does, so it must not block.
func Func[T Number](f func(a, b T) T) Op {
	if f == nil {
		return Op{}
	}
	return Op{userOp, kernel.TypeOf[T](), func(dst, a, b []byte) {
		out, x, y := kernel.Elements[T](dst), kernel.Elements[T](a), kernel.Elements[T](b)
		for i := range out {
			out[i] = f(x[i], y[i])
		}
	}}
}
