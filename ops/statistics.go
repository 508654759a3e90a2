package ops

import (
	"math"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "prod", Go: "Prod", Python: mainAndMethod,
		Doc:     "Returns the product of x along the axes, or of all of it. Integers and bools multiply in 64 bits.",
		Params:  params{xParam, axesParam, keepdimsParam, dtypeParam},
		Samples: samples{{reals(5, 2)}, {reals(2, 5, 2), 1, true}}, Define: defineProd,
	})
	truth("all", "every", tensor.Min)
	truth("any", "any", tensor.Max)
	register(&record{
		Name: "count_nonzero", Go: "CountNonzero", Python: mainAndMethod,
		Doc:    "Returns how many elements of x along the axes are not zero.",
		Params: params{xParam, axesParam, keepdimsParam}, Samples: samples{{indices(2, 5, 2)}, {flags(2, 7), 1, true}},
		Define: func(d *def) {
			r, keepdims := reductionOf(d), d.Bool("keepdims")
			d.Expand(func(c *call) *handle {
				return op.Sum(c, asDType(c, c.Tensor(0), tensor.Bool), op.WithAxes(r.axes), op.WithKeepDims(keepdims))
			})
		},
	})
	spread("var", "variance", func(_ *call, variance *handle) *handle { return variance })
	spread("std", "standard deviation", func(c *call, variance *handle) *handle { return root(c, variance, 2) })
	register(&record{
		Name: "logsumexp", Go: "LogSumExp", Python: mainAndMethod,
		Doc:    "Returns log(sum(exp(x))) along the axes, without overflow on the way.",
		Params: params{xParam, axesParam, keepdimsParam}, Samples: samples{{reals(5, 2)}, {reals(2, 7), 1, true}},
		Define: func(d *def) { expandStatistic(d, logSumExp) },
	})
	register(&record{
		Name: "vector_norm", Go: "VectorNorm", Python: []string{"linalg"},
		Doc:     "Returns the norm of order ord along the axes, or of all of x. Order 0 counts the elements that are not zero.",
		Params:  params{xParam, axesParam, keepdimsParam, param("ord", bridge.KindFloat).Or(2).Keyword()},
		Samples: samples{{reals(5, 2)}, {reals(2, 7), 1, true, 3}, {reals(7), 0, false, math.Inf(1)}},
		Define: func(d *def) {
			ord := d.Float("ord")
			if math.IsNaN(ord) {
				fault.Raise(fault.Value, "ord must not be NaN")
			}
			expandStatistic(d, func(c *call, r statistic, x *handle) *handle { return vectorNorm(c, r, x, ord) })
		},
	})
	register(&record{
		Name: "diff", Go: "Diff", Python: inMain,
		Doc:     "Returns the differences of neighbours along an axis, taken n times, after joining prepend and append to x. With n of 0, it returns x alone.",
		Gathers: "as slicing and concat do along the axis",
		Params: params{
			xParam, lastAxisParam.Keyword(), param("n", bridge.KindInt).Or(1).Keyword(),
			tensorParam("prepend").Or(nil).Keyword(), tensorParam("append").Or(nil).Keyword(),
		},
		Samples: samples{{reals(5, 2), 0}, {reals(7), 0, 2, reals(2)}}, Define: defineDiff,
	})
}

func defineProd(d *def) {
	r, dtype := reductionOf(d), d.DType("dtype", accumulatorOf(d.In(0).DType))
	r.define(d, tensor.Product, dtype, nil)
	// Each element's slope is the product of those before and after it, which needs no division by a zero.
	d.Grad(0, usesIn(0), func(c *call) *handle {
		grad, x := r.restore(c, c.Grad), widened(c, asDType(c, c.Tensor(0), dtype))
		for i, axis := range r.axes {
			if i > 0 {
				x = op.Prod(c, x, op.WithAxis(r.axes[i-1]), op.WithKeepDims(true))
			}
			before := op.Scan(c, op.WithFactors(x), op.WithAxis(axis))
			after := op.Scan(c, op.WithFactors(x), op.WithAxis(axis), op.WithReverse(true))
			grad = c.Mul(grad, c.Mul(before, after))
		}
		return grad
	})
}

func truth(name, quantifier string, how tensor.Reduction) {
	register(&record{
		Name: name, Go: goName(name), Python: mainAndMethod,
		Doc:     "Returns whether " + quantifier + " element of x along the axes is true, or not zero.",
		Params:  params{xParam, axesParam, keepdimsParam},
		Samples: samples{{flags(5, 2), 1}, {indices(3, 2, 5), 0, true}, {reals(7)}},
		Define: func(d *def) {
			reductionOf(d).define(d, how, tensor.Bool, nil)
			d.Constant()
		},
	})
}

// statistic is a reduction that is made of other ops.
type statistic struct {
	reduction
	// These pass the call's axis and keepdims on.
	over op.AxesSetting
	keep op.KeepDimsSetting
}

// exactFloat returns the float of 32 bits or more that best holds the values of a dtype.
func exactFloat(dtype tensor.DType) tensor.DType {
	if dtype.IsInteger() && dtype.Size() >= 4 {
		return tensor.Float64
	}
	return floatOr(dtype).Compute()
}

