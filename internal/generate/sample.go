package generate

import (
	"cmp"
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func (g *Generation) penalized(s *autograd.Scope, logits *autograd.Tensor) *autograd.Tensor {
	if g.Penalty == 1 || logits.Device() == tensor.Meta {
		return logits
	}
	shape := logits.Spec().Shape
	if len(g.parts) == 1 {
		replace(&g.seen, g.inPrompts(s, shape))
	} else {
		replace(&g.seen, op.LogicalOr(s, g.seen, op.Equal(s, op.Arange(s, shape[1]), g.parts[len(g.parts)-1])))
	}
	logits = op.AsType(s, logits, logits.Spec().DType.Compute())
	lowered := op.Where(s, op.Less(s, logits, 0), op.Multiply(s, logits, g.Penalty), op.Divide(s, logits, g.Penalty))
	return op.Where(s, g.seen, lowered, logits)
}

// inPrompts leaves padding out, so that a row's tokens do not depend on the rest of its batch.
func (g *Generation) inPrompts(s *autograd.Scope, shape tensor.Shape) *autograd.Tensor {
	ids, isReal, seen := s.Read(opName, g.parts[0]), fused.ReadMask(s, g.mask), make([]bool, shape.Size())
	defer ids.Release()
	for i, id := range tensor.ToSlice[int](ids) {
		if (isReal == nil || isReal[i]) && id >= 0 && id < shape[1] {
			seen[i/ids.Shape()[1]*shape[1]+id] = true
		}
	}
	var host tensor.Stream
	defer host.Close()
	return s.Constant(tensor.FromSlice(&host, seen, shape))
}

// choose returns an index into the last axis, which it keeps. Tokens that tie with the last one kept are kept too.
func (g *Generation) choose(s *autograd.Scope, logits *autograd.Tensor) *autograd.Tensor {
	last, keep := op.WithAxis(-1), op.WithKeepDims(true)
	if g.Temperature == 0 {
		return op.ArgMax(s, logits, last, keep)
	}
	scores := op.AsType(s, logits, tensor.Float64)
	peak := op.Max(s, scores, op.WithAxes([]int{-1}), keep)
	finite := op.IsFinite(s, peak)
	if g.drawable == nil {
		replace(&g.drawable, finite)
	} else {
		replace(&g.drawable, op.LogicalAnd(s, g.drawable, finite))
	}
	scores = op.Divide(s, op.Subtract(s, scores, peak), g.Temperature)
	if g.TopK != 0 || g.TopP != 0 {
		scores = op.Where(s, op.Less(s, scores, g.leastKept(s, scores)), math.Inf(-1), scores)
	}
	// The largest score plus Gumbel noise is a draw from the softmax.
	uniform := op.Rand(s, scores.Spec().Shape, op.WithDType(tensor.Float64), op.WithGenerator(g.Generator))
	return op.ArgMax(s, op.Subtract(s, scores, op.Log(s, op.Negative(s, op.Log(s, uniform)))), last, keep)
}

func (o *Options) leastKept(s *autograd.Scope, scores *autograd.Tensor) *autograd.Tensor {
	vocabulary := scores.Spec().Shape[1]
	best := op.TopK(s, scores, min(cmp.Or(o.TopK, vocabulary), vocabulary))[0]
	if o.TopP != 0 {
		shares := op.Softmax(s, best)
		before := op.Subtract(s, op.CumulativeSum(s, shares, op.WithAxis(-1)), shares)
		best = op.Where(s, op.Less(s, before, o.TopP), best, math.Inf(1))
	}
	return op.Min(s, best, op.WithAxes([]int{-1}), op.WithKeepDims(true))
}
