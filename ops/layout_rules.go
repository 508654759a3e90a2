package ops

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// These add to a sharding rule what labels cannot say.

// allow adds a signature with a placement for each leading operand and the result.
func allow(d *def, out dist.Placement, in ...dist.Placement) {
	all := append(in, make(dist.Placements, d.Operands()-len(in))...)
	d.Rule.Signatures = append(d.Rule.Signatures, dist.Signature{In: all, Out: dist.Placements{out}})
}

// leaveUnreduced is for an op that does not read operand 0, so that a pending sum there need not be reduced.
func leaveUnreduced(d *def) { allow(d, dist.Replicate(), dist.Partial()) }

// keepTargetInPlace refuses plans that move operand 0, other than to reduce it.
func keepTargetInPlace(d *def) {
	x := d.In(0)
	d.Rule.Legal = func(in, _ []*dist.Spec) bool {
		for dim, p := range x.Placements {
			if !p.IsPartial() && p != in[0].Placements[dim] {
				return false
			}
		}
		return true
	}
}

// cutOnlyAt refuses plans in which a shard of an operand begins elsewhere on an axis.
func cutOnlyAt(cuts []int, operand, axis int) adaptation {
	beginsElsewhere := func(box dist.Box) bool {
		_, found := slices.BinarySearch(cuts, box.Corner[axis])
		return !found
	}
	return func(d *def) {
		d.Rule.Legal = func(in, _ []*dist.Spec) bool {
			return !slices.ContainsFunc(in[operand].Boxes(), beginsElsewhere)
		}
	}
}

// keepCuts lets an axis stay cut as a new one that has as many elements before it, where the shards line up.
func (r *reshaping) keepCuts(d *def) {
	old := d.In(0).Shape
	for from := range old {
		for to := range r.shape {
			if old[:from].Size() == r.shape[:to].Size() {
				allow(d, dist.Shard(to), dist.Shard(from))
			}
		}
	}
	d.Rule.Legal = func(in, out []*dist.Spec) bool {
		return values.AllBoxes(in[0], out[0], dimsThatRegroup(in[0], out[0]), func(a, b dist.Box) bool {
			return slices.Equal(flatPattern(old, a), flatPattern(r.shape, b))
		})
	}
}

// dimsThatRegroup leaves out the mesh dims that cut nothing,
// or an axis that a reshape keeps and that is cut alike on both sides.
// Shards that line up at one end of those line up all along them.
func dimsThatRegroup(in, out *dist.Spec) (dims []int) {
	for dim, from := range in.Placements {
		to := out.Placements[dim]
		isNeutral := !from.IsShard() && !to.IsShard()
		if from.IsShard() && to.IsShard() && in.Shape[from.Axis()] == out.Shape[to.Axis()] {
			isNeutral = slices.EqualFunc(in.Placements, out.Placements, func(a, b dist.Placement) bool {
				return (a == from) == (b == to)
			})
		}
		if !isNeutral {
			dims = append(dims, dim)
		}
	}
	return dims
}

// flatPattern describes which row-major indices of a shape a box covers: the
// first, then a count and a step for each level. Boxes that cover the same ones get the same pattern.
func flatPattern(shape tensor.Shape, box dist.Box) []int {
	if box.Size() == 0 {
		return nil
	}
	pattern, step := []int{0}, 1
	for axis, n := range slices.Backward(box.Shape()) {
		pattern[0] += box.Corner[axis] * step
		switch last := len(pattern) - 2; {
		case n == 1:
		case last > 0 && pattern[last]*pattern[last+1] == step:
			pattern[last] *= n
		default:
			pattern = append(pattern, n, step)
		}
		step *= shape[axis]
	}
	return pattern
}
