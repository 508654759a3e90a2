package dist

import (
	"math"

	"github.com/meshcast/meshcast/tensor"
)

// Part of a sum may overflow 16 bits, or lose to rounding what the whole keeps. So the addends
// of a 16-bit pending sum are stored and sent in float32, and only their total is rounded.

// stored returns the dtype of the shards.
func (s *Spec) stored() tensor.DType {
	if s.DType.IsHalf() && s.IsPartial() {
		return tensor.Float32
	}
	return s.DType
}

// noAddend is what a rank holds that adds nothing. Only minus zero changes no sum, not even another minus zero.
func noAddend(dtype tensor.DType) tensor.Scalar {
	if dtype.IsFloat() {
		return tensor.FloatScalar(math.Copysign(0, -1))
	}
	return tensor.IntScalar(0)
}

// asStored widens a shard that has the spec's own dtype, if the spec stores another.
func (s *Spec) asStored(stream *tensor.Stream, d tensor.Dense) tensor.Dense {
	if s.DType.IsHalf() && d.Valid() && d.DType() == s.DType {
		return stream.Cast(d, s.stored())
	}
	return d
}

// RoundAddends has a plan's kernel see every shard in its tensor's dtype. That serves one that knows of no other.
func (machinery) RoundAddends(p *Plan) {
	for _, specs := range [][]*Spec{p.In, p.Out} {
		for _, spec := range specs {
			p.roundsAddends = p.roundsAddends || spec != nil && spec.stored() != spec.DType
		}
	}
}

// box returns this rank's block of an operand or a result, as the kernel is to see it.
func (l *Local) box(spec *Spec) Box {
	box := spec.Boxes()[l.position]
	box.Geometry = l.geometry(spec)
	return box
}

func (l *Local) geometry(spec *Spec) *tensor.Geometry {
	geometry := spec.Boxes()[l.position].Geometry
	if l.plan.roundsAddends {
		return tensor.NewGeometry(spec.DType, geometry.Shape())
	}
	return geometry
}

func (l *Local) roundInputs() {
	for i, spec := range l.plan.In {
		if spec != nil {
			l.In[i] = l.Cast(l.In[i], spec.DType)
		}
	}
}

// Round returns a float32 value in a 16-bit dtype. The result, which the caller holds, keeps v for Unrounded.
func (machinery) Round(c *Context, v *Value, dtype tensor.DType) *Value {
	rounded := c.cast(v, dtype)
	rounded.unrounded = v.Retain()
	return rounded
}

// KeepsUnrounded reports whether v came from Round.
func (machinery) KeepsUnrounded(v *Value) bool { return v.unrounded != nil }

// Unrounded returns what Round made v from, or else v in float32. The caller holds it.
func (machinery) Unrounded(c *Context, v *Value) *Value {
	if v.unrounded != nil {
		return v.unrounded.Retain()
	}
	return c.cast(v, tensor.Float32)
}

// cast returns v in another dtype, from the same origin. A sum stays pending.
func (c *Context) cast(v *Value, dtype tensor.DType) *Value {
	cast := c.Relabel(v, DenseSpec(dtype, v.Spec.Shape).On(v.Spec.Mesh, v.Spec.Placements))
	if v.Spec.IsDist() {
		cast.origin.Store(v.origin.Load())
	}
	return cast
}
