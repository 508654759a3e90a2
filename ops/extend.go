package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// These ops make a tensor longer.

func init() {
	register(&record{
		Name: "repeat", Go: "Repeat", Python: inMain, Effects: repeatEffects,
		Doc:     "Repeats each slice of x along an axis, or each element in row-major order if that is None. A tensor of repeats has a count for each.",
		Gathers: "a tensor of repeats",
		Params:  params{xParam, param("repeats", bridge.KindOperand), param("axis", bridge.KindInt).Or(nil)},
		Samples: samples{{reals(5, 2), 3, 0}, {reals(3, 2), 2}, {reals(2, 5), indices(3, 5), 1}}, Define: defineRepeat,
	})
	register(&record{
		Name: "repeat_sources", Doc: "Returns each index of a vector of counts, as many times as its count says.",
		Effects: (autograd.ShapeFromValues | autograd.MayRaise).Always,
		Params:  params{tensorParam("repeats")}, Samples: samples{{indices(3, 5)}},
		Define: func(d *def) {
			requireInteger(d, 0)
			if d.In(0).NDim() != 1 {
				fault.Raise(fault.Value, "repeats must have one dimension, got shape %v", d.In(0).Shape)
			}
			d.Kernel(repeatSources)
			form.SetUnplanned(d, repeatSourcesForm)
		},
	})
	register(&record{
		Name: "tile", Go: "Tile", Python: inMain,
		Doc:     "Returns whole copies of x, as many along each of the last axes as repetitions says.",
		Params:  params{xParam, param("repetitions", bridge.KindInts)},
		Samples: samples{{reals(5, 2), []int{2, 1}}, {reals(3), []int{2, 2}}, {reals(2, 3), 0}}, Define: defineTile,
	})
	register(&record{
		Name: "pad", Go: "Pad", Python: inMain, Effects: padEffects,
		Doc: "Returns x with a border. The width is one number, one pair of before and after, or a pair for each axis. " +
			"The mode is constant, edge, reflect, symmetric or wrap, as in NumPy.",
		Params: params{
			xParam, param("pad_width", bridge.KindIntPairs), param("mode", bridge.KindString).Or("constant"),
			param("constant_values", bridge.KindScalar).Or(0).Keyword(),
		},
		Samples: samples{
			{reals(5, 2), [][]int{{1, 3}, {0, 1}}}, {reals(5), 2, "constant", 1.5},
			{reals(3, 2), [][]int{{4, 1}, {0, 1}}, "reflect"},
		},
		Define: definePad,
	})
}

// repeated returns x with count times the length along an axis. The copies are
// of each slice if the new axis comes after it, and of the whole if it comes before.
func repeated(c *call, x *handle, axis, newAxis, count int) *handle {
	shape := x.Spec().Shape
	copies := op.BroadcastTo(c, op.ExpandDims(c, x, op.WithAxis(newAxis)),
		slices.Insert(slices.Clone(shape), newAxis, count))
	return op.Reshape(c, copies, shape.With(axis, shape[axis]*count))
}

func defineRepeat(d *def) {
	if d.Attr("axis").IsNone() {
		d.Expand(func(c *call) *handle { return op.Repeat(c, op.Flatten(c, c.Tensor(0)), c.In(1), op.WithAxis(0)) })
		return
	}
	x := d.In(0)
	axis := d.Axis("axis", x.NDim())
	requireInteger(d, 1)
	if !autograd.BroadcastsTo(d.In(1).Shape, x.Shape[axis:axis+1]) {
		fault.Raise(fault.Value, "repeats must be one count, or one for each of the %d slices, got shape %v",
			x.Shape[axis], d.In(1).Shape)
	}
	isOneCount := d.In(1).Shape.Size() == 1
	d.Expand(func(c *call) *handle {
		if !isOneCount {
			return op.Take(c, c.Tensor(0), op.RepeatSources(c, op.UnshardDtensor(c, c.Tensor(1))), op.WithAxis(axis))
		}
		count, isScalar := c.In(1).(tensor.Scalar)
		if !isScalar {
			count = c.Item("", c.Tensor(1))
		}
		return op.AsType(c, repeated(c, c.Tensor(0), axis, axis+1, withRepeats(0, int64(count.Int()))), x.DType)
	})
}

func badRepeats(count int64) *fault.Error {
	return fault.New(fault.Value, "repeats must not be negative, nor add up to more than 2**56, got %d", count)
}

// withRepeats checks a count, and adds it to the total of those before it.
func withRepeats(total int, count int64) int {
	if count < 0 || count > int64(tensor.MaxElements-total) {
		panic(badRepeats(count))
	}
	return total + int(count)
}

func repeatSources(l *local) {
	counts, total := tensor.Data[int64](l.Contiguous(l.Cast(l.In[0], tensor.Int64))), 0
	for _, count := range interruptibly(l.Stream, counts) {
		total = withRepeats(total, count)
	}
	l.Out = append(l.Out, l.New(tensor.Int64, tensor.Shape{total}))
	rest := tensor.Data[int64](l.Out[0])
	for i, count := range interruptibly(l.Stream, counts) {
		for j := range interruptibly(l.Stream, rest[:count]) {
			rest[j] = int64(i)
		}
		rest = rest[count:]
	}
}

