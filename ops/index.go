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
	indexParam = param("index", bridge.KindIndex)
	valueParam = param("value", bridge.KindOperand)
)

// between stands for start:stop:step in an op's samples.
func between(start, stop, step any) bridge.Slice {
	return bridge.Slice(bridge.PackAll([]any{start, stop, step}))
}

func init() {
	all := bridge.Slice{}
	register(&record{
		Name: "getitem", View: true, Doc: "Returns x[index], as NumPy does.", Effects: indexEffects,
		Copies: func(args []bridge.Arg) bool { return !args[1].IsBasicIndex() },
		Params: params{xParam, indexParam}, Define: defineGetItem,
		Samples: samples{
			{reals(7, 2), []any{between(1, nil, 2)}},
			{reals(5, 3, 2), []any{between(nil, nil, -1), nil, -2}},
			{reals(5), []any{3}},
			{reals(5, 3), []any{indices(5, 4), between(1, nil, nil)}},
			{reals(2, 5), []any{bridge.Ellipsis{}, flags(5)}},
		},
	})
	register(&record{
		Name:    "setitem",
		Doc:     "Returns x with value in the places that index selects. Of several writes to one place, the last wins.",
		Effects: setItemEffects,
		Params:  params{xParam, valueParam, indexParam}, Define: defineSetItem,
		Samples: samples{
			{reals(7, 2), reals(2), []any{between(5, 0, -2)}},
			{reals(3, 2), reals(5), []any{indices(3, 5), 1}},
			{reals(5), 0.5, []any{flags(5)}},
		},
	})
	register(&record{
		Name: "write_slice", Doc: "Is setitem for a basic index and a value with no axis to spare.",
		Params: params{xParam, valueParam, indexParam}, Define: func(d *def) { defineSliceWrite(d, false) },
		Samples: samples{
			{reals(7, 3), reals(5, 2), []any{between(2, nil, nil), between(nil, nil, -2)}},
			{reals(2, 5), 0.5, []any{all, -2}},
		},
	})
	register(&record{
		Name: "spread_slice", Doc: "Is write_slice into zeros with the shape, dtype and layout of x.",
		Params: params{xParam, valueParam, indexParam}, Define: func(d *def) { defineSliceWrite(d, true) },
		Samples: samples{{reals(7, 2), reals(3), []any{between(1, nil, 2), 1}}},
	})
	register(&record{
		Name: "narrow", View: true, Doc: "Returns length elements of x along an axis, from start.",
		Params: params{
			xParam, param("axis", bridge.KindInt), param("start", bridge.KindInt), param("length", bridge.KindInt),
		},
		Samples: samples{{reals(7, 2), 0, 1, 5}}, Define: defineNarrow,
	})
}

// pick is what a basic index takes from one axis of x.
type pick struct {
	span
	// operand holds the position of an integer, unless it is 0 and the span has that.
	operand int
	// to is the axis of the selection that the span becomes, or -1 for an integer.
	to int
}

// selection is the part of a tensor that a basic index selects.
type selection struct {
	from, shape tensor.Shape
	picks       []pick
}

func newSelection(from tensor.Shape, terms []term) *selection {
	s := &selection{from: from, shape: tensor.Shape{}}
	for _, t := range terms {
		switch t.kind {
		case integerTerm:
			s.picks = append(s.picks, pick{wholeSpan(1), t.operand, -1})
		case sliceTerm:
			s.picks = append(s.picks, pick{span: t.span, to: len(s.shape)})
			fallthrough
		case newAxisTerm:
			s.shape = append(s.shape, t.count)
		default:
		}
	}
	return s
}

// isWhole reports whether an axis of x is an axis of the selection, unchanged.
func (s *selection) isWhole(axis int) bool {
	return s.picks[axis].to >= 0 && s.picks[axis].span == wholeSpan(s.from[axis])
}

// spanAt returns what one call takes from an axis. It raises an error for an integer out of range.
func (s *selection) spanAt(axis int, operands []tensor.Dense) span {
	p := s.picks[axis]
	if p.operand > 0 {
		p.start = checkedIndex(int(tensor.Data[int64](operands[p.operand])[0]), axis, s.from[axis])
	}
	return p.span
}

