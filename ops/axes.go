package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// These ops add, remove, reorder or reverse axes.

func init() {
	register(&record{
		Name: "permute_dims", Go: "PermuteDims", Python: inMain, View: true,
		Doc:    "Returns x with its axes in the given order.",
		Params: params{xParam, param("axes", bridge.KindInts)}, Samples: samples{{reals(2, 5, 7), []int{2, 0, 1}}},
		Define: func(d *def) {
			axes := d.Axes("axes", d.In(0).NDim())
			if len(axes) != d.In(0).NDim() {
				fault.Raise(fault.Value, "axes must name every axis of x, which has shape %v, got %v",
					d.In(0).Shape, d.Attr("axes"))
			}
			definePermute(d, axes)
		},
	})
	register(&record{
		Name: "matrix_transpose", Go: "T", Python: inMain, View: true,
		Doc:    "Returns x with its last two axes exchanged.",
		Params: params{xParam}, Samples: samples{{reals(2, 5, 7)}},
		Define: func(d *def) {
			requireDims(d, 0, 2)
			defineSwap(d, d.In(0).NDim()-2, d.In(0).NDim()-1)
		},
	})
	register(&record{
		Name: "swapaxes", Go: "SwapAxes", Python: mainAndMethod, View: true, Doc: "Returns x with two axes exchanged.",
		Params:  params{xParam, param("axis1", bridge.KindInt), param("axis2", bridge.KindInt)},
		Samples: samples{{reals(5, 2, 3), 0, -1}},
		Define:  func(d *def) { defineSwap(d, d.Axis("axis1", d.In(0).NDim()), d.Axis("axis2", d.In(0).NDim())) },
	})
	register(&record{
		Name: "moveaxis", Go: "MoveAxis", Python: inMain, View: true,
		Doc:     "Returns x with the source axes at their destinations, and the others in their old order.",
		Params:  params{xParam, param("source", bridge.KindInts), param("destination", bridge.KindInts)},
		Samples: samples{{reals(5, 2, 3), []int{0, -1}, []int{1, 0}}}, Define: defineMoveAxis,
	})
	register(&record{
		Name: "expand_dims", Go: "ExpandDims", Python: inMain, View: true,
		Doc:     "Returns x with a new axis of length 1 at each given position of the result.",
		Params:  params{xParam, param("axis", bridge.KindInts).Or(0)},
		Samples: samples{{reals(5, 2), []int{0, -2}}}, Define: defineExpandDims,
	})
	register(&record{
		Name: "squeeze", Go: "Squeeze", Python: mainAndMethod, View: true,
		Doc:    "Returns x without the given axes of length 1, or without all of them.",
		Params: params{xParam, axesParam}, Samples: samples{{reals(5, 1, 2)}, {reals(1, 5, 1), 0}},
		Define: defineSqueeze,
	})
	register(&record{
		Name: "flip", Go: "Flip", Python: mainAndMethod, View: true,
		Doc:    "Returns x reversed along the given axes, or along all of them.",
		Params: params{xParam, axesParam}, Samples: samples{{reals(5, 2)}, {reals(2, 7), -1}},
		Define: func(d *def) {
			reversed := map[int]span{}
			for _, axis := range d.Axes("axis", d.In(0).NDim()) {
				reversed[axis] = resolveSlice(between(nil, nil, -1), d.In(0).Shape[axis])
			}
			defineSpans(d, reversed)
		},
	})
	register(&record{
		Name: "broadcast_arrays", Go: "BroadcastArrays", Results: autograd.ListResult, View: true,
		Doc:     "Returns each tensor repeated to the shape that they broadcast to.",
		Params:  params{arraysParam},
		Samples: samples{{[]any{reals(5, 1), reals(2)}}}, Define: defineBroadcastArrays,
	})
}

func definePermute(d *def, axes []int) {
	x := d.In(0)
	shape, inverse := make(tensor.Shape, len(axes)), make([]int, len(axes))
	for i, axis := range axes {
		shape[i], inverse[axis] = x.Shape[axis], i
	}
	d.Out(x.DType, shape)
	d.Labels([][]int{sequence(len(axes))}, axes)
	d.Linear(0)
	form.Portable(d, func(l *local) { l.Out[0] = l.In[0].Permute(axes) })
	d.Grad(0, 0, func(c *call) *handle { return op.PermuteDims(c, c.Grad, inverse) })
}

func defineSwap(d *def, a, b int) {
	axes := sequence(d.In(0).NDim())
	axes[a], axes[b] = b, a
	definePermute(d, axes)
}

func defineMoveAxis(d *def) {
	n := d.In(0).NDim()
	source, destination := d.Axes("source", n), d.Axes("destination", n)
	if len(source) != len(destination) {
		fault.Raise(fault.Value, "source and destination must name as many axes, got %v and %v",
			d.Attr("source"), d.Attr("destination"))
	}
	axes := slices.DeleteFunc(sequence(n), func(axis int) bool { return slices.Contains(source, axis) })
	for to := range n {
		if i := slices.Index(destination, to); i >= 0 {
			axes = slices.Insert(axes, to, source[i])
		}
	}
	definePermute(d, axes)
}

func defineExpandDims(d *def) {
	x := d.In(0)
	added := d.Axes("axis", x.NDim()+len(d.Attr("axis").Ints()))
	slices.Sort(added)
	shape, labels := slices.Clone(x.Shape), sequence(x.NDim())
	for _, axis := range added {
		shape, labels = slices.Insert(shape, axis, 1), slices.Insert(labels, axis, dist.Whole)
	}
	d.Out(x.DType, shape)
	d.Labels([][]int{sequence(x.NDim())}, labels)
	d.Linear(0)
	form.Portable(d, func(l *local) { l.Out[0] = l.Reshape(l.In[0], l.OutBox(0).Shape()) })
	d.Grad(0, 0, func(c *call) *handle { return op.Squeeze(c, c.Grad, op.WithAxes(added)) })
}

func defineSqueeze(d *def) {
	x := d.In(0)
	named, terms := d.Axes("axis", x.NDim()), make([]term, x.NDim())
	for axis, n := range x.Shape {
		terms[axis] = term{kind: sliceTerm, span: wholeSpan(n)}
		switch {
		case !slices.Contains(named, axis):
		case n == 1:
			terms[axis].kind = integerTerm
		case !d.Attr("axis").IsNone():
			fault.Raise(fault.Value, "axis %d must have length 1, but x has shape %v", axis, x.Shape)
		}
	}
	defineSliceRead(d, newSelection(x.Shape, terms), nil)
	d.Grad(0, 0, func(c *call) *handle { return op.Reshape(c, c.Grad, x.Shape) })
}

func defineBroadcastArrays(d *def) {
	shape := tensor.Shape{}
	for i := range d.Operands() {
		joint, ok := tensor.BroadcastShapes(shape, d.In(i).Shape)
		if !ok {
			fault.Raise(fault.Value, "%s has shape %v, which does not broadcast with the shape of those before it, %v",
				d.Label(i), d.In(i).Shape, shape)
		}
		shape = joint
	}
	d.ExpandAll(func(c *call) []*handle {
		all := c.Inputs()
		for i, t := range all {
			all[i] = op.BroadcastTo(c, t, shape)
		}
		return all
	})
}
