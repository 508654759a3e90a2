package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "take", Go: "Take", Python: mainAndMethod, Effects: checksIndices,
		Doc:     "Returns the slices of x at the given indices along an axis, or its elements in row-major order if that is None.",
		Params:  params{xParam, tensorParam("indices"), param("axis", bridge.KindInt).Or(nil)},
		Samples: samples{{reals(5, 2), indices(5, 3), 0}, {reals(3, 2), indices(6, 4)}}, Define: defineTake,
	})
	register(&record{
		Name: "take_along_axis", Go: "TakeAlongAxis", Python: inMain, Effects: checksIndices,
		Doc:     "Returns for each position of indices the element of x with that index along an axis. The other axes broadcast.",
		Params:  params{xParam, tensorParam("indices"), lastAxisParam},
		Samples: samples{{reals(5, 3), indices(3, 5, 2)}, {reals(5, 1), indices(5, 2, 3), 0}},
		Define:  defineTakeAlongAxis,
	})
	register(&record{
		Name: "true_positions", Results: -1, Doc: "Returns, for each axis of a mask, the indices of its true elements.",
		Effects: findsItsShape,
		Params:  params{xParam}, Samples: samples{{flags(5, 2)}},
		Define: func(d *def) {
			requireDType(d, 0, func(dtype tensor.DType) bool { return dtype == tensor.Bool }, "the bool")
			requireDims(d, 0, 1)
			d.Kernel(func(l *local) { l.Out = appendTruePositions(l, l.Out, l.In[0]) })
			form.SetUnplanned(d, truePositionsForm)
		},
	})
}

func appendTruePositions(l *local, vectors []tensor.Dense, mask tensor.Dense) []tensor.Dense {
	flags, count := tensor.Data[bool](l.Contiguous(mask)), 0
	for _, set := range interruptibly(l.Stream, flags) {
		if set {
			count++
		}
	}
	flat := tensor.Data[int64](l.New(tensor.Int64, tensor.Shape{count}))[:0:count]
	for i, set := range interruptibly(l.Stream, flags) {
		if set {
			flat = append(flat, int64(i))
		}
	}
	for axis, n := range mask.Shape() {
		vector, inner := l.New(tensor.Int64, tensor.Shape{len(flat)}), int64(mask.Shape()[axis+1:].Size())
		positions := tensor.Data[int64](vector)
		for i, at := range interruptibly(l.Stream, flat) {
			positions[i] = at / inner % int64(n)
		}
		vectors = append(vectors, vector)
	}
	return vectors
}

func defineTake(d *def) {
	if d.Attr("axis").IsNone() {
		requireInteger(d, 1)
		d.Expand(func(c *call) *handle { return op.GetItem(c, op.Flatten(c, c.Tensor(0)), []any{c.In(1)}) })
		return
	}
	axis := d.Axis("axis", d.In(0).NDim())
	requireInteger(d, 1)
	d.Expand(func(c *call) *handle { return op.GetItem(c, c.Tensor(0), along(axis, c.In(1))) })
}

func defineTakeAlongAxis(d *def) {
	x, given := d.In(0), d.In(1)
	axis := d.Axis("axis", x.NDim())
	requireInteger(d, 1)
	shape, ok := tensor.BroadcastShapes(x.Shape.With(axis, 1), given.Shape)
	if !ok || given.NDim() != x.NDim() {
		fault.Raise(fault.Value,
			"indices has shape %v, which must broadcast with the shape of x, %v, on every axis but %d",
			given.Shape, x.Shape, axis)
	}
	others := slices.Delete(sequence(x.NDim()), axis, axis+1)
	d.Expand(func(c *call) *handle {
		wide := op.BroadcastTo(c, c.Tensor(0), shape.With(axis, x.Shape[axis]))
		return op.Gather(c, wide, along(axis, c.In(1)), others, shape)
	})
}

// lowered is an advanced index in the form that gather and scatter take.
type lowered struct {
	index []any
	axes  []int
	shape tensor.Shape
}

// lowerIndex turns masks into arrays, and places the arrays' axes as NumPy does:
// where the arrays are if they stand together, and otherwise first.
func lowerIndex(c *call, terms []term) lowered {
	x := c.Tensor(0).Spec()
	l := lowered{index: make([]any, x.NDim()), axes: []int{}}
	block := resolveArrays(c, terms, l.index)
	isArray := func(t term) bool { return t.kind >= integerTerm }
	first := slices.IndexFunc(terms, isArray)
	for i := first + 1; i < len(terms); i++ {
		if isArray(terms[i]) && !isArray(terms[i-1]) {
			first = 0
		}
	}
	// An array that ends at this axis of the result.
	ends := make([]int, x.NDim())
	blockEnd := 0
	for i, t := range terms {
		if i == first {
			l.shape = append(l.shape, block...)
			blockEnd = len(l.shape)
		}
		if t.kind == sliceTerm || t.kind == newAxisTerm {
			l.shape = append(l.shape, t.count)
		}
		switch {
		case t.kind != sliceTerm:
		case needsPositions(x, t):
			positions := op.Arange(c, t.start, op.WithStop(t.start+t.count*t.step), op.WithStep(t.step))
			l.index[t.axis], ends[t.axis] = positions, len(l.shape)
		default:
			l.index[t.axis] = t.slice()
			l.axes = append(l.axes, len(l.shape)-1)
		}
	}
	for axis, entry := range l.index {
		array, ok := entry.(*handle)
		if ends[axis] == 0 {
			ends[axis] = blockEnd
		}
		if after := len(l.shape) - ends[axis]; ok && after > 0 {
			l.index[axis] = op.Reshape(c, array,
				slices.Concat(array.Spec().Shape, slices.Repeat(tensor.Shape{1}, after)))
		}
	}
	return l
}

// resolveArrays sets the entries of index that are integers or arrays, and returns the shape that they broadcast to.
func resolveArrays(c *call, terms []term, index []any) tensor.Shape {
	block := tensor.Shape{}
	include := func(shape tensor.Shape) {
		joint, ok := tensor.BroadcastShapes(block, shape)
		if !ok {
			fault.Raise(fault.Index, "the arrays in index must broadcast together, got shapes %v and %v", block, shape)
		}
		block = joint
	}
	for _, t := range terms {
		switch t.kind {
		case integerTerm:
			index[t.axis] = c.In(t.operand)
		case arrayTerm:
			index[t.axis] = c.In(t.operand)
			include(c.Tensor(t.operand).Spec().Shape)
		case boolTerm:
			include(tensor.Shape{t.count})
		case maskTerm:
			mask := c.Tensor(t.operand)
			if mask.Spec().NDim() == 0 {
				include(tensor.Shape{c.Item("", mask).Int()})
				continue
			}
			for i, positions := range op.TruePositions(c, mask) {
				index[t.axis+i] = positions
				include(positions.Spec().Shape)
			}
		default:
		}
	}
	return block
}
