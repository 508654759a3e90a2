package nn

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/grid"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

const clipOp = "clip_grad_norm_"

// ClipGradNorm scales the parameters' gradients so that the norm of all of them together
// is at most maxNorm, and returns the norm that they had. They may have any layouts, on any
// meshes. With mustBeFinite set, a norm that is not raises an error and changes no gradient.
func ClipGradNorm(s *autograd.Scope, parameters []*autograd.Tensor, maxNorm, order float64, mustBeFinite bool) float64 {
	defer fault.Name(clipOp)
	if !(maxNorm >= 0) {
		fault.Raise(fault.Value, "max_norm must be at least 0, got %v", maxNorm)
	}
	if !(order > 0) {
		fault.Raise(fault.Value, "norm_type must be above 0, got %v", order)
	}
	s.Block()
	s = withoutGrad(s, clipOp)
	defer s.Close()
	grads, p := reducedGrads(s, parameters), power(order)
	total := 0.0
	for rest := slices.Clone(grads); len(rest) > 0; {
		mesh := rest[0].Spec().Mesh
		onMesh := func(g *autograd.Tensor) bool { return g.Spec().Mesh.Equal(mesh) }
		total = p.combine(total, p.overMesh(s, slices.DeleteFunc(slices.Clone(rest), func(g *autograd.Tensor) bool { return !onMesh(g) })))
		rest = slices.DeleteFunc(rest, onMesh)
	}
	if !p.isMax() {
		total = math.Pow(total, 1/order)
	}
	if mustBeFinite && (math.IsNaN(total) || math.IsInf(total, 0)) {
		fault.Raise(fault.Autograd, "the norm of the gradients is %v, so they cannot be clipped", total)
	}
	// Stopping now would leave some gradients scaled and others not.
	s.Interrupt = nil
	if scale := maxNorm / (total + 1e-6); !(scale >= 1) {
		for _, g := range grads {
			s.ApplyInPlace(autograd.Lookup("multiply"), bridge.PackAll([]any{g, scale}))
		}
	}
	return total
}

// reducedGrads returns each distinct parameter's gradient, if it has one, with no sum left pending. The scope holds them.
func reducedGrads(s *autograd.Scope, parameters []*autograd.Tensor) (grads []*autograd.Tensor) {
	flushed, seen := map[autograd.Reducer]bool{nil: true}, map[*autograd.Tensor]bool{}
	for i, p := range parameters {
		if p == nil {
			fault.Raise(fault.Type, "parameters[%d] is nil", i)
		}
		if r := p.Reducer(); !flushed[r] {
			flushed[r] = true
			r.Flush(s)
		}
		if seen[p] {
			continue
		}
		seen[p] = true
		if g := p.Grad(); g != nil {
			grads = append(grads, s.Own([]*autograd.Tensor{g})...)
			if spec := g.Spec(); spec.IsPartial() {
				g.Replace(s.MoveLike(g, spec.On(spec.Mesh, spec.Placements.Reduced())).Value())
			}
		}
	}
	return grads
}

// power is the order of a norm. Its methods total that power of the magnitudes, or for infinity, find the largest.
type power float64

func (p power) isMax() bool { return math.IsInf(float64(p), 1) }

func (p power) combine(a, b float64) float64 {
	if p.isMax() {
		return max(a, b)
	}
	return a + b
}

// overMesh totals gradients that share a mesh, with one scalar all-reduce for each mesh dim that cuts any.
func (p power) overMesh(s *autograd.Scope, grads []*autograd.Tensor) float64 {
	mesh, ranks := grads[0].Spec().Mesh, 1
	var shape []int
	var placements dist.Placements
	if mesh != nil {
		shape, placements = mesh.Shape(), make(dist.Placements, mesh.NDim())
	}
	for dim, n := range shape {
		if slices.ContainsFunc(grads, func(g *autograd.Tensor) bool { return g.Spec().Placements[dim].IsShard() }) {
			placements[dim], ranks = dist.Shard(0), ranks*n
		}
	}
	counts := func(spec *dist.Spec, position int) bool {
		for dim, cut := range placements {
			if cut.IsShard() && spec.Placements[dim].IsReplicate() && grid.Coordinate(shape, position, dim) > 0 {
				return false
			}
		}
		return true
	}
	c := s.Context(clipOp)
	defer c.Stream.Close()
	s.RecordLaunch()
	spec := dist.DenseSpec(tensor.Float64, tensor.Shape{ranks}).On(mesh, placements)
	parts := s.Wrap(dist.NewValue(spec, func(position int, box dist.Box) tensor.Dense {
		total := 0.0
		for _, g := range grads {
			if counts(g.Spec(), position) {
				total = p.combine(total, p.overShard(c.Stream.Fork(), g, position))
			}
		}
		return c.Stream.Full(tensor.Float64, box.Shape(), tensor.FloatScalar(total))
	}))
	reduction := "sum"
	if p.isMax() {
		reduction = "max"
	}
	return s.Item(clipOp, s.Op(reduction, parts)).Float()
}

// overShard closes the stream.
func (p power) overShard(s *tensor.Stream, g *autograd.Tensor, position int) float64 {
	defer s.Close()
	v := g.Value()
	defer v.Release()
	d := v.Shard(position)
	// The order of the elements does not matter, and a weight's gradient is often transposed.
	if d.NDim() == 2 && d.SwapAxes(0, 1).IsContiguous() {
		d = d.SwapAxes(0, 1)
	}
	if d = s.Contiguous(s.Cast(d, d.DType().Compute())); d.DType() == tensor.Float64 {
		return overElements(s, p, tensor.Data[float64](d), kernel.Float64Updates.SumSquares)
	}
	return overElements(s, p, tensor.Data[float32](d), kernel.Float32Updates.SumSquares)
}

func overElements[T float32 | float64](s *tensor.Stream, p power, elements []T, sumSquares func([]T) float64) (total float64) {
	const block = 1 << 15
	totals := make([]float64, (len(elements)+block-1)/block)
	s.For(len(totals), func(i int) {
		part := elements[i*block : min((i+1)*block, len(elements))]
		if p == 2 {
			totals[i] = sumSquares(part)
			return
		}
		for _, x := range part {
			size := math.Abs(float64(x))
			if !p.isMax() {
				size = math.Pow(size, float64(p))
			}
			totals[i] = p.combine(totals[i], size)
		}
	})
	for _, part := range totals {
		total = p.combine(total, part)
	}
	return total
}
