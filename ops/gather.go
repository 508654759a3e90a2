package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

var (
	lookupParams = params{indexParam, param("axes", bridge.KindInts), shapeParam}
	// scatterVarying is scatter for arrays that vary along the slices' axes, and may be cut there.
	// It is never run in place.
	scatterVarying = step("scatter_varying", append(params{xParam, valueParam}, lookupParams...)...)
)

func init() {
	scatterVarying.Effects, scatterVarying.Define = checksIndices, func(d *def) { defineScatter(d, scatterVarying) }
	register(&record{
		Name: "gather", Params: append(params{xParam}, lookupParams...), Define: defineGather,
		Effects: checksIndices,
		Doc:     "Returns elements of x in the given shape. Each array in index broadcasts to it, and each slice runs along one of its axes.",
		Samples: samples{
			{reals(5, 2, 3), []any{indices(5, 4, 1), bridge.Slice{}, indices(3, 1)}, []int{1}, []int{4, 2}},
		},
	})
	register(&record{
		Name: "scatter", Params: append(params{xParam, valueParam}, lookupParams...),
		Define:  func(d *def) { defineScatter(d, ref.Scatter) },
		Effects: checksIndices,
		Doc:     "Returns x with value in the places that gather would read. Of several writes to one place, the last wins.",
		Samples: samples{{reals(3, 2), reals(5, 2), []any{indices(3, 5, 1)}, []int{1}, []int{5, 2}}},
	})
	register(&record{
		Name: "scatter_sums", Params: append(params{xParam, valueParam}, lookupParams...), Define: defineScatterSums,
		Effects: checksIndices,
		Doc:     "Returns zeros like x, to which value is added in the places that gather would read.",
		Samples: samples{{reals(3, 2), reals(5, 2), []any{indices(3, 5, 1)}, []int{1}, []int{5, 2}}},
	})
}

// lookup says which element of x belongs to each position of a shape.
type lookup struct {
	// A pick without an axis to go to has an array or an integer for its operand.
	selection
	axes  []int
	index func(*call) []any
	// arrays covers the operands of the index, which a gradient reads.
	arrays autograd.Uses
	// scatter is the op that writes, if this is for one.
	scatter *record
}

func newLookup(d *def, firstOperand int) *lookup {
	shape := d.Shape("shape")
	k := &lookup{
		selection: selection{from: d.In(0).Shape, shape: shape},
		axes:      d.Axes("axes", len(shape)), index: savedIndex(d, firstOperand),
	}
	terms, _ := parseIndex(d, firstOperand)
	axes := k.axes
	for _, t := range terms {
		switch {
		case t.kind == ellipsisTerm:
		case t.kind == sliceTerm && len(axes) > 0 && shape[axes[0]] == t.count:
			k.picks = append(k.picks, pick{span: t.span, to: axes[0]})
			axes = axes[1:]
		case (t.kind == integerTerm || t.kind == arrayTerm) && autograd.BroadcastsTo(d.In(t.operand).Shape, shape):
			k.picks, k.arrays = append(k.picks, pick{operand: t.operand, to: -1}), k.arrays|usesIn(t.operand)
		default:
			fault.Raise(fault.Value, "index %v with axes %v does not give shape %v", d.Attr("index"), k.axes, shape)
		}
	}
	return k
}

// labels returns labels for the operands, apart from a value, and for the shape.
// An axis of x that is looked up has a label of its own.
func (k *lookup) labels(d *def) (in [][]int, looked []int) {
	in, looked = make([][]int, d.Operands()), sequence(len(k.shape))
	for axis, p := range k.picks {
		switch {
		case p.to < 0:
			in[0] = append(in[0], len(k.shape)+axis)
		case k.isWhole(axis):
			in[0] = append(in[0], p.to)
		default:
			in[0] = append(in[0], dist.Whole)
			looked[p.to] = dist.Whole
		}
	}
	k.labelArrays(d, in, looked)
	return in, looked
}

func (k *lookup) labelArrays(d *def, in [][]int, looked []int) {
	for _, p := range k.picks {
		if p.to < 0 {
			in[p.operand] = broadcastLabels(d.In(p.operand).Shape, k.shape, looked)
		}
	}
}

