package autograd

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// These are the ops that backward itself needs. Their gradient is the identity,
// because backward fits every gradient to its operand's shape, dtype and layout.

var (
	inputParam      = bridge.Param{Name: "x"}
	meshParam       = bridge.Param{Name: "mesh", Kind: bridge.KindMesh}
	placementsParam = bridge.Param{Name: "placements", Kind: bridge.KindPlacements}
	shapeParam      = bridge.Param{Name: "shape", Kind: bridge.KindInts}
)

// Identity is the gradient formula of an op that only broadcasts, casts or moves its operand.
func Identity(c *Call) *Tensor { return c.Grad }

func init() {
	Register(&Op{
		Name: "reshard", Python: []string{"dist"},
		Doc:    "Returns x with another layout, on its own mesh or another. A dense x is accepted.",
		Params: []bridge.Param{inputParam, meshParam, placementsParam},
		Define: func(d *Def) {
			mesh := d.Attr("mesh").Object.(*dist.Mesh)
			d.Move(d.In(0).On(mesh, d.Attr("placements").Placements(mesh, d.In(0).Shape)))
			d.Grad(0, 0, Identity)
		},
	})
	Register(&Op{
		Name: "unshard_dtensor", Python: []string{"dist"}, Go: "Unshard",
		Doc: "Returns the global value of x as a dense tensor.", Gathers: "always",
		Params: []bridge.Param{inputParam}, Samples: [][]any{{Sample{Shape: tensor.Shape{5, 2}}}},
		Define: func(d *Def) {
			d.Move(d.In(0).On(nil, nil))
			d.Grad(0, 0, Identity)
		},
	})
	Register(&Op{
		Name: "broadcast_to", Python: []string{"mc"}, Go: "BroadcastTo", View: true,
		Doc:    "Returns x repeated to the given shape.",
		Params: []bridge.Param{inputParam, shapeParam}, Define: defineBroadcast,
		Samples: [][]any{{Sample{Shape: tensor.Shape{5, 1}}, []int{2, 5, 7}}},
	})
	Register(&Op{
		Name: "sum_to", Doc: "Sums x over the axes that broadcasting the given shape would make.",
		Params: []bridge.Param{inputParam, shapeParam}, Define: defineSumTo,
		Samples: [][]any{{Sample{Shape: tensor.Shape{2, 5, 7}}, []int{5, 1}}},
	})
	Register(&Op{
		Name: "cast_gradient", Doc: "Casts between float dtypes, and lets a pending sum stay pending.",
		Params:  []bridge.Param{inputParam, {Name: "dtype", Kind: bridge.KindDType}},
		Define:  defineCastGradient,
		Samples: [][]any{{Sample{Shape: tensor.Shape{5, 2}}, tensor.Float64}},
	})
	Register(&Op{
		Name: "add_gradients", Doc: "Adds two gradients of one shape, in float32 at least.",
		Params: []bridge.Param{inputParam, {Name: "y"}}, Define: defineAddGradients,
		Samples: [][]any{{Sample{Shape: tensor.Shape{5, 2}}, Sample{Shape: tensor.Shape{5, 2}}}},
	})
}

// BroadcastLabels labels the axes of shape with those of full, apart from the ones that are repeated.
func BroadcastLabels(shape, full tensor.Shape) []int {
	labels := Sequence(len(full))[len(full)-len(shape):]
	for axis, label := range labels {
		if shape[axis] != full[label] {
			labels[axis] = dist.Whole
		}
	}
	return labels
}

// BroadcastsTo reports whether shape can be repeated to give full.
func BroadcastsTo(shape, full tensor.Shape) bool {
	result, ok := tensor.BroadcastShapes(shape, full)
	return ok && result.Equal(full)
}