func defineGetItem(d *def) {
	terms, basic := parseIndex(d, 1)
	if !basic {
		d.Expand(func(c *call) *handle {
			l := lowerIndex(c, terms)
			return op.Gather(c, c.Tensor(0), l.index, l.axes, l.shape)
		})
		return
	}
	defineSliceRead(d, newSelection(d.In(0).Shape, terms), savedIndex(d, 1))
}

func defineNarrow(d *def) {
	x := d.In(0)
	axis, start, length := d.Axis("axis", x.NDim()), d.Int("start"), d.Int("length")
	if start < 0 || length < 0 || length > x.Shape[axis]-start {
		fault.Raise(fault.Index, "start %d and length %d are out of range for axis %d of shape %v",
			start, length, axis, x.Shape)
	}
	defineSpans(d, map[int]span{axis: {start, length, 1}})
}

// defineSpans describes an op that takes a span of some axes of x, and all of the others.
func defineSpans(d *def, spans map[int]span) {
	x := d.In(0)
	terms, index := make([]term, x.NDim()), make([]any, x.NDim())
	for axis, n := range x.Shape {
		taken, ok := spans[axis]
		if !ok {
			taken = wholeSpan(n)
		}
		terms[axis], index[axis] = term{kind: sliceTerm, span: taken}, taken.slice()
	}
	defineSliceRead(d, newSelection(x.Shape, terms), func(*call) []any { return index })
}

func defineSliceRead(d *def, s *selection, index func(*call) []any) {
	in, out := make([][]int, d.Operands()), slices.Repeat([]int{dist.Whole}, len(s.shape))
	for axis, p := range s.picks {
		in[0] = append(in[0], dist.Whole)
		if s.isWhole(axis) {
			in[0][axis], out[p.to] = axis, axis
		}
	}
	d.Out(d.In(0).DType, s.shape)
	d.Labels(in, out)
	d.Linear(0)
	onMesh(d, s.readAcross)
	form.Portable(d, func(l *local) {
		view := l.In[0]
		for axis := range s.picks {
			if !s.isWhole(axis) {
				view = s.spanAt(axis, l.In).of(view, axis)
			}
		}
		l.Out[0] = l.Reshape(view, l.OutBox(0).Shape())
	})
	d.Grad(0, 0, func(c *call) *handle { return op.SpreadSlice(c, c.Like(0), c.Grad, index(c)) })
}

func defineSetItem(d *def) {
	x, value := d.In(0), d.In(1)
	terms, basic := parseIndex(d, 2)
	switch {
	case basic:
		shape, index := newSelection(x.Shape, terms).shape, savedIndex(d, 2)
		asWriteSlice := func(d *def) {
			d.Expand(func(c *call) *handle {
				return tape.WriteOver(c, ref.WriteSlice, withoutSpareAxes(c, shape), index(c))
			})
		}
		if value.NDim() > len(shape) {
			asWriteSlice(d)
			return
		}
		// A dense target must not join the mesh of its value, which WriteOver sees to.
		onMesh(d, asWriteSlice)
		defineSliceWrite(d, false)
	case terms[0].kind == maskTerm && len(terms) == 2 && value.NDim() == 0 && d.In(2).Shape.Equal(x.Shape):
		// The mask covers x, so no rank needs to know which elements the others select.
		d.Expand(func(c *call) *handle {
			if c.Tensor(1) == nil {
				return op.Where(c, c.In(2), op.Full(c, []int{}, c.In(1), op.WithDType(x.DType)), c.In(0))
			}
			return op.Where(c, c.In(2), op.AsType(c, c.Tensor(1), x.DType), c.In(0))
		})
	default:
		d.Expand(func(c *call) *handle {
			l := lowerIndex(c, terms)
			return tape.WriteOver(c, ref.Scatter, withoutSpareAxes(c, l.shape), l.index, l.axes, l.shape)
		})
	}
}