func defineGather(d *def) {
	k := newLookup(d, 1)
	d.Out(d.In(0).DType, k.shape)
	// A rank gives zeros for the elements that it lacks, so looking up a sharded axis makes a pending sum.
	d.Labels(k.labels(d))
	d.Linear(0)
	onlyCopies(d)
	d.Kernel(func(l *local) {
		l.Out[0] = l.New(l.In[0].DType(), l.OutBox(0).Shape())
		k.address(l, l.In[0]).read(l, l.In[0], l.Out[0])
	})
	form.SetOne(d, k.gatherForm)
	d.Grad(0, k.arrays, func(c *call) *handle {
		return op.ScatterSums(c, c.Like(0), c.Grad, k.index(c), k.axes, k.shape)
	})
}

func defineScatter(d *def, own *record) {
	k := newLookup(d, 2)
	k.scatter = own
	in, looked := k.labels(d)
	for axis, label := range looked {
		if !slices.Contains(in[0], label) {
			looked[axis] = dist.Whole
		}
	}
	k.labelArrays(d, in, looked)
	if own != scatterVarying {
		if slices.ContainsFunc(slices.Concat(in[2:]...),
			func(label int) bool { return label != dist.Whole && k.shape[label] != 1 }) {
			fault.Raise(fault.Value, "the arrays in index must not vary along axes %v", k.axes)
		}
		// Every rank then checks every index, so that all of them write or none does.
		clear(in[2:])
	}
	in[1] = valueLabels(d, k.shape, looked)
	defineTarget(d)
	d.Labels(in, in[0])
	d.Kernel(func(l *local) {
		value, target := l.Cast(l.In[1], l.In[0].DType()), l.In[0]
		if !l.Writable {
			target = l.Clone(target)
		}
		k.address(l, target).write(l, target, value.Broadcast(k.localShape(l)))
		l.Out[0] = target
	})
	form.SetOne(d, k.scatterForm)
	d.Grad(0, k.arrays, func(c *call) *handle { return k.written(c, c.Grad, 0) })
	d.Grad(1, k.arrays, func(c *call) *handle {
		return op.Where(c, k.lastWrites(c), op.Gather(c, c.Grad, k.index(c), k.axes, k.shape), 0)
	})
}

func (k *lookup) written(c *call, x *handle, value any) *handle {
	return runFused(c, k.scatter, x, value, k.index(c), k.axes, k.shape)[0]
}

// lastWrites marks the writes that no later one replaces, by writing their numbers and reading them back.
func (k *lookup) lastWrites(c *call) *handle {
	like, shape := c.Like(0).Spec(), slices.Clone(k.shape)
	for _, axis := range k.axes {
		shape[axis] = 1
	}
	numbers := op.Reshape(c, op.Arange(c, shape.Size()), shape)
	blank := blankLike(c, like, tensor.Int64, like.Shape)
	written := k.written(c, blank, numbers)
	return op.Equal(c, op.Gather(c, written, k.index(c), k.axes, k.shape), numbers)
}

func defineScatterSums(d *def) {
	requireDType(d, 0, func(dtype tensor.DType) bool { return dtype.IsFloat() || dtype == tensor.Int64 },
		"a floating-point or the int64")
	k, x := newLookup(d, 2), d.In(0)
	if !d.In(1).Shape.Equal(k.shape) {
		fault.Raise(fault.Value, "value must have shape %v, got %v", k.shape, d.In(1).Shape)
	}
	in, looked := k.labels(d)
	in[1] = looked
	d.Out(x.DType, x.Shape)
	d.ComputeIn(x.DType, 1)
	d.Labels(in, in[0])
	d.Linear(1)
	flopsPerElement(d, 1, 1)
	d.Kernel(func(l *local) {
		sums := l.Zeros(x.DType.Compute(), l.In[0].Shape())
		k.address(l, sums).add(l, sums, l.Cast(l.In[1], sums.DType()))
		l.Out[0] = l.Cast(sums, l.OutBox(0).DType())
	})
	form.SetOne(d, k.scatterSumsForm)
	d.Constant(0)
	d.Grad(1, k.arrays, func(c *call) *handle { return op.Gather(c, c.Grad, k.index(c), k.axes, k.shape) })
}

// localShape returns the part of the shape that a rank writes, if only whole axes of x are cut.
func (k *lookup) localShape(l *local) tensor.Shape {
	shape := slices.Clone(k.shape)
	for axis, p := range k.picks {
		if k.isWhole(axis) {
			shape[p.to] = l.In[0].Shape()[axis]
		}
	}
	return shape
}
