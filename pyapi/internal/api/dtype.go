// Dtypes and shapes

package api

import "github.com/meshcast/meshcast/ops"

// ResultType gives the dtype that tensors, dtypes and numbers promote to.
func ResultType(args []Value) (dtype DType) { return ops.ResultType(args) }

// BroadcastShapes gives the shape that all the given ones broadcast to.
func BroadcastShapes(shapes []Value) (shape []int) { return ops.BroadcastShapes(shapes) }

// CanCast says whether one dtype promotes to another of its kind.
func CanCast(source, target DType) (can bool) { return source.CanCast(target) }

// Limits describes the finite values of a dtype.
type Limits struct {
	Bits int
	// Min and the next three are a floating-point dtype's, and the last two any other's.
	Min, Max, Epsilon, SmallestNormal float64
	MinInteger                        int
	MaxInteger                        uint64
}

// DTypeLimits gives a dtype's.
func DTypeLimits(dtype DType) (limits Limits) {
	l := dtype.Limits()
	if dtype.IsFloat() {
		return Limits{Bits: l.Bits, Min: l.Min.Float(), Max: l.Max.Float(), Epsilon: l.Epsilon, SmallestNormal: l.SmallestNormal}
	}
	return Limits{Bits: l.Bits, MinInteger: l.Min.Int(), MaxInteger: uint64(l.Max.Int())}
}
