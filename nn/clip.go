package nn

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

const clipOp = "clip_grad_norm_"

// ClipGradNorm is ClipGrads that reads the norm.
func ClipGradNorm(s *autograd.Scope, parameters []*autograd.Tensor, maxNorm, order float64, mustBeFinite bool) float64 {
	inner := s.Inner(clipOp)
	defer inner.Close()
	return inner.Item(clipOp, ClipGrads(inner, parameters, maxNorm, order, mustBeFinite)).Float()
}

// ClipGrads scales the parameters' gradients so that the norm of all of them together is at most maxNorm, and
// returns the norm that they had, as a dense 0-d float64. They may have any layouts, on any meshes.
// With mustBeFinite set, a norm that is not raises an error and changes no gradient.
func ClipGrads(
	s *autograd.Scope, parameters []*autograd.Tensor, maxNorm, order float64, mustBeFinite bool,
) *autograd.Tensor {
	defer fault.Name(clipOp)
	if !(maxNorm >= 0) {
		fault.Raise(fault.Value, "max_norm must be at least 0, got %v", maxNorm)
	}
	if !(order > 0) {
		fault.Raise(fault.Value, "norm_type must be above 0, got %v", order)
	}
	s.Block()
	inner := withoutGrad(s, clipOp)
	defer inner.Close()
	grads := reducedGrads(inner, parameters)
	sums := make([]*autograd.Tensor, len(grads))
	for i, g := range grads {
		sums[i] = tape.Unrounded(inner, g)
	}
	norm := normOf(inner, sums, order)
	if mustBeFinite {
		norm = inner.Apply(nil, requireFinite, []bridge.Arg{{Object: norm}})[0]
	}
	scale := op.Divide(inner, maxNorm, op.Add(inner, norm, 1e-6))
	// Stopping now would leave some gradients scaled and others not.
	inner.Interrupt = nil
	for i, g := range grads {
		inner.ApplyInPlace(scaleDown, []bridge.Arg{{Object: sums[i]}, {Object: scale}})
		if sums[i] != g {
			g.Replace(tape.Rounded(inner, sums[i], g.Spec().DType).Value())
		}
	}
	return s.Alias(norm)
}

// normOf takes one scalar all-reduce for each mesh dim that cuts any of the gradients.
func normOf(s *autograd.Scope, grads []*autograd.Tensor, order float64) (total *autograd.Tensor) {
	reduce, combine := func(t *autograd.Tensor) *autograd.Tensor { return op.Sum(s, t) }, op.Add
	if power(order).isMax() {
		reduce, combine = func(t *autograd.Tensor) *autograd.Tensor { return op.Max(s, t) }, op.Maximum
	}
	for rest := slices.Clone(grads); len(rest) > 0; {
		mesh, device := rest[0].Spec().Mesh, rest[0].Device()
		beside := func(g *autograd.Tensor) bool { return g.Spec().Mesh.Equal(mesh) && g.Device() == device }
		together := slices.DeleteFunc(slices.Clone(rest), func(g *autograd.Tensor) bool { return !beside(g) })
		sums := s.Apply(nil, powerSums, bridge.PackAll([]any{together, order}))[0]
		part := op.UnshardDtensor(s, reduce(sums))
		rest = slices.DeleteFunc(rest, beside)
		if total != nil {
			part = combine(s, total, part)
		}
		total = part
	}
	switch {
	case total == nil:
		return op.Zeros(s, []int{}, op.WithDType(tensor.Float64))
	case math.IsInf(order, 1):
		return total
	default:
		return op.Pow(s, total, 1/order)
	}
}

// reducedGrads returns each distinct parameter's gradient, if it has one, with no sum left pending.
// The scope holds them.
func reducedGrads(s *autograd.Scope, parameters []*autograd.Tensor) (grads []*autograd.Tensor) {
	var distinct []*autograd.Tensor
	seen := map[*autograd.Tensor]bool{}
	for i, p := range parameters {
		if p == nil {
			fault.Raise(fault.Type, "parameters[%d] is nil", i)
		}
		if !seen[p] {
			seen[p] = true
			distinct = append(distinct, p)
		}
	}
	tape.FlushGrads(s, distinct)
	for _, p := range distinct {
		if g := p.Grad(); g != nil {
			grads = append(grads, s.Own([]*autograd.Tensor{g})...)
			if spec := g.Spec(); spec.IsPartial() {
				moving := s.Inner(clipOp)
				sum := moving.MoveLike(tape.Unrounded(moving, g), spec.On(spec.Mesh, spec.Placements.Reduced()))
				g.Replace(tape.Rounded(moving, sum, spec.DType).Value())
				moving.Close()
			}
		}
	}
	return grads
}
