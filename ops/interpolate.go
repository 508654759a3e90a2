package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/conv"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	flag := func(name string) bridge.Param { return param(name, bridge.KindBool) }
	register(&record{
		Name: "interpolate", Go: "Interpolate", Python: inFunctional, Define: defineInterpolate,
		Doc: `Returns input, (batch, channels, space), resized to size or by scale_factor. The mode is "nearest", "nearest-exact", "area", ` +
			`or for one, two and three axes of space, "linear", "bilinear" or "bicubic", and "trilinear".` +
			onlyEdgesMove,
		Params: params{
			inputParam, param("size", bridge.KindInts).Or(nil), param("scale_factor", bridge.KindFloats).Or(nil),
			param("mode", bridge.KindString).Or("nearest"),
			flag("align_corners").Or(nil), flag("recompute_scale_factor").Or(nil), flag("antialias").Or(false),
		},
		Samples: samples{
			{reals(2, 1, 5), nil, 1.5}, {reals(1, 1, 5, 2), []int{7, 3}, nil, "bicubic"},
			{reals(1, 1, 7), 3, nil, "linear", true},
		},
	})
	register(&record{
		Name: "pad_last", Called: "pad", Go: "PadLast", Python: inFunctional,
		Effects: padEffects, Define: definePadLast,
		Doc: `Returns input with the widths in pad before and after its last axis, and then the one before that, and so on. A negative width cuts. ` +
			`The mode is "constant", "reflect", "replicate" or "circular".`,
		Params: params{
			inputParam, param("pad", bridge.KindInts), param("mode", bridge.KindString).Or("constant"),
			param("value", bridge.KindScalar).Or(nil),
		},
		Samples: samples{{reals(5, 2), []int{1, 0, -1, 2}, "constant", 0.5}, {reals(2, 5), []int{2, -1}, "reflect"}},
	})
}

// interpolations has each mode's kind of window, and how many axes of space it takes, or 0 for any number.
var interpolations = map[string][2]int{
	"nearest": {nearest}, "nearest-exact": {nearestExact}, "area": {adaptive},
	"linear": {linearTaps, 1}, "bilinear": {linearTaps, 2}, "trilinear": {linearTaps, 3}, "bicubic": {cubicTaps, 2},
}

func defineInterpolate(d *def) {
	requireFloat(d, 0)
	requireDims(d, 0, 3)
	mode := d.Choice("mode", "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic", "trilinear")
	kind, dims, space := interpolations[mode][0], interpolations[mode][1], d.In(0).Shape[2:]
	switch {
	case dims != 0 && dims != len(space) || space.Size() == 0:
		fault.Raise(fault.Value,
			"input has shape %v, which mode %q cannot resize: it has too many axes of space, too few, or an empty one",
			d.In(0).Shape, mode)
	case dims == 0 && !d.Attr("align_corners").IsNone():
		fault.Raise(fault.Value, "align_corners must be None for mode %q", mode)
	case d.Bool("antialias") && dims != 2:
		fault.Raise(fault.Value, `antialias needs mode "bilinear" or "bicubic", got %q`, mode)
	case d.Bool("antialias"):
		kind += smoothLinear - linearTaps
	}
	var all []windows
	for i, n := range space {
		w := windows{Axis: conv.Axis{In: n}, axis: 2 + i, kind: kind}
		w.Out, w.ratio = resized(d, i, n)
		if d.Bool("align_corners") {
			w.alignsCorners, w.ratio = 1, float64(n-1)/float64(max(w.Out-1, 1))*float64(min(w.Out-1, 1))
		}
		// As in PyTorch, this copies even if the factor is not quite 1.
		if w.Out != n || kind != linearTaps {
			all = append(all, w)
		}
	}
	weighAll(d, all, 1)
}

// resized returns the new length of an axis of space, and the inputs' spacing of two outputs.
func resized(d *def, axis, length int) (out int, ratio float64) {
	size, factors, dims := d.Attr("size"), d.Attr("scale_factor"), d.In(0).NDim()-2
	if size.IsNone() == factors.IsNone() || !size.IsNone() && d.Bool("recompute_scale_factor") {
		fault.Raise(fault.Value, "give either size, or else scale_factor and perhaps recompute_scale_factor")
	}
	if factors.IsNone() {
		out = perAxis(d, "size", dims, 1)[axis]
		return out, float64(length) / float64(out)
	}
	all := factors.Entries()
	if len(all) != 1 && len(all) != dims {
		fault.Raise(fault.Value, "scale_factor must be one number or %d, got %v", dims, factors)
	}
	factor := all[axis%len(all)].Scalar.Float()
	exact := math.Floor(float64(length) * factor)
	if !(exact >= 1 && exact <= mostStep) {
		fault.Raise(fault.Value, "scale_factor must give lengths from 1 to 2**30, got %v for input of shape %v",
			factors, d.In(0).Shape)
	}
	if d.Bool("recompute_scale_factor") {
		return int(exact), float64(length) / exact
	}
	return int(exact), 1 / factor
}

func definePadLast(d *def) {
	x, given, fill := d.In(0), d.Attr("pad").Ints(), d.Attr("value")
	mode := d.Choice("mode", "constant", "reflect", "replicate", "circular")
	if len(given)%2 != 0 || len(given) > 2*x.NDim() ||
		slices.ContainsFunc(given, func(n int) bool { return max(n, -n) > tensor.MaxElements }) {
		fault.Raise(fault.Value,
			"pad must have a pair of widths for each of some last axes of input, which has shape %v, got %v",
			x.Shape, d.Attr("pad"))
	}
	if fill.IsNone() {
		fill = bridge.Pack(0)
	}
	if mode != "constant" && fill.Scalar.Float() != 0 {
		fault.Raise(fault.Value, `value needs mode "constant", got %q`, mode)
	}
	widths, kept := slices.Repeat([][]int{{0, 0}}, x.NDim()), make([]any, x.NDim())
	for axis, n := range x.Shape {
		var before, after int
		if at := 2 * (x.NDim() - 1 - axis); at < len(given) {
			before, after = given[at], given[at+1]
		}
		cutFirst, cutLast := max(-before, 0), max(-after, 0)
		most := map[string]int{"reflect": n - 1, "circular": n - cutFirst - cutLast}
		if limit, isLimited := most[mode]; n+before+after < 0 || isLimited && max(before, after) > max(limit, 0) {
			fault.Raise(fault.Value, "pad %v is too wide for mode %q and input of shape %v",
				d.Attr("pad"), mode, x.Shape)
		}
		widths[axis], kept[axis] = []int{max(before, 0), max(after, 0)}, span{cutFirst, n + before + after, 1}.slice()
		if mode == "circular" {
			kept[axis] = span{cutFirst, n - cutFirst - cutLast, 1}.slice()
		}
	}
	cuts := slices.ContainsFunc(given, func(n int) bool { return n < 0 })
	modes := map[string]string{"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}
	asNumPy := op.WithMode(modes[mode])
	d.Expand(func(c *call) *handle {
		padded := c.Tensor(0)
		if cuts && mode == "circular" {
			padded = op.GetItem(c, padded, kept)
		}
		padded = op.Pad(c, padded, widths, asNumPy, op.WithConstantValues(fill.Scalar))
		if cuts && mode != "circular" {
			padded = op.GetItem(c, padded, kept)
		}
		return padded
	})
}
