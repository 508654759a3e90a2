package nn

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	_ "github.com/meshcast/meshcast/ops" // Registers the built-in ops.
	"github.com/meshcast/meshcast/tensor"
)

// withoutGrad returns the scope for the steps of op, which the caller must close.
func withoutGrad(s *autograd.Scope, op string) *autograd.Scope {
	inner := s.Inner(op)
	inner.NoGrad = true
	return inner
}

func checkLayer(dtype tensor.DType, shape tensor.Shape, names ...string) {
	if !dtype.IsFloat() {
		fault.Raise(fault.Type, "dtype must be a floating-point type, got %v", dtype)
	}
	for i, n := range shape {
		if n < 0 {
			fault.Raise(fault.Value, "%s must not be negative, got %d", names[min(i, len(names)-1)], n)
		}
	}
}

// LinearWeights returns a weight of shape (out, in) and, if asked, a bias, both uniform within 1/sqrt(in).
func LinearWeights(s *autograd.Scope, in, out int, withBias bool, dtype tensor.DType) (weight, bias *autograd.Tensor) {
	defer fault.Name("Linear")
	checkLayer(dtype, tensor.Shape{in, out}, "in_features", "out_features")
	s = withoutGrad(s, "Linear")
	defer s.Close()
	bound := 0.0
	if in > 0 {
		bound = 1 / math.Sqrt(float64(in))
	}
	uniform := func(shape ...int) *autograd.Tensor {
		centred := s.Op("subtract", s.Op("rand", shape, dtype.Compute()), 0.5)
		return s.NewParameter(s.Op("astype", s.Op("multiply", centred, 2*bound), dtype), true)
	}
	if weight = uniform(out, in); withBias {
		bias = uniform(out)
	}
	return weight, bias
}

// EmbeddingWeight returns a table from the standard normal distribution.
func EmbeddingWeight(s *autograd.Scope, rows, width int, dtype tensor.DType) *autograd.Tensor {
	defer fault.Name("Embedding")
	checkLayer(dtype, tensor.Shape{rows, width}, "num_embeddings", "embedding_dim")
	s = withoutGrad(s, "Embedding")
	defer s.Close()
	return s.NewParameter(s.Op("randn", []int{rows, width}, dtype), true)
}

// NormWeight returns the gain or the bias of the named norm, filled with one value.
func NormWeight(s *autograd.Scope, layer string, shape []int, value float64, dtype tensor.DType) *autograd.Tensor {
	defer fault.Name(layer)
	checkLayer(dtype, shape, "normalized_shape")
	s = withoutGrad(s, layer)
	defer s.Close()
	return s.NewParameter(s.Op("full", shape, value, dtype), true)
}

// Cast gives each floating-point tensor another such dtype, in place.
func Cast(s *autograd.Scope, tensors []*autograd.Tensor, dtype tensor.DType) {
	defer fault.Name("to")
	checkLayer(dtype, nil)
	for _, t := range tensors {
		if spec := t.Spec(); spec.DType.IsFloat() {
			s.Relocate("to", t, dist.DenseSpec(dtype, spec.Shape).On(spec.Mesh, spec.Placements))
		}
	}
}