// withoutSpareAxes returns operand 1 without the leading axes of length 1 that a shape has no room for.
func withoutSpareAxes(c *call, shape tensor.Shape) any {
	if value := c.Tensor(1); value != nil {
		given := value.Spec().Shape
		if spare := len(given) - len(shape); spare > 0 && given[:spare].Size() == 1 {
			return op.Reshape(c, value, given[spare:])
		}
	}
	return c.In(1)
}

// valueLabels checks that operand 1 fills a shape, and gives its axes that shape's labels.
func valueLabels(d *def, shape tensor.Shape, labels []int) []int {
	value := d.In(1)
	if !autograd.BroadcastsTo(value.Shape, shape) {
		fault.Raise(fault.Value, "value has shape %v, which does not broadcast to the shape that index selects, %v",
			value.Shape, shape)
	}
	return broadcastLabels(value.Shape, shape, labels)
}

// broadcastLabels labels the axes of shape as those of full are, apart from the ones that are repeated.
func broadcastLabels(shape, full tensor.Shape, labels []int) []int {
	own := autograd.BroadcastLabels(shape, full)
	for i, axis := range own {
		if axis != dist.Whole {
			own[i] = labels[axis]
		}
	}
	return own
}

// defineTarget describes a result like operand 0, which stays where it is.
func defineTarget(d *def) {
	x := d.In(0)
	d.Out(x.DType, x.Shape)
	d.ComputeIn(x.DType, 1)
	onlyCopies(d)
	onMesh(d, keepTargetInPlace)
}

// writableOut returns result 0 with the values of operand 0, whose own buffer it is if that may be written.
func writableOut(l *local) tensor.Dense {
	out := l.ReuseOut()
	if !l.Writable {
		l.Copy(out, l.In[0])
	}
	return out
}

func defineSliceWrite(d *def, ontoZeros bool) {
	terms, basic := parseIndex(d, 2)
	if !basic {
		fault.Raise(fault.Index, "index must hold only integers, slices, None and ...")
	}
	s, index := newSelection(d.In(0).Shape, terms), savedIndex(d, 2)
	in, selected := make([][]int, d.Operands()), slices.Repeat([]int{dist.Whole}, len(s.shape))
	for axis, p := range s.picks {
		if s.isWhole(axis) {
			selected[p.to] = axis
		}
	}
	in[0], in[1] = sequence(len(s.from)), valueLabels(d, s.shape, selected)
	defineTarget(d)
	d.Labels(in, in[0])
	onMesh(d, func(d *def) { s.writeAcross(d, ontoZeros) })
	form.Portable(d, func(l *local) {
		var room [4]span
		spans := room[:0]
		for axis := range s.picks {
			spans = append(spans, s.spanAt(axis, l.In))
		}
		if ontoZeros {
			l.Out[0] = l.Zeros(l.OutBox(0).DType(), l.In[0].Shape())
		} else {
			writableOut(l)
		}
		s.write(l, spans)
	})
	if ontoZeros {
		d.Linear(1)
		d.Constant(0)
	} else {
		d.Grad(0, 0, func(c *call) *handle { return op.WriteSlice(c, c.Grad, 0, index(c)) })
	}
	d.Grad(1, 0, func(c *call) *handle { return op.GetItem(c, c.Grad, index(c)) })
}

// write copies into result 0 the part of operand 1 that belongs in this rank's box.
func (s *selection) write(l *local, spans []span) {
	box, view, value, shape := l.OutBox(0), l.Out[0], l.In[1], slices.Clone(s.shape)
	for axis, p := range s.picks {
		part, skipped := spans[axis].within(box.Corner[axis], box.Shape()[axis])
		if part.count == 0 {
			return
		}
		view = part.of(view, axis)
		if p.to < 0 {
			continue
		}
		shape[p.to] = part.count
		if own := p.to - len(shape) + value.NDim(); own >= 0 && value.Shape()[own] > part.count {
			value = value.Slice(own, skipped, part.count, 1)
		}
	}
	l.Copy(l.Reshape(view, shape), value)
}
