package fused

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/weight"
	"github.com/meshcast/meshcast/tensor"
)

// A fused layer sees each weight in groups that are never cut: a key head with its query heads, or some hidden units.
// So ranks get whole heads, however the user's shards fell. If those fell between groups, the result is only a view.

// Group makes two axes of one of a weight's: the groups, and what each has. It first takes the rows, if any are listed.
// The groups are sharded on the mesh dims in cuts.
var Group = &autograd.Op{
	Name: "group_weight",
	Params: []bridge.Param{
		required("weight"), attribute("rows", bridge.KindInts),
		attribute("axis", bridge.KindInt), attribute("groups", bridge.KindInt),
		{Name: "mesh", Kind: bridge.KindMesh, Nullable: true}, attribute("cuts", bridge.KindInts),
	},
	Define: func(d *autograd.Def) {
		rows, axis, groups, cuts := d.Attr("rows").Ints(), d.Int("axis"), d.Int("groups"), d.Attr("cuts").Ints()
		mesh, _ := d.Attr("mesh").Object.(*dist.Mesh)
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			t := takeRows(c, c.Tensor(0), rows)
			shape := t.Spec().Shape
			t = op.Reshape(c, t, slices.Insert(shape.With(axis, shape[axis]/groups), axis, groups))
			if mesh != nil {
				placements := make(dist.Placements, mesh.NDim())
				for _, dim := range cuts {
					placements[dim] = dist.Shard(axis)
				}
				t = op.Reshard(c, t, mesh, placements)
			}
			if t.Spec().DType == tensor.Uint8 {
				t = c.Apply(nil, compact, []bridge.Arg{{Object: t}})[0]
			}
			return t
		})
	},
}

func takeRows(c *autograd.Call, t *autograd.Tensor, rows []int) *autograd.Tensor {
	isRun := true
	for i, row := range rows {
		isRun = isRun && row == rows[0]+i
	}
	switch {
	case !isRun:
		return op.Take(c, t, Ints(c.Scope, rows, len(rows)), op.WithAxis(0))
	case len(rows) == 0 || len(rows) == t.Spec().Shape[0]:
		return t
	default:
		return op.Narrow(c, t, 0, rows[0], len(rows))
	}
}

// Ints returns a tensor of the host's integers.
func Ints(s *autograd.Scope, ints []int, shape ...int) *autograd.Tensor {
	var host tensor.Stream
	defer host.Close()
	return s.Constant(tensor.FromSlice(&host, ints, shape))
}

// compact copies the shards that are not contiguous, as blocks must be.
var compact = &autograd.Op{
	Name: "compact", Params: []bridge.Param{required("x")},
	Define: func(d *autograd.Def) {
		labels := autograd.Sequence(d.In(0).NDim())
		d.Out(d.In(0).DType, d.In(0).Shape)
		d.Labels([][]int{labels}, labels)
		form.Portable(d, func(l *dist.Local) { l.Out[0] = l.Contiguous(l.In[0]) })
	},
}

// ungrouped returns a shape whose groups lie along an axis with those joined again.
func ungrouped(shape tensor.Shape, axis int) tensor.Shape {
	return slices.Delete(shape.With(axis+1, shape[axis]*shape[axis+1]), axis, axis+1)
}

// term returns a weight whose rows are in groups, with the bias that is the next operand.
func term(l *dist.Local, operand int) weight.Term {
	return weight.Term{Weight: l.Reshape(l.In[operand], ungrouped(l.In[operand].Shape(), 0)), Bias: l.In[operand+1]}
}

// asRows returns a matrix of the stream's tokens.
func asRows(l *dist.Local) tensor.Dense { return l.Reshape(l.In[0], ungrouped(l.In[0].Shape(), 0)) }

// finish makes the first result from some rows and a weight whose columns are in groups.
func finish(l *dist.Local, rows tensor.Dense, operand int) {
	last := weight.Term{Weight: l.Reshape(l.In[operand], ungrouped(l.In[operand].Shape(), 1))}
	l.Out[0] = l.Reshape(weight.Products(l.Stream, rows, last)[0], l.In[0].Shape())
}

// termForm is the stream's product with a term, in primitives.
func termForm(l form.Local, operand int, dtype tensor.DType) *prim.Node {
	rows, w := l.Node(0).Reshape(ungrouped(l.In[0].Shape(), 0)...), l.Node(operand)
	return weight.ProductForm(rows, w.Reshape(ungrouped(w.Shape, 0)...), l.Node(operand+1), prim.DType(dtype))
}

// finishForm is finish in primitives.
func finishForm(l form.Local, rows *prim.Node, operand int, dtype tensor.DType) *prim.Node {
	w := l.Node(operand)
	return weight.ProductForm(rows, w.Reshape(ungrouped(w.Shape, 1)...), nil, prim.DType(dtype)).
		Reshape(l.In[0].Shape()...)
}

// costsProducts states the work and the FLOPs of weights that each have the stream's width,
// and some hidden units between them.
func costsProducts(d *autograd.Def, units int) {
	rows, weights := d.In(0).Shape[:2].Size(), units*d.In(0).Shape[2]
	d.Work(rows*weights/16 + weights)
	tape.SetFLOPs(d, 2*float64(rows)*float64(weights))
}
