package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "reshape", Go: "Reshape", Python: inMain, View: true,
		Doc:     "Returns the elements of x in a new shape, in which one length may be -1.",
		Gathers: "when the shards do not line up with any axis of the new shape",
		Params:  params{xParam, shapeParam}, Define: func(d *def) { defineReshape(d, resolveShape(d)) },
		Samples: samples{{reals(5, 2), []int{-1}}, {reals(6, 2), []int{3, 1, 4}}, {reals(2, 6), []int{2, 2, 3}}, {reals(0, 2), []int{2, 0}}},
	})
	register(&record{
		Name: "permute_dims", Go: "PermuteDims", Python: inMain, View: true,
		Doc:    "Returns x with its axes in the given order.",
		Params: params{xParam, param("axes", bridge.KindInts)}, Samples: samples{{reals(2, 5, 7), []int{2, 0, 1}}},
		Define: func(d *def) {
			axes := d.Axes("axes", d.In(0).NDim())
			if len(axes) != d.In(0).NDim() {
				fault.Raise(fault.Value, "axes must name every axis of x, which has shape %v, got %v", d.In(0).Shape, d.Attr("axes"))
			}
			definePermute(d, axes)
		},
	})
	register(&record{
		Name: "matrix_transpose", Go: "T", Python: inMain, View: true, Doc: "Returns x with its last two axes exchanged.",
		Params: params{xParam}, Samples: samples{{reals(2, 5, 7)}},
		Define: func(d *def) {
			requireDims(d, 0, 2)
			axes := sequence(d.In(0).NDim())
			slices.Reverse(axes[len(axes)-2:])
			definePermute(d, axes)
		},
	})
	register(&record{
		Name: "concat", Go: "Concat", Python: inMain, Doc: "Joins tensors along an axis, or end to end if it is None.",
		Gathers: "when the axis is sharded and no other can be",
		Params:  params{param("arrays", bridge.KindTensorList), {Name: "axis", Kind: bridge.KindInt, Nullable: true, Optional: true, Default: bridge.Pack(0)}},
		Samples: samples{{[]any{reals(5, 2), reals(0, 2), reals(2, 2)}}, {[]any{reals(2, 1), reals(2, 5)}, -1}, {[]any{reals(2, 2), reals(5)}, nil}},
		Define:  defineConcat,
	})
	register(&record{
		Name: "narrow", View: true, Doc: "Returns length elements of x along an axis, from start.",
		Params:  params{xParam, param("axis", bridge.KindInt), param("start", bridge.KindInt), param("length", bridge.KindInt)},
		Samples: samples{{reals(7, 2), 0, 1, 5}}, Define: defineNarrow,
	})
}

// resolveShape reads the shape attribute and fills in a length of -1.
func resolveShape(d *def) tensor.Shape {
	x, shape := d.In(0), tensor.Shape(d.Attr("shape").Ints())
	free := slices.Index(shape, -1)
	if free >= 0 {
		shape[free] = 1
	}
	shape.Check("shape")
	if free >= 0 && shape.Size() > 0 {
		shape[free] = x.Shape.Size() / shape.Size()
	} else if free >= 0 {
		fault.Raise(fault.Value, "shape %v is ambiguous, because it has both -1 and 0", d.Attr("shape"))
	}
	if shape.Size() != x.Shape.Size() {
		fault.Raise(fault.Value, "shape %v does not hold the %d elements of x, which has shape %v", d.Attr("shape"), x.Shape.Size(), x.Shape)
	}
	return shape
}