func defineTile(d *def) {
	x, counts := d.In(0), d.Shape("repetitions")
	ndim := max(x.NDim(), len(counts))
	counts = append(slices.Repeat(tensor.Shape{1}, ndim-len(counts)), counts...)
	t := tiling{counts}
	t.expand(d, wholeCopies)
	onMesh(d, t.joinAlongCutAxes)
}

// tiling has the number of copies along each axis of the result.
type tiling struct{ counts []int }

func (t tiling) expand(d *def, copies func(c *call, x *handle, axis, count int) *handle) {
	x := d.In(0)
	d.Expand(func(c *call) *handle {
		tiled := op.ExpandDims(c, c.Tensor(0), op.WithAxes(sequence(len(t.counts)-x.NDim())))
		for axis, count := range slices.Backward(t.counts) {
			if count != 1 {
				tiled = copies(c, tiled, axis, count)
			}
		}
		return op.AsType(c, tiled, x.DType)
	})
}

func wholeCopies(c *call, x *handle, axis, count int) *handle {
	return repeated(c, x, axis, axis, count)
}

// padWidths returns the width before and after each axis.
func padWidths(given bridge.Arg, ndim int) [][2]int {
	rows := given.Entries()
	if len(rows) > 0 && rows[0].IsInt() {
		rows = bridge.List{given}
	}
	widths := make([][2]int, ndim)
	for axis := range widths {
		var pair []int
		if len(rows) == 1 || len(rows) == ndim {
			pair = rows[axis%len(rows)].Ints()
		}
		if len(pair) < 1 || len(pair) > 2 || slices.Min(pair) < 0 || slices.Max(pair) > tensor.MaxElements {
			fault.Raise(fault.Value,
				"pad_width must be a width that is not negative, a pair of them, or a pair for each of the %d axes, got %v", ndim, given)
		}
		widths[axis] = [2]int{pair[0], pair[len(pair)-1]}
	}
	return widths
}

func definePad(d *def) {
	x, fill := d.In(0), d.Attr("constant_values").Scalar
	mode := d.Choice("mode", "constant", "edge", "reflect", "symmetric", "wrap")
	widths, shape, inner := padWidths(d.Attr("pad_width"), x.NDim()), slices.Clone(x.Shape), make([]any, x.NDim())
	for axis, n := range x.Shape {
		shape[axis], inner[axis] = widths[axis][0]+n+widths[axis][1], span{widths[axis][0], n, 1}.slice()
		if n == 0 && shape[axis] > 0 && mode != "constant" {
			fault.Raise(fault.Value, "axis %d of x is empty, so mode %q has nothing to extend", axis, mode)
		}
	}
	shape.Check("the result")
	autograd.CheckFits("constant_values", fill, x.DType)
	if mode != "constant" {
		d.Expand(func(c *call) *handle { return padFromWithin(c, mode, widths) })
		return
	}
	inBlank := func(d *def) {
		x := d.In(0)
		d.Expand(func(c *call) *handle {
			blank := blankLike(c, x, x.DType, shape)
			if fill.Bits() == 0 {
				return op.SpreadSlice(c, blank, c.In(0), inner)
			}
			return op.WriteSlice(c, op.FullLike(c, blank, fill), c.In(0), inner)
		})
	}
	inBlank(d)
	// On a mesh, the blank takes the layout of x.
	onMesh(d, inBlank)
}

// padFromWithin makes each border from elements of x.
func padFromWithin(c *call, mode string, widths [][2]int) *handle {
	padded := op.AsType(c, c.Tensor(0), c.Tensor(0).Spec().DType)
	for axis, n := range padded.Spec().Shape {
		before, after := widths[axis][0], widths[axis][1]
		if before+after == 0 {
			continue
		}
		var s tensor.Stream
		sources := s.New(tensor.Int64, tensor.Shape{before + after})
		for i := range sources.Size() {
			outside := i - before
			if outside >= 0 {
				outside += n
			}
			tensor.Data[int](sources)[i] = borderSource(mode, outside, n)
		}
		borders := op.Take(c, padded, c.FromDense(sources), op.WithAxis(axis))
		s.Close()
		// A pending sum is reduced here, or concat would cut the borders and the middle alike.
		borders = placedLikeButWhole(c, borders, padded, axis)
		first, last := op.Narrow(c, borders, axis, 0, before), op.Narrow(c, borders, axis, before, after)
		padded = op.Concat(c, []*handle{first, padded, last}, op.WithAxis(axis))
	}
	return padded
}

// borderSource returns the position on an axis of length n that a position outside it copies.
func borderSource(mode string, outside, n int) int {
	wrapped := func(period int) int { return (outside%period + period) % period }
	switch {
	case mode == "edge" || n == 1:
		return min(max(outside, 0), n-1)
	case mode == "wrap":
		return wrapped(n)
	case mode == "reflect":
		return min(wrapped(2*n-2), 2*n-2-wrapped(2*n-2))
	default:
		return min(wrapped(2*n), 2*n-1-wrapped(2*n))
	}
}