// expandStatistic runs steps on x as its exactFloat, and rounds only their result.
func expandStatistic(d *def, steps func(c *call, r statistic, x *handle) *handle) {
	r, dtype := statistic{reduction: reductionOf(d)}, floatOr(d.In(0).DType)
	r.over, r.keep = op.WithAxes(r.axes), op.WithKeepDims(d.Bool("keepdims"))
	wide := exactFloat(d.In(0).DType)
	d.Expand(func(c *call) *handle { return asDType(c, steps(c, r, asDType(c, c.Tensor(0), wide)), dtype) })
}

func spread(name, what string, finish func(c *call, variance *handle) *handle) {
	register(&record{
		Name: name, Go: goName(name), Python: mainAndMethod,
		Doc: "Returns the " + what +
			" of x along the axes. It divides by the count less correction, and is NaN unless that is positive.",
		Params:  params{xParam, axesParam, keepdimsParam, param("correction", bridge.KindFloat).Or(0).Keyword()},
		Samples: samples{{reals(5, 2)}, {reals(2, 7), 1, true, 1}},
		Define: func(d *def) {
			correction := d.Float("correction")
			expandStatistic(d, func(c *call, r statistic, x *handle) *handle {
				freedom := float64(r.count) - correction
				if freedom <= 0 {
					freedom = math.NaN()
				}
				squares := op.Square(c, c.Sub(x, op.Mean(c, x, op.WithAxes(r.axes), op.WithKeepDims(true))))
				return finish(c, c.Div(op.Sum(c, squares, r.over, r.keep), freedom))
			})
		},
	})
}

// root returns t to the power 1/degree. At zero, where the slope is infinite, its gradient is zero.
func root(c *call, t *handle, degree float64) *handle {
	take := func(t *handle) *handle {
		if degree == 2 {
			return op.Sqrt(c, t)
		}
		return op.Pow(c, t, 1/degree)
	}
	if !t.RequiresGrad() || degree < 0 {
		return take(t)
	}
	return op.Where(c, op.Equal(c, t, 0), 0, take(nonZeroOr1(c, t)))
}

func logSumExp(c *call, r statistic, x *handle) *handle {
	if r.count == 0 {
		return op.Log(c, op.Sum(c, x, r.over, r.keep))
	}
	peak := op.Max(c, op.Detach(c, x), op.WithAxes(r.axes), op.WithKeepDims(true))
	shift := op.Where(c, op.IsFinite(c, peak), peak, 0)
	return c.Add(op.Log(c, op.Sum(c, op.Exp(c, c.Sub(x, shift)), r.over, r.keep)), op.Reshape(c, shift, r.shape))
}

func vectorNorm(c *call, r statistic, x *handle, ord float64) *handle {
	switch {
	case ord == 2:
		return root(c, op.Sum(c, op.Square(c, x), r.over, r.keep), 2)
	case ord == 0:
		return op.AsType(c, op.CountNonzero(c, x, r.over, r.keep), x.Spec().DType)
	case ord == 1, math.IsInf(ord, 1) && r.count == 0:
		return op.Sum(c, op.Abs(c, x), r.over, r.keep)
	case math.IsInf(ord, 1):
		return op.Max(c, op.Abs(c, x), r.over, r.keep)
	case math.IsInf(ord, -1):
		return op.Min(c, op.Abs(c, x), r.over, r.keep)
	default:
		return root(c, op.Sum(c, powersOf(c, op.Abs(c, x), ord), r.over, r.keep), ord)
	}
}

// powersOf is pow, but gives no gradient to a zero, where the slope of a power below 1 is infinite.
func powersOf(c *call, sizes *handle, exponent float64) *handle {
	if !sizes.RequiresGrad() || exponent > 1 {
		return op.Pow(c, sizes, exponent)
	}
	return op.Where(c, op.Equal(c, sizes, 0), math.Pow(0, exponent), op.Pow(c, nonZeroOr1(c, sizes), exponent))
}

func defineDiff(d *def) {
	requireDims(d, 0, 1)
	x, n := d.In(0), d.Int("n")
	axis, difference := d.Axis("axis", x.NDim()), op.Subtract
	if n < 0 {
		fault.Raise(fault.Value, "n must not be negative, got %d", n)
	}
	if d.Promote(0, 1, 2) == tensor.Bool {
		difference = op.NotEqual
	}
	var joined []int
	for _, i := range []int{1, 0, 2} {
		if in := d.In(i); in == nil {
			continue
		} else if in.NDim() != x.NDim() || !in.Shape.With(axis, 0).Equal(x.Shape.With(axis, 0)) {
			fault.Raise(fault.Value, "%s has shape %v and x has shape %v, which may differ on axis %d only",
				d.Label(i), in.Shape, x.Shape, axis)
		}
		joined = append(joined, i)
	}
	d.Expand(func(c *call) *handle {
		t := c.Tensor(0)
		if len(joined) > 1 && n > 0 {
			var parts []*handle
			for _, i := range joined {
				parts = append(parts, c.Tensor(i))
			}
			t = op.Concat(c, parts, op.WithAxis(axis))
		}
		for range min(n, t.Spec().Shape[axis]) {
			length := t.Spec().Shape[axis] - 1
			t = difference(c, op.Narrow(c, t, axis, 1, length), op.Narrow(c, t, axis, 0, length))
		}
		return t
	})
}
