package autograd

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// 16-bit gradients are added in float32. A leaf's gradient is the rounding of that running sum, and its value
// keeps the sum for the next backward pass, for clipping and for the optimizer. A write makes a value without one.

var roundSum = &Op{
	Name: "round_sum", Params: []bridge.Param{inputParam, {Name: "dtype", Kind: bridge.KindDType}},
	Define: func(d *Def) {
		dtype := d.DType("dtype", 0)
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, values.Round(&r.Context, r.In[0], dtype)) })
		d.Grad(0, 0, Identity)
	},
}

var runningSum = &Op{
	Name: "running_sum", Params: []bridge.Param{inputParam},
	Define: func(d *Def) {
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, values.Unrounded(&r.Context, r.In[0])) })
		d.Grad(0, 0, Identity)
	},
}

// unrounded returns the running sum that a gradient keeps, or else the gradient itself.
func (s *Scope) unrounded(g *Tensor) *Tensor {
	if values.KeepsUnrounded(g.peek().value) {
		return s.run(runningSum, g)
	}
	return g
}

// asAddend returns a gradient that loses nothing when it is moved in order to be added to others.
func (s *Scope) asAddend(g *Tensor) *Tensor {
	g = s.unrounded(g)
	if spec := g.Spec(); spec.DType.IsHalf() && spec.IsPartial() {
		return s.run(castGradientOp, g, tensor.Float32)
	}
	return g
}

// isRunningSum reports whether g stands for a gradient of a 16-bit dtype.
func isRunningSum(g *Tensor, dtype tensor.DType) bool {
	return dtype.IsHalf() && g.Spec().DType == tensor.Float32
}

// rounded returns a running sum as a leaf's gradient, and any other tensor as it is.
func (s *Scope) rounded(sum *Tensor, dtype tensor.DType) *Tensor {
	switch spec := sum.Spec(); {
	case !isRunningSum(sum, dtype):
		return sum
	case spec.NDim() == 0 && spec.IsPartial():
		// Only a move makes such a value.
		return s.MoveLike(s.run(castGradientOp, sum, dtype), spec)
	default:
		return s.run(roundSum, sum, dtype)
	}
}

// Unrounded returns the float32 running sum that a leaf's 16-bit gradient keeps, or else the gradient itself.
func (machinery) Unrounded(s *Scope, g *Tensor) *Tensor { return s.unrounded(g) }

// Rounded is the reverse of Unrounded, for a gradient of the given dtype.
func (machinery) Rounded(s *Scope, sum *Tensor, dtype tensor.DType) *Tensor {
	return s.rounded(sum, dtype)
}

// TakesWideAddends says that the kernel of the op that is being defined follows the dtypes of its shards and
// boxes, which are float32 for a 16-bit pending sum. Any other kernel sees such addends rounded.
func (machinery) TakesWideAddends(d *Def) { d.wideAddends = true }
