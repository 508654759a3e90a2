package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// These ops join tensors and take them apart.

var (
	arraysParam    = param("arrays", bridge.KindTensorList)
	firstAxisParam = param("axis", bridge.KindInt).Or(0)
)

// maxParts bounds the tensors that one op makes or joins by itself.
const maxParts = 1 << 20

func init() {
	register(&record{
		Name: "concat", Go: "Concat", Python: inMain, Doc: "Joins tensors along an axis, or end to end if it is None.",
		Params: params{
			arraysParam, {Name: "axis", Kind: bridge.KindInt, Nullable: true, Optional: true, Default: bridge.Pack(0)},
		},
		Samples: samples{
			{[]any{reals(5, 2), reals(0, 2), reals(2, 2)}}, {[]any{reals(2, 1), reals(2, 5)}, -1},
			{[]any{reals(2, 2), reals(5)}, nil},
		},
		Define: defineConcat,
	})
	register(&record{
		Name: "stack", Go: "Stack", Python: inMain, Doc: "Joins tensors of one shape along a new axis.",
		Params:  params{arraysParam, firstAxisParam},
		Samples: samples{{[]any{reals(5, 2), reals(5, 2)}, 1}}, Define: defineStack,
	})
	register(&record{
		Name: "split", Go: "SplitAt", Python: mainAndMethod, Results: autograd.ListResult, View: true,
		Doc:     "Cuts x along an axis before each of the given indices, or into a number of equal parts.",
		Params:  params{xParam, param("indices_or_sections", bridge.KindInts), firstAxisParam},
		Samples: samples{{reals(7, 2), []int{2, 3}}, {reals(2, 6), 2, -1}, {reals(5), []int{3, 1}}},
		Define:  defineSplit,
	})
	register(&record{
		Name: "unstack", Go: "Unstack", Python: inMain, Results: autograd.ListResult, View: true,
		Doc: "Returns the slices of x along an axis.", Gathers: "when the axis is sharded and no other can be",
		Params: params{xParam, firstAxisParam}, Samples: samples{{reals(5, 2), 1}, {reals(3)}}, Define: defineUnstack,
	})
	register(&record{
		Name: "roll", Go: "Roll", Python: inMain,
		Doc:     "Returns x shifted along the given axes, or in row-major order if there are none. What leaves one end enters at the other.",
		Params:  params{xParam, param("shift", bridge.KindInts), axesParam},
		Samples: samples{{reals(7, 2), -2, 0}, {reals(5, 3), []int{1, 4}, []int{0, 1}}, {reals(5, 2), 3}},
		Define:  defineRoll,
	})
}

// stretch is a run of positions along an axis of an operand.
type stretch struct{ operand, start, count int }

func (s stretch) of(l *local, axis int) tensor.Dense {
	return span{s.start, s.count, 1}.of(l.In[s.operand], axis)
}

// defineStretches describes a result that is made of stretches, one after another along an axis.
func defineStretches(d *def, dtype tensor.DType, axis int, stretches []stretch) {
	all, shape, total := sequence(d.Operands()), d.In(0).Shape, 0
	for _, s := range stretches {
		total = min(total+s.count, tensor.MaxElements+1)
	}
	labels := labelsExcept(len(shape), axis)
	d.ComputeIn(dtype, all...)
	d.Out(dtype, shape.With(axis, total))
	d.Labels(slices.Repeat([][]int{labels}, len(all)), labels)
	d.Linear(all...)
	onlyCopies(d)
	onMesh(d, func(d *def) { joinAcross(d, axis, stretches) })
	d.Kernel(func(l *local) {
		out, at := l.NewOut(0), 0
		for _, s := range stretches {
			l.Copy(out.Slice(axis, at, s.count, 1), s.of(l, axis))
			at += s.count
		}
	})
	form.SetOne(d, func(l form.Local) *node {
		parts := make([]*node, len(stretches))
		for i, s := range stretches {
			parts[i] = tensors.Node(l.Stream, s.of(l.Local, axis)).As(prim.DType(l.OutBox(0).DType()))
		}
		return prim.Join(axis, parts...)
	})
}

func requireArrays(d *def) {
	if d.Operands() == 0 {
		fault.Raise(fault.Value, "arrays must not be empty")
	}
}

// concatAfter describes a concat of what prepare makes of each operand.
func concatAfter(d *def, axis int, prepare func(c *call, t *handle) *handle) {
	d.Expand(func(c *call) *handle {
		all := c.Inputs()
		for i, t := range all {
			all[i] = prepare(c, t)
		}
		return op.Concat(c, all, op.WithAxis(axis))
	})
}

func defineConcat(d *def) {
	requireArrays(d)
	if d.Attr("axis").IsNone() {
		concatAfter(d, 0, func(c *call, t *handle) *handle { return op.Flatten(c, t) })
		return
	}
	requireDims(d, 0, 1)
	first, dtype := d.In(0), d.Promote(sequence(d.Operands())...)
	axis, total := d.Axis("axis", first.NDim()), 0
	stretches := make([]stretch, d.Operands())
	for i := range stretches {
		in, start := d.In(i), total
		if in.NDim() != first.NDim() || !in.Shape.With(axis, 0).Equal(first.Shape.With(axis, 0)) {
			fault.Raise(fault.Value, "%s has shape %v and %s has shape %v, which may differ on axis %d only",
				d.Label(0), first.Shape, d.Label(i), in.Shape, axis)
		}
		stretches[i], total = stretch{i, 0, in.Shape[axis]}, total+in.Shape[axis]
		d.Grad(i, 0, func(c *call) *handle { return op.Narrow(c, c.Grad, axis, start, in.Shape[axis]) })
	}
	defineStretches(d, dtype, axis, stretches)
}

