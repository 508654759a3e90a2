package dist

import (
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// Reshard returns v with the layout of to, which has v's shape and dtype. The
// caller holds the result. It shares storage with v wherever nothing has to move.
func (c *Context) Reshard(v *Value, to *Spec) *Value {
	moved := c.move(v, to)
	c.settle(moved)
	return moved
}

// Gather returns the global value in the host's memory. It is good until the context's stream closes.
func (c *Context) Gather(v *Value) tensor.Dense {
	if v.confined {
		v = c.publish(v)
		defer v.Release()
	}
	if v.device != tensor.CPU {
		c.requirePresent(v)
		// The sum is taken on the device, so that it is kept there.
		reduced := c.move(v, v.Spec.On(v.Spec.Mesh, v.Spec.Placements.Reduced()))
		defer reduced.Release()
		v = c.transfer(reduced, tensor.CPU)
		defer v.Release()
	}
	return c.gather(v)
}

// gather is Gather on the value's own device.
func (c *Context) gather(v *Value) tensor.Dense {
	if !v.Spec.IsDist() || v.Spec.NDim() == 0 {
		return c.Stream.Hold(v.everywhere())
	}
	replicated := c.moveOnMesh(v, v.Spec.ReplicatedOn(v.Spec.Mesh))
	defer replicated.Release()
	return c.Stream.Hold(c.spread(replicated.Spec, replicated.shards[0], v.origin.Load()))
}

// unshard returns the global value under a dense spec.
func (c *Context) unshard(v *Value, to *Spec) *Value {
	if v.absent == nil {
		dense := whole(to, c.gather(v))
		dense.device = v.device
		return dense
	}
	if !v.Spec.IsDist() || v.Spec.NDim() == 0 {
		return v.absentView(to)
	}
	replicated := c.moveOnMesh(v, v.Spec.ReplicatedOn(v.Spec.Mesh))
	defer replicated.Release()
	return replicated.absentView(to)
}

// settle reduces a new 0-d pending sum at once, so that reading it is never a collective.
func (c *Context) settle(v *Value) {
	if len(v.Spec.Shape) == 0 && v.Spec.IsPartial() {
		c.moveOnMesh(v, v.Spec.ReplicatedOn(v.Spec.Mesh)).Release()
	}
}

func (c *Context) move(v *Value, to *Spec) *Value {
	if v.confined && !v.Spec.Mesh.Equal(to.Mesh) {
		v = c.publish(v)
		defer v.Release()
	}
	from := v.Spec
	var arrived *Value
	switch {
	case from.Equal(to):
		return v.Retain()
	case !to.IsDist():
		return c.unshard(v, to)
	case !from.IsDist() || from.NDim() == 0:
		arrived = v.Replicate(to.Mesh)
		if job.Checked && !from.IsDist() {
			call := c.call("")
			arrived.NameConversion(call.Op, placedArgument(call.Op), call.File, call.Line)
		}
	case from.Mesh.Equal(to.Mesh):
		return c.moveOnMesh(v, to)
	default:
		reduced := c.moveOnMesh(v, from.On(from.Mesh, from.Placements.Reduced()))
		defer reduced.Release()
		summed := to.On(to.Mesh, to.Placements.Reduced())
		arrived = c.exchange(SendRecv, summed, []Piece{allOf(reduced)}, tensor.Scalar{})
		if arrived.absent != nil {
			arrived.inherit(reduced)
		}
	}
	defer arrived.Release()
	moved := c.moveOnMesh(arrived, to)
	if to.NDim() == 0 && to.IsPartial() {
		moved.keepSum(arrived)
	}
	return moved
}

func placedArgument(op string) string {
	if op == "shard_tensor" {
		return "data"
	}
	return "x"
}

func (c *Context) moveOnMesh(v *Value, to *Spec) *Value {
	at, r := v.setOut(to)
	return c.follow(r, at, to, v.keepSum)
}

// setOut returns v or its kept sum, which the caller holds, and the route from there.
func (v *Value) setOut(to *Spec) (*Value, *route) {
	r := routeBetween(v.Spec, to)
	if r.sums == 0 {
		return v.Retain(), r
	}
	at := v.reducedSoFar()
	if at != v {
		r = routeBetween(at.Spec, to)
	}
	return at, r
}

// follow takes over the hold on at, and shows reduced the value after the route's last reduction.
func (c *Context) follow(r *route, at *Value, to *Spec, reduced func(*Value)) *Value {
	defer func() { at.Release() }()
	for i := range r.hops {
		next := c.take(&r.hops[i], at)
		at.Release()
		at = next
		if i == r.sums-1 {
			reduced(at)
		}
	}
	if at.Spec.Mesh.Key() != to.Mesh.Key() {
		if at.absent != nil {
			return at.absentView(to)
		}
		defer c.leave(c.enter(at.device))
		return build(&c.Stream, to, func(position int, _ Box) tensor.Dense { return at.shards[position] }).inherit(at)
	}
	return at.Retain()
}
