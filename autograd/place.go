package autograd

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	Register(&Op{
		Name:   "shard_tensor",
		Doc:    "Returns a copy of the global value data, with each rank's part in a buffer of its own.",
		Params: []bridge.Param{{Name: "data"}, meshParam, placementsParam},
		Define: func(d *Def) {
			mesh := d.Attr("mesh").Object.(*dist.Mesh)
			placements := d.Attr("placements").Placements(mesh, d.In(0).Shape)
			d.Expand(func(c *Call) *Tensor {
				moved := c.run(reshardOp, c.In(0), mesh, placements).Value()
				defer moved.Release()
				context := c.context("")
				defer context.Stream.Close()
				return c.Wrap(cloned(&context.Stream, moved))
			})
		},
	})
}

// FromDense returns a leaf that shares d's memory.
func (s *Scope) FromDense(d tensor.Dense) *Tensor { return s.Wrap(dist.FromDense(d)) }

// Read returns t's global value, which the caller must release. op names the read in traces.
func (s *Scope) Read(op string, t *Tensor) tensor.Dense {
	defer fault.Name(op)
	if s.Recorder != nil {
		s.Recorder.Read(op)
	}
	tap.Refuse("the call reads a value (" + s.nameOf(op) + "), and what it does next may depend on that")
	if d := idleDirection(); d != nil {
		defer d.busy(true)()
		inner := s.Inner(op)
		defer inner.Close()
		t = d.Read(inner, op, t)
	}
	if log := dry.Current(); log != nil && t.Device() == tensor.Meta {
		return readDry(log, s, op, t)
	}
	v := t.Value()
	defer v.Release()
	if v.IsDeferred() || v.Spec.IsDist() && v.Spec.Shape.Size() >= launch.LongWork {
		s.Block()
	}
	c := s.context(op)
	defer c.Stream.Close()
	c.Force(v)
	global := c.Gather(v)
	global.Retain()
	return global
}

// Item returns the only element of t.
func (s *Scope) Item(op string, t *Tensor) tensor.Scalar {
	defer fault.Name(op)
	if shape := t.Spec().Shape; shape.Size() != 1 {
		fault.Raise(fault.Value, "the tensor must have one element, got shape %v", shape)
	}
	global := s.Read(op, t)
	defer global.Release()
	return global.Item()
}

// LocalShards returns the piece of t on each of this process's ranks, as a detached dense tensor.
// A dense tensor is rank 0's.
func (s *Scope) LocalShards(t *Tensor) (ranks []int, shards []*Tensor) {
	v := t.Value()
	defer v.Release()
	if !v.Spec.IsDist() {
		return []int{0}, []*Tensor{s.Wrap(values.Piece(v, 0))}
	}
	all := v.Spec.Mesh.Ranks()
	ranks = []int{}
	for _, position := range v.Spec.Mesh.LocalPositions() {
		ranks, shards = append(ranks, all[position]), append(shards, s.Wrap(values.Piece(v, position)))
	}
	return ranks, shards
}