func defineStack(d *def) {
	requireArrays(d)
	for i := range d.Operands() {
		if !d.In(i).Shape.Equal(d.In(0).Shape) {
			fault.Raise(fault.Value, "%s has shape %v but %s has shape %v",
				d.Label(0), d.In(0).Shape, d.Label(i), d.In(i).Shape)
		}
	}
	axis := d.Axis("axis", d.In(0).NDim()+1)
	concatAfter(d, axis, func(c *call, t *handle) *handle { return op.ExpandDims(c, t, op.WithAxis(axis)) })
}

// splitSpans returns the parts that split makes of an axis of length n.
func splitSpans(cuts bridge.Arg, n int) (parts []span) {
	count := cuts.Scalar.Int()
	if cuts.IsInt() {
		if count < 1 || count > maxParts || n%count != 0 {
			fault.Raise(fault.Value,
				"indices_or_sections must be a number of parts, at most 2**20, that divides the length %d, got %d; pass indices for unequal parts", n, count)
		}
		for i := range count {
			parts = append(parts, span{i * (n / count), n / count, 1})
		}
		return parts
	}
	start := 0
	for _, stop := range append(cuts.Ints(), n) {
		parts = append(parts, resolveSlice(between(start, stop, nil), n))
		start = stop
	}
	return parts
}

func defineSplit(d *def) {
	x := d.In(0)
	axis := d.Axis("axis", x.NDim())
	parts, total := splitSpans(d.Attr("indices_or_sections"), x.Shape[axis]), 0
	for _, part := range parts {
		total += part.count
	}
	oneByOne := func(c *call, x *handle) (all []*handle) {
		for _, part := range parts {
			all = append(all, op.Narrow(c, x, axis, part.start, part.count))
		}
		return all
	}
	// Indices that go backwards make parts that overlap.
	if total != x.Shape[axis] {
		d.ExpandAll(func(c *call) []*handle { return oneByOne(c, c.Tensor(0)) })
		return
	}
	onMesh(d, whenCut(axis, withOneGradient(axis, oneByOne)))
	for _, part := range parts {
		d.Out(x.DType, x.Shape.With(axis, part.count))
	}
	labels := labelsExcept(x.NDim(), axis)
	d.Labels([][]int{labels}, slices.Repeat([][]int{labels}, len(parts))...)
	d.Linear(0)
	form.Portable(d, func(l *local) {
		for i, part := range parts {
			l.Out[i] = part.of(l.In[0], axis)
		}
	})
	d.Grad(0, 0, func(c *call) *handle { return op.Concat(c, c.Grads, op.WithAxis(axis)) })
}

func defineUnstack(d *def) {
	x := d.In(0)
	axis := d.Axis("axis", x.NDim())
	n, labels := x.Shape[axis], labelsExcept(x.NDim(), axis)
	if n > maxParts {
		fault.Raise(fault.Value, "axis %d must have a length of at most 2**20, but x has shape %v", axis, x.Shape)
	} else if n == 0 {
		d.ExpandAll(func(*call) []*handle { return nil })
		return
	}
	shape := slices.Delete(slices.Clone(x.Shape), axis, axis+1)
	for range n {
		d.Out(x.DType, shape)
	}
	d.Labels([][]int{labels}, slices.Repeat([][]int{slices.Delete(slices.Clone(labels), axis, axis+1)}, n)...)
	d.Linear(0)
	form.Portable(d, func(l *local) {
		for i := range n {
			l.Out[i] = l.Reshape(l.In[0].Slice(axis, i, 1, 1), l.OutBox(i).Shape())
		}
	})
	d.Grad(0, 0, func(c *call) *handle { return op.Stack(c, c.Grads, op.WithAxis(axis)) })
}

func defineRoll(d *def) {
	x, shifts := d.In(0), d.Attr("shift").Ints()
	if d.Attr("axis").IsNone() {
		if len(shifts) != 1 {
			fault.Raise(fault.Value, "shift must be one integer when axis is None, got %v", d.Attr("shift"))
		}
		d.Expand(func(c *call) *handle {
			return op.Reshape(c, op.Roll(c, op.Flatten(c, c.Tensor(0)), shifts, op.WithAxis(0)), x.Shape)
		})
		return
	}
	axes := d.Attr("axis").Ints()
	if len(shifts) == 1 {
		shifts = slices.Repeat(shifts, len(axes))
	} else if len(axes) == 1 {
		axes = slices.Repeat(axes, len(shifts))
	}
	if len(shifts) != len(axes) {
		fault.Raise(fault.Value, "shift must be one integer, or one for each of axis %v, got %v",
			d.Attr("axis"), d.Attr("shift"))
	}
	if len(axes) != 1 || len(d.Attr("axis").Ints()) != 1 {
		d.Expand(func(c *call) *handle {
			rolled := op.AsType(c, c.Tensor(0), x.DType)
			for i, axis := range axes {
				rolled = op.Roll(c, rolled, shifts[i:i+1], op.WithAxis(axis))
			}
			return rolled
		})
		return
	}
	axis := d.Axis("axis", x.NDim())
	n := max(x.Shape[axis], 1)
	shift := (shifts[0]%n + n) % n
	defineStretches(d, x.DType, axis, []stretch{{0, x.Shape[axis] - shift, shift}, {0, 0, x.Shape[axis] - shift}})
	d.Grad(0, 0, func(c *call) *handle { return op.Roll(c, c.Grad, []int{-shift}, op.WithAxis(axis)) })
}
