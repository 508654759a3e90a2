package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// These replace an op by other steps on the layouts where its own kernel would gather, or would round differently.

// adaptation is what an op does about layouts. It is for onMesh.
type adaptation = func(d *def)

// whenCut adapts an op only if an axis of operand 0 is sharded.
func whenCut(axis int, adapt adaptation) adaptation {
	return func(d *def) {
		if d.In(0).IsSharded(axis) {
			adapt(d)
		}
	}
}

// keepLogitsInPlace brings the target and the weight to the logits. Ranks that share rows must agree on their peaks.
func keepLogitsInPlace(loss func(c *call, target, weight *handle, peaksFirst bool) *handle) adaptation {
	return func(d *def) {
		x, last := d.In(0), d.In(0).NDim()-1
		d.Expand(func(c *call) *handle {
			return loss(c, besideLogits(c, c.Tensor(1), x, 0), besideLogits(c, c.Tensor(2), x, last), x.IsSharded(last))
		})
	}
}

// besideLogits moves t, whose axes are those of the logits from first on, so that the logits need not move.
func besideLogits(c *call, t *handle, logits *dist.Spec, first int) *handle {
	if t == nil {
		return t
	}
	spec := t.Spec()
	placements := slices.Clone(spec.Placements)
	for dim, p := range logits.Placements {
		if axis := p.Axis() - first; p.IsShard() && axis >= 0 && axis < spec.NDim() {
			placements[dim] = dist.Shard(axis)
		} else if p.IsShard() {
			placements[dim] = dist.Replicate()
		}
	}
	return c.MoveLike(t, spec.On(logits.Mesh, placements))
}

// joinAlongCutAxes tiles a sharded axis with concat, which keeps it sharded.
func (t tiling) joinAlongCutAxes(d *def) {
	t.expand(d, func(c *call, x *handle, axis, count int) *handle {
		if count > 1 && count <= maxParts && x.Spec().IsSharded(axis) {
			return op.Concat(c, slices.Repeat([]*handle{x}, count), op.WithAxis(axis))
		}
		return wholeCopies(c, x, axis, count)
	})
}

// separateBias lets the product of a linear layer have a plan of its own, where it needs one.
func separateBias(dtype tensor.DType) adaptation {
	return func(d *def) {
		if !addsInPlace(d.In(0), d.In(1), d.In(2)) {
			addBiasUnrounded(d, dtype)
		}
	}
}

// addsInPlace reports whether a product and then an add would move nothing and leave nothing pending.
func addsInPlace(x, weight, bias *dist.Spec) bool {
	wholeBias := !slices.ContainsFunc(bias.Placements, func(p dist.Placement) bool { return !p.IsReplicate() })
	for dim, p := range x.Placements {
		byRows := weight.Placements[dim].IsReplicate() && !p.IsPartial() && p != dist.Shard(x.NDim()-1)
		byColumns := weight.Placements[dim] == dist.Shard(0) && p.IsReplicate()
		if !byRows && !byColumns || !wholeBias && bias.Placements[dim] != weight.Placements[dim] {
			return false
		}
	}
	return true
}

func (n layerNorm) stepsIfRowsAreCut(d *def) {
	cut := slices.ContainsFunc(n.axes(), d.In(0).IsSharded)
	for i := 1; i < d.Operands(); i++ {
		cut = cut || d.In(i) != nil && slices.ContainsFunc(d.In(i).Placements, dist.Placement.IsShard)
	}
	if cut {
		d.Expand(func(c *call) *handle { return n.steps(c, c.Inputs()) })
	}
}

func (s softmax) stepsIfRowsAreCut(d *def) {
	if x := d.In(0); x.IsSharded(s.axis) && x.Shape[s.axis] > 0 {
		d.Expand(func(c *call) *handle { return s.steps(c, c.Tensor(0)) })
	}
}

// cutsOf returns where the shards of an axis begin, and then its length. It is nil if one rank has the whole axis.
func cutsOf(spec *dist.Spec, axis int) []int {
	if spec == nil {
		return nil
	}
	cuts := []int{spec.Shape[axis]}
	for _, box := range spec.Boxes() {
		cuts = append(cuts, box.Corner[axis])
	}
	slices.Sort(cuts)
	cuts = slices.Compact(cuts)
	if len(cuts) <= 2 {
		return nil
	}
	return cuts
}

// summariseFirst expands a scan along a sharded axis into its two steps.
func (s scanner) summariseFirst(d *def) {
	for _, i := range s.given {
		if cuts := cutsOf(d.In(i), s.axis); cuts != nil {
			d.Expand(func(c *call) *handle {
				factors, terms := op.WithFactors(c.Tensor(scanFactors)), op.WithTerms(c.Tensor(scanTerms))
				axis, reverse := op.WithAxis(s.axis), op.WithReverse(s.reverse)
				summaries := op.ScanSummaries(c, factors, terms, axis, reverse, op.WithCuts(cuts))
				return op.Scan(c, factors, terms, axis, reverse,
					op.WithInclusive(s.inclusive), op.WithCuts(cuts), op.WithSummaries(summaries))
			})
			return
		}
	}
}

// amongCandidates has each piece of a sharded axis put forward its own top k, and picks among those.
func (t top) amongCandidates(d *def) {
	cuts, axis := cutsOf(d.In(0), t.axis), op.WithAxis(t.axis)
	d.ExpandAll(func(c *call) []*handle {
		x := settled(c, c.Tensor(0))
		if cuts == nil {
			return t.of(c, x)
		}
		places := op.WholeAlong(c, t.indices(c, x, op.WithCuts(cuts)), axis)
		best := t.of(c, op.WholeAlong(c, op.TakeAlongAxis(c, x, places, axis), axis))
		return []*handle{best[0], op.TakeAlongAxis(c, places, best[1], axis)}
	})
}

// withOneGradient expands an op into steps that cut its operand into parts along an axis, and has backward join their
// gradients at once. Each step's own would be as large as the operand.
func withOneGradient(axis int, cut func(c *call, x *handle) []*handle) adaptation {
	return func(d *def) {
		d.ExpandAll(func(c *call) []*handle {
			x := c.Tensor(0)
			if c.NoGrad || !x.RequiresGrad() {
				return cut(c, x)
			}
			c.NoGrad = true
			parts := cut(c, x)
			c.NoGrad = false
			return runFused(c, asPartsOf, x, parts, axis)
		})
	}
}

// asPartsOf returns parts that were cut from x outside the graph.
var asPartsOf = &record{
	Name: "as_parts_of", Results: autograd.ListResult, View: true, Params: params{xParam, arraysParam, firstAxisParam},
	Define: func(d *def) {
		axis, parts := d.Int("axis"), make([]*dist.Spec, d.Operands()-1)
		for i := range parts {
			parts[i] = d.In(i + 1)
		}
		tape.FixLayouts(d, parts...)
		tape.HandsOn(d)
		form.Portable(d, func(l *local) { copy(l.Out, l.In[1:]) })
		d.Grad(0, 0, func(c *call) *handle { return op.Concat(c, c.Grads, op.WithAxis(axis)) })
	},
}
