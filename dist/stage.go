package dist

import "github.com/meshcast/meshcast/tensor"

// Temporary takes over the caller's hold on v until the runner is reset, and returns v.
func (r *Runner) Temporary(v *Value) *Value {
	r.moved = append(r.moved, v)
	return v
}

// Relabel returns v under a spec whose boxes have the same elements as v's, in
// another shape or dtype. The caller holds the result. It communicates nothing.
func (c *Context) Relabel(v *Value, to *Spec) *Value {
	if v.absent != nil && v.Spec.stored() == to.stored() {
		return absentValue(to, v.absent.room)
	}
	defer c.leave(c.enter(v.device))
	return build(&c.Stream, to, func(position int, box Box) tensor.Dense {
		return c.Stream.Reshape(c.Stream.Cast(v.shards[position], box.DType()), box.Shape())
	})
}

// IsOriginal reports whether a position is the first of those that hold its data.
func (s *Spec) IsOriginal(position int) bool { return s.Boxes()[position].original == position }
