package nn

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/random"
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

func blank(s *autograd.Scope, dtype tensor.DType, shape tensor.Shape) *autograd.Tensor {
	shape.Check("the weight")
	return s.NewParameter(s.Uniform(dist.DenseSpec(dtype, shape), 0), true)
}

// LinearWeights returns a weight of shape (out, in) and, if asked, a bias, both uniform within 1/sqrt(in).
func LinearWeights(s *autograd.Scope, in, out int, withBias bool, dtype tensor.DType) (weight, bias *autograd.Tensor) {
	defer fault.Name("Linear")
	checkLayer(dtype, tensor.Shape{in, out}, "in_features", "out_features")
	s = withoutGrad(s, "Linear")
	defer s.Close()
	weight = uniformFor(s, in, dtype, out, in)
	if withBias {
		bias = uniformFor(s, in, dtype, out)
	}
	return weight, bias
}

// uniformFor returns a parameter that is uniform within 1/sqrt(inputs).
func uniformFor(s *autograd.Scope, inputs int, dtype tensor.DType, shape ...int) *autograd.Tensor {
	bound := 0.0
	if inputs > 0 {
		bound = 1 / math.Sqrt(float64(inputs))
	}
	p := blank(s, dtype, shape)
	FillUniform(s, p, -bound, bound)
	return p
}

// MoEWeights returns the gate of a mixture of experts and its two stacks, of shapes (experts, width),
// (experts, 2*hidden, width) and (experts, width, hidden). Each matrix starts as a weight of LinearWeights does.
func MoEWeights(
	s *autograd.Scope, width, hidden, experts, topK int, dtype tensor.DType,
) (gate, gateUp, down *autograd.Tensor) {
	defer fault.Name("MoE")
	checkLayer(dtype, tensor.Shape{width, hidden, experts}, "width", "hidden", "num_experts")
	if topK < 1 || topK > experts {
		fault.Raise(fault.Value, "top_k must be from 1 to num_experts, %d, got %d", experts, topK)
	}
	tensor.Shape{experts, 2, hidden, width}.Check("the weight")
	s = withoutGrad(s, "MoE")
	defer s.Close()
	return uniformFor(s, width, dtype, experts, width), uniformFor(s, width, dtype, experts, 2*hidden, width),
		uniformFor(s, hidden, dtype, experts, width, hidden)
}

// EmbeddingWeight returns a table from the standard normal distribution.
func EmbeddingWeight(s *autograd.Scope, rows, width int, dtype tensor.DType) *autograd.Tensor {
	defer fault.Name("Embedding")
	checkLayer(dtype, tensor.Shape{rows, width}, "num_embeddings", "embedding_dim")
	s = withoutGrad(s, "Embedding")
	defer s.Close()
	return s.NewParameter(op.Randn(s, []int{rows, width}, op.WithDType(dtype)), true)
}

// NormWeight returns the gain or the bias of the named norm, filled with one value.
func NormWeight(s *autograd.Scope, layer string, shape []int, value float64, dtype tensor.DType) *autograd.Tensor {
	defer fault.Name(layer)
	checkLayer(dtype, shape, "normalized_shape")
	s = withoutGrad(s, layer)
	defer s.Close()
	return s.NewParameter(op.Full(s, shape, value, op.WithDType(dtype)), true)
}

// FillNormal gives t, in place and without gradients, values from a normal distribution.
func FillNormal(s *autograd.Scope, t *autograd.Tensor, mean, std float64) {
	defer fault.Name("normal_")
	if !(std >= 0) {
		fault.Raise(fault.Value, "std must be at least 0, got %v", std)
	}
	fillRandom(s, "normal_", op.RandnFill, t, std, mean)
}

// FillUniform is FillNormal for values between a and b.
func FillUniform(s *autograd.Scope, t *autograd.Tensor, a, b float64) {
	defer fault.Name("uniform_")
	if !(a <= b) {
		fault.Raise(fault.Value, "a must be at most b, got %v and %v", a, b)
	}
	fillRandom(s, "uniform_", op.RandFill, t, b-a, a)
}

// distribution fills a template with one draw.
type distribution func(c op.Caller, like *autograd.Tensor, seed, number any) *autograd.Tensor

func fillRandom(s *autograd.Scope, name string, draw distribution, t *autograd.Tensor, scale, shift float64) {
	spec := t.Spec()
	checkLayer(spec.DType, nil)
	s = withoutGrad(s, name)
	defer s.Close()
	// Each rank draws only its own shard.
	tape.WorkOn(s, t.Device())
	like := s.Uniform(dist.DenseSpec(spec.DType.Compute(), spec.Shape).On(spec.Mesh, spec.Placements), 0)
	seed, number := tape.Draw(s, random.Default)
	values := draw(s, like, seed, number)
	Fill(s, name, t, op.Add(s, op.Multiply(s, values, scale), shift))
}

// Fill is t.copy_(value) without gradients, on behalf of op.
func Fill(s *autograd.Scope, op string, t *autograd.Tensor, value any) {
	s = withoutGrad(s, op)
	defer s.Close()
	s.ApplyInPlace(ref.Copy, bridge.PackAll([]any{t, value}))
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