func defineReshape(d *def, shape tensor.Shape) {
	x := d.In(0)
	d.Out(x.DType, shape)
	d.Linear(0)
	// An axis can stay cut as a new one that has as many elements before it.
	for from := range x.Shape {
		for to := range shape {
			if d.Mesh != nil && x.Shape[:from].Size() == shape[:to].Size() {
				d.Rule.Signatures = append(d.Rule.Signatures, dist.Signature{In: dist.Placements{dist.Shard(from)}, Out: dist.Placements{dist.Shard(to)}})
			}
		}
	}
	d.Rule.Legal = func(in, out []*dist.Spec) bool {
		return slices.EqualFunc(in[0].Boxes(), out[0].Boxes(), func(a, b dist.Box) bool {
			return slices.Equal(flatPattern(x.Shape, a), flatPattern(shape, b))
		})
	}
	d.Kernel(func(l *local) { l.Out[0] = l.Reshape(l.In[0], l.OutBox(0).Shape()) })
	d.Grad(0, 0, func(c *call) *handle { return c.Op("reshape", c.Grad, x.Shape) })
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

func definePermute(d *def, axes []int) {
	x := d.In(0)
	shape, inverse := make(tensor.Shape, len(axes)), make([]int, len(axes))
	for i, axis := range axes {
		shape[i], inverse[axis] = x.Shape[axis], i
	}
	d.Out(x.DType, shape)
	d.Labels([][]int{sequence(len(axes))}, axes)
	d.Linear(0)
	d.Kernel(func(l *local) { l.Out[0] = l.In[0].Permute(axes) })
	d.Grad(0, 0, func(c *call) *handle { return c.Op("permute_dims", c.Grad, inverse) })
}

func defineConcat(d *def) {
	all := sequence(d.Operands())
	if len(all) == 0 {
		fault.Raise(fault.Value, "arrays must not be empty")
	}
	if d.Attr("axis").IsNone() {
		d.Expand(func(c *call) *handle {
			flat := c.Inputs()
			for i, t := range flat {
				flat[i] = c.Op("reshape", t, t.Spec().Shape.Size())
			}
			return c.Op("concat", flat)
		})
		return
	}
	requireDims(d, 0, 1)
	first, dtype := d.In(0), d.Promote(all...)
	axis, total := d.Axis("axis", first.NDim()), 0
	for _, i := range all {
		in, start := d.In(i), total
		if in.NDim() != first.NDim() || !in.Shape.With(axis, 0).Equal(first.Shape.With(axis, 0)) {
			fault.Raise(fault.Value, "%s has shape %v and %s has shape %v, which may differ on axis %d only", d.Label(0), first.Shape, d.Label(i), in.Shape, axis)
		}
		total = min(total+in.Shape[axis], tensor.MaxElements+1)
		d.Grad(i, 0, func(c *call) *handle { return c.Op("narrow", c.Grad, axis, start, in.Shape[axis]) })
	}
	labels := labelsExcept(first.NDim(), axis)
	d.ComputeIn(dtype, all...)
	d.Out(dtype, first.Shape.With(axis, total))
	d.Labels(slices.Repeat([][]int{labels}, len(all)), labels)
	d.Linear(all...)
	d.Kernel(func(l *local) {
		out, start := l.NewOut(0), 0
		for _, in := range l.In {
			l.Copy(out.Slice(axis, start, in.Shape()[axis], 1), in)
			start += in.Shape()[axis]
		}
	})
}

func defineNarrow(d *def) {
	x := d.In(0)
	axis, start, length := d.Axis("axis", x.NDim()), d.Int("start"), d.Int("length")
	if start < 0 || length < 0 || length > x.Shape[axis]-start {
		fault.Raise(fault.Index, "start %d and length %d are out of range for axis %d of shape %v", start, length, axis, x.Shape)
	}
	labels := labelsExcept(x.NDim(), axis)
	d.Out(x.DType, x.Shape.With(axis, length))
	d.Labels([][]int{labels}, labels)
	d.Linear(0)
	d.Kernel(func(l *local) { l.Out[0] = l.In[0].Slice(axis, start, length, 1) })
	d.Grad(0, 0, func(c *call) *handle {
		zeros := func(n int) *autograd.Tensor { return c.Uniform(dist.DenseSpec(x.DType, x.Shape.With(axis, n)), 0) }
		return c.Op("concat", []*handle{zeros(start), c.Grad, zeros(x.Shape[axis] - start - length)}, axis)
	})
}
