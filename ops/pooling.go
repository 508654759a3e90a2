package ops

import (
	"fmt"
	"math"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/conv"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	sliding := params{
		inputParam, param("kernel_size", bridge.KindInts), param("stride", bridge.KindInts).Or(nil), paddingParam,
	}
	ceil := param("ceil_mode", bridge.KindBool).Or(false)
	average := slices.Concat(sliding, params{
		ceil, param("count_include_pad", bridge.KindBool).Or(true), param("divisor_override", bridge.KindInt).Or(nil),
	})
	fitted := params{inputParam, param("output_size", bridge.KindInts)}
	for dims, x := range map[int]any{1: reals(2, 7), 2: reals(1, 5, 3)} {
		name := func(kind string) (string, string) {
			return fmt.Sprintf("%s_pool%dd", kind, dims), fmt.Sprintf("%sPool%dD", goName(kind), dims)
		}
		r := &record{Python: inFunctional, Params: average[:5+dims], Samples: samples{{x, 3, 2, 1, true, dims == 1}}}
		r.Doc = "Returns the mean of each window of input." + onlyEdgesMove
		r.Define = func(d *def) { defineAveragePool(d, slidingWindows(d, dims)) }
		r.Name, r.Go = name("avg")
		register(r)
		r = &record{Python: inFunctional, Params: fitted, Samples: samples{{x, 3}}, Handwritten: "input, output_size"}
		r.Doc = "Returns the means of output_size windows that cover input evenly."
		r.Define = func(d *def) { weighAll(d, fittedWindows(d, dims), 1) }
		r.Name, r.Go = name("adaptive_avg")
		register(r)

		r = &record{Params: append(sliding[:4:4], dilationParam, ceil), Samples: samples{{x, 2, dims, 1, 3 - dims}}}
		r.Doc = "Returns the largest element of each window of input." + onlyEdgesMove
		r.Handwritten = "input, kernel_size, stride=None, padding=0, dilation=1, ceil_mode=False"
		r.Name, r.Go = name("max")
		registerMaxPool(r, func(d *def) []windows { return slidingWindows(d, dims) })
		r = &record{Params: fitted, Samples: samples{{x, 2}}}
		r.Doc = "Returns the largest element of each of output_size windows that cover input evenly."
		r.Handwritten = "input, output_size"
		r.Name, r.Go = name("adaptive_max")
		registerMaxPool(r, func(d *def) []windows { return fittedWindows(d, dims) })
	}
}

const onlyEdgesMove = " If space is sharded, only the edges move."

func registerMaxPool(r *record, windowsOf func(d *def) []windows) {
	register(&record{
		Name: r.Name + "_with_indices", Go: r.Go + "WithIndices", Params: r.Params, Samples: r.Samples, Results: 2,
		Doc:     "Returns what " + r.Name + " does, and where each element lies in its channel's flattened space.",
		Effects: when(r.Name[len(r.Name)-2] == '2', takesAlongAnAxis).Always,
		Define:  func(d *def) { defineMaxPool(d, windowsOf(d), true) },
	})
	r.Python, r.Handwritten = inFunctional, r.Handwritten+", return_indices=False"
	r.Define = func(d *def) { defineMaxPool(d, windowsOf(d), false) }
	register(r)
}

func slidingWindows(d *def, dims int) (all []windows) {
	sizes, paddings, dilations := perAxis(d, "kernel_size", dims, 1), perAxis(d, "padding", dims, 0), []int{1, 1}
	strides := sizes
	if given := d.Attr("stride"); !given.IsNone() && len(given.Ints()) > 0 {
		strides = perAxis(d, "stride", dims, 1)
	}
	if hasParam(d, "dilation") {
		dilations = perAxis(d, "dilation", dims, 1)
	}
	for i, n := range requireImages(d, dims) {
		a := conv.Axis{Size: sizes[i], Stride: strides[i], Dilation: dilations[i]}
		if paddings[i] > a.Size/2 {
			fault.Raise(fault.Value, "padding must be at most half of kernel_size, %v, got %v",
				d.Attr("kernel_size"), d.Attr("padding"))
		}
		// A last window may hang over the padding, if it starts before that.
		hang := 0
		if d.Bool("ceil_mode") {
			hang = a.Stride - 1
		}
		a = slidOver(d, a, n, 2*paddings[i]+hang)
		a.Before = paddings[i]
		if hang > 0 && (a.Out-1)*a.Stride >= n+a.Before {
			a.Out--
		}
		all = append(all, windows{Axis: a, axis: d.In(0).NDim() - dims + i})
	}
	return all
}

func fittedWindows(d *def, dims int) (all []windows) {
	for i, n := range requireImages(d, dims) {
		a := conv.Axis{In: n, Out: perAxis(d, "output_size", dims, 0)[i]}
		all = append(all, windows{Axis: a, axis: d.In(0).NDim() - dims + i, kind: adaptive})
	}
	return all
}

func defineAveragePool(d *def, all []windows) {
	kind, divisor := averagedInside, 1
	if d.Bool("count_include_pad") {
		kind = averagedWithPadding
	}
	if hasParam(d, "divisor_override") && !d.Attr("divisor_override").IsNone() {
		kind, divisor = addedUp, d.Int("divisor_override")
		if divisor == 0 {
			fault.Raise(fault.Value, "divisor_override must not be 0")
		}
	}
	for i := range all {
		all[i].kind = kind
	}
	weighAll(d, all, divisor)
}

// weighAll expands an op into the weighted sums along each axis, and rounds only its result.
func weighAll(d *def, all []windows, divisor int) {
	dtype, shape := d.In(0).DType, slices.Clone(d.In(0).Shape)
	var whole []int
	for _, w := range all {
		shape[w.axis] = w.Out
		if w.kind == adaptive && w.Out == 1 {
			whole = append(whole, w.axis)
		}
	}
	shape.Check("the result")
	d.Expand(func(c *call) *handle {
		x := widened(c, c.Tensor(0))
		if whole != nil {
			x = op.Mean(c, x, op.WithAxes(whole), op.WithKeepDims(true))
		}
		for _, w := range all {
			if !slices.Contains(whole, w.axis) {
				x = w.run(c, weighWindows, x, false)[0]
			}
		}
		if divisor != 1 {
			x = c.Div(x, divisor)
		}
		return op.AsType(c, x, dtype)
	})
}

func defineMaxPool(d *def, all []windows, withIndices bool) {
	if slices.ContainsFunc(all, func(w windows) bool { return w.In > math.MaxInt32 }) {
		fault.Raise(fault.Value, "input must be shorter than 2**31 on each axis of its space, got shape %v",
			d.In(0).Shape)
	}
	d.ExpandAll(func(c *call) []*handle {
		x := c.Tensor(0)
		if !withIndices && (c.NoGrad || !x.RequiresGrad()) {
			// Whole rows are compared fastest, and leave less to do within each.
			for _, w := range all {
				x = w.run(c, windowMaxima, x, false)[0]
			}
			return []*handle{x}
		}
		// This order finds the first of equal elements.
		var indices *handle
		for i, w := range slices.Backward(all) {
			found := w.run(c, windowMaxima, x, true)
			x = found[0]
			if !withIndices {
				continue
			}
			places := op.AsType(c, found[1], tensor.Int64)
			if indices != nil {
				places = c.Add(c.Mul(places, all[i+1].In), op.TakeAlongAxis(c, indices, places, op.WithAxis(w.axis)))
			}
			indices = places
		}
		return slices.DeleteFunc([]*handle{x, indices}, func(t *handle) bool { return t == nil })
	})
}