func defineBroadcast(d *Def) {
	x, shape := d.In(0), d.Shape("shape")
	if !BroadcastsTo(x.Shape, shape) {
		fault.Raise(fault.Value, "x has shape %v, which does not broadcast to shape %v", x.Shape, shape)
	}
	d.Out(x.DType, shape)
	d.Labels([][]int{BroadcastLabels(x.Shape, shape)}, Sequence(len(shape)))
	d.Linear(0)
	d.Kernel(func(l *dist.Local) { l.Out[0] = l.In[0].Broadcast(l.OutBox(0).Shape()) })
	d.work.Form, d.wideAddends = d.work.Kernel, true
	d.Grad(0, 0, Identity)
}

func defineSumTo(d *Def) {
	x, shape := d.In(0), d.Shape("shape")
	if !BroadcastsTo(shape, x.Shape) {
		fault.Raise(fault.Value, "shape %v does not broadcast to the shape of x, %v", shape, x.Shape)
	}
	labels := BroadcastLabels(shape, x.Shape)
	axes := Sequence(x.NDim() - len(shape))
	for axis, label := range labels {
		if label == dist.Whole {
			axes = append(axes, x.NDim()-len(shape)+axis)
		}
	}
	d.Out(x.DType, shape)
	d.Labels([][]int{Sequence(x.NDim())}, labels)
	d.Linear(0)
	d.DeferrableKernel(func(l *dist.Local) {
		box := l.OutBox(0)
		l.Out[0] = l.Reshape(l.Reduce(tensor.Sum, l.In[0], axes, box.DType()), box.Shape())
	})
	d.work.Form, d.wideAddends = d.work.Kernel, true
	d.Grad(0, 0, Identity)
}

// DefineCast describes an op that casts its only operand.
func DefineCast(d *Def, dtype tensor.DType) {
	x := d.In(0)
	d.Out(dtype, x.Shape)
	d.Labels([][]int{Sequence(x.NDim())}, Sequence(x.NDim()))
	d.DeferrableKernel(func(l *dist.Local) { l.Out[0] = l.Convert(l.OutBox(0).Geometry, l.In[0]) })
	d.work.Form, d.flops = d.work.Kernel, 0
	d.Grad(0, 0, Identity)
}

func defineCastGradient(d *Def) {
	DefineCast(d, d.DType("dtype", 0))
	d.Linear(0)
	d.DeferrableKernel(func(l *dist.Local) { l.Out[0] = l.Cast(l.In[0], l.OutBox(0).DType()) })
	d.work.Form, d.wideAddends = d.work.Kernel, true
}

func defineAddGradients(d *Def) {
	x, y := d.In(0), d.In(1)
	if x.DType.Compute() != y.DType.Compute() || !x.Shape.Equal(y.Shape) {
		fault.Raise(fault.Value, "x is %v but y is %v", x, y)
	}
	axes := Sequence(x.NDim())
	d.Out(x.DType.Compute(), x.Shape)
	d.Labels([][]int{axes, axes}, axes)
	d.Linear(0, 1)
	add := tensor.Sum.Pairwise(x.DType)
	d.DeferrableKernel(func(l *dist.Local) { l.MapOut(add, l.In...) })
	d.work.Form, d.wideAddends = d.work.Kernel, true
	d.Grad(0, 0, Identity)
	d.Grad(1, 0, Identity)
}

// fit gives a gradient the shape and dtype of its operand.
func (s *Scope) fit(g *Tensor, operand *dist.Spec) *Tensor {
	if shape := g.Spec().Shape; BroadcastsTo(operand.Shape, shape) && !shape.Equal(operand.Shape) {
		g = s.run(sumToOp, g, operand.Shape)
	}
	if g.Spec().DType != operand.DType {
		g = s.run(castGradientOp, g, operand.DType)
	}
	if !g.Spec().Shape.Equal(operand.Shape) {
		g = s.run(broadcastOp, g, operand.Shape)
	}
	return g
}

// MoveLike returns t with the mesh and placements of layout, or t itself if it has them.
func (s *Scope) MoveLike(t *Tensor, layout *dist.Spec) *Tensor {
	switch {
	case t.Spec().SameLayout(layout):
		return t
	case layout.IsDist():
		return s.run(reshardOp, t, layout.Mesh, layout.Placements)
	default:
		return s.run(unshardOp, t)
	}
}
