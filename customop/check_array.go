package customop

import (
	"fmt"
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/tensor"
)

// array is a copy of a tensor's elements, out of reach of the function under check.
type array struct {
	dtype tensor.DType
	shape tensor.Shape
	// floats serves the float dtypes, and integers all others.
	floats   []float64
	integers []int64
}

func arrayOf(d tensor.Dense) array {
	if d.DType().IsFloat() {
		return array{dtype: d.DType(), shape: d.Shape(), floats: tensor.ToSlice[float64](d)}
	}
	return array{dtype: d.DType(), shape: d.Shape(), integers: tensor.ToSlice[int64](d)}
}

func read(s *autograd.Scope, t *autograd.Tensor) array {
	global := s.Read("check_op", t)
	defer global.Release()
	return arrayOf(global)
}

func readShards(t *autograd.Tensor) (shards []array) {
	v := t.Value()
	defer v.Release()
	for _, position := range v.Spec.Distinct() {
		shards = append(shards, arrayOf(v.Shard(position)))
	}
	return shards
}

func (a array) dense(s *tensor.Stream) tensor.Dense {
	if a.dtype.IsFloat() {
		return s.Cast(tensor.FromSlice(s, a.floats, a.shape), a.dtype)
	}
	return s.Cast(tensor.FromSlice(s, a.integers, a.shape), a.dtype)
}

func (a array) tensor(s *autograd.Scope) *autograd.Tensor {
	var stream tensor.Stream
	defer stream.Close()
	return s.FromDense(a.dense(&stream))
}

func sameFloat(a, b float64) bool { return a == b || math.IsNaN(a) && math.IsNaN(b) }

func isFinite(x float64) bool { return !math.IsNaN(x) && !math.IsInf(x, 0) }

// rounded returns the value of a float dtype that is nearest to x.
func rounded(x float64, dtype tensor.DType) float64 {
	if dtype == tensor.Float64 {
		return x
	}
	return tensor.FloatScalar(x).Dense(dtype).Item().Float()
}

func (a array) equal(b array) bool {
	return a.dtype == b.dtype && a.shape.Equal(b.shape) && slices.Equal(a.integers, b.integers) &&
		slices.EqualFunc(a.floats, b.floats, sameFloat)
}

// typical returns the median size of the finite elements that are not zero. One huge element does not change it.
func (a array) typical() float64 {
	var sizes []float64
	for _, x := range a.floats {
		if x != 0 && isFinite(x) {
			sizes = append(sizes, math.Abs(x))
		}
	}
	if sizes == nil {
		return 0
	}
	slices.Sort(sizes)
	return sizes[(len(sizes)-1)/2]
}

// index spells out a row-major index.
func (a array) index(flat int) string {
	index := make(tensor.Shape, len(a.shape))
	for axis, n := range slices.Backward(a.shape) {
		index[axis], flat = flat%n, flat/n
	}
	return index.String()
}

// precision is a float dtype's spacing at 1, and the relative error that another order of summing may cause.
type precision struct{ epsilon, relative float64 }

var precisions = map[tensor.DType]precision{
	tensor.Float64: {0x1p-52, 1e-10}, tensor.Float32: {0x1p-23, 5e-5},
	tensor.Float16: {0x1p-10, 1e-2}, tensor.BFloat16: {0x1p-7, 6e-2},
}

// coarsest returns the lowest precision among least and the float arrays.
func coarsest(least tensor.DType, arrays ...[]array) precision {
	found := precisions[least]
	for _, a := range slices.Concat(arrays...) {
		if p := precisions[a.dtype]; p.epsilon > found.epsilon {
			found = p
		}
	}
	return found
}

type tolerance struct{ relative, absolute float64 }

func toleranceFor(inputs, results []array) tolerance {
	p := coarsest(tensor.Float64, inputs, results)
	// A sum that cancels is small, but its rounding error is that of its terms.
	terms := 0.0
	for _, in := range inputs {
		terms = max(terms, min(in.typical(), 1)*math.Sqrt(float64(len(in.floats))))
	}
	return tolerance{p.relative, min(32*p.epsilon, p.relative/2) * terms}
}

// compare says how got differs from the dense run's want, or returns "".
func (t tolerance) compare(got, want array) string {
	switch {
	case got.equal(want):
		return ""
	case !got.shape.Equal(want.shape):
		return fmt.Sprintf("has shape %v, but the dense run gives %v", got.shape, want.shape)
	case got.dtype != want.dtype:
		return fmt.Sprintf("has dtype %v, but the dense run gives %v", got.dtype, want.dtype)
	}
	var wrong []int
	for i, w := range want.integers {
		if got.integers[i] != w {
			wrong = append(wrong, i)
		}
	}
	typical := want.typical()
	for i, w := range want.floats {
		near := isFinite(w) && math.Abs(got.floats[i]-w) <= t.relative*(math.Abs(w)+typical)+t.absolute
		if !near && !sameFloat(got.floats[i], w) {
			wrong = append(wrong, i)
		}
	}
	if wrong == nil {
		return ""
	}
	return fmt.Sprintf("is %v at index %s, but the dense run gives %v (%d of %d elements differ)",
		got.element(wrong[0]), want.index(wrong[0]), want.element(wrong[0]), len(wrong), want.shape.Size())
}

func (a array) element(i int) any {
	switch {
	case a.dtype == tensor.Float64:
		return a.floats[i]
	case a.dtype.IsFloat():
		return float32(a.floats[i])
	case a.dtype == tensor.Bool:
		return a.integers[i] != 0
	case a.dtype.IsUnsigned():
		return uint64(a.integers[i])
	default:
		return a.integers[i]
	}
}
