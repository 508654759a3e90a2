package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	closeness := params{
		param("input", bridge.KindOperand), param("other", bridge.KindOperand), floatParam("rtol", 1e-5),
		floatParam("atol", 1e-8), param("equal_nan", bridge.KindBool).Or(false),
	}
	register(&record{
		Name: "isclose", Go: "IsClose", Python: mainAndMethod, Params: closeness,
		Samples: samples{{reals(5, 2), reals(2), 0.5, 0.5}}, Define: defineIsClose,
		Doc: "Returns where input is within atol + rtol * abs(other) of other. An infinity is close only to itself.",
	})
	register(&record{
		Name: "allclose", Go: "AllClose", Python: inMain, Params: closeness, Samples: samples{{reals(5, 2), 1, 0.5, 9}},
		Handwritten: "input, other, rtol=1e-05, atol=1e-08, equal_nan=False",
		Doc:         "Returns whether isclose holds everywhere, in Python as a bool.",
		Define: func(d *def) {
			rtol := op.WithRtol(d.Float("rtol"))
			atol := op.WithAtol(d.Float("atol"))
			equalNaN := op.WithEqualNan(d.Bool("equal_nan"))
			d.Expand(func(c *call) *handle { return op.All(c, op.IsClose(c, c.In(0), c.In(1), rtol, atol, equalNaN)) })
		},
	})
	register(&record{
		Name: "nan_to_num", Go: "NaNToNum", Python: mainAndMethod,
		Define: defineNaNToNum, Samples: samples{{reals(5, 2)}},
		Doc: "Returns input with numbers in place of NaN and the infinities: by default 0, and the ends of its dtype's range.",
		Params: params{
			inputParam,
			{Name: "nan", Kind: bridge.KindFloat, Nullable: true, Optional: true, Default: bridge.Pack(0.0)},
			param("posinf", bridge.KindFloat).Or(nil), param("neginf", bridge.KindFloat).Or(nil),
		},
	})
	register(&record{
		Name: "outer", Go: "Outer", Python: []string{"mc", "linalg", "Tensor"},
		Doc:    "Returns the matrix of the products of two vectors' elements.",
		Params: params{tensorParam("x1"), tensorParam("x2")}, Samples: samples{{reals(5), reals(2)}},
		Define: func(d *def) {
			if d.In(0).NDim() != 1 || d.In(1).NDim() != 1 {
				fault.Raise(fault.Value, "x1 and x2 must be vectors, got shapes %v and %v",
					d.In(0).Shape, d.In(1).Shape)
			}
			d.Expand(func(c *call) *handle { return c.Mul(withLastAxis(c, c.Tensor(0)), c.Tensor(1)) })
		},
	})
	register(&record{
		Name: "diagonal", Go: "Diagonal", Python: mainAndMethod, TakesDim: true,
		Effects: takesAlongAnAxis.Always, Define: defineDiagonal,
		Doc: "Returns, along a new last axis, the elements of x whose index on axis2 is that on axis1 plus offset. In linalg those are the last two axes.",
		Params: params{
			xParam, param("offset", bridge.KindInt).Or(0), param("axis1", bridge.KindInt).Or(0),
			param("axis2", bridge.KindInt).Or(1),
		},
		Samples: samples{{reals(5, 3), -1}, {reals(2, 3, 2), 0, -1, 0}},
	})
	register(&record{
		Name: "lerp", Go: "Lerp", Python: mainAndMethod, Define: defineLerp,
		Doc:     "Returns input + weight * (end - input), exactly at the weights 0 and 1.",
		Params:  params{inputParam, tensorParam("end"), param("weight", bridge.KindOperand)},
		Samples: samples{{reals(5, 2), reals(2), 0.7}, {reals(3), reals(3), reals(3)}},
	})
	register(&record{
		Name: "median", Go: "Median", Python: inMain, Handwritten: "input, axis=None, keepdims=False",
		Effects: takesAlongAnAxis.Always, Gathers: "always",
		Doc:    "Returns the lower of the middle elements of input, or NaN if it has one. With an axis, Python gives the values and their indices.",
		Params: params{inputParam}, Samples: samples{{reals(5, 2)}}, Define: defineMedian,
	})
	register(&record{
		Name: "median_along", Called: "median", Go: "MedianAlong", Results: 2,
		Effects: takesAlongAnAxis.Always, Define: defineMedianAlong,
		Doc:     "Returns the lower of the middle elements of input along an axis, or a NaN, and its index.",
		Params:  params{inputParam, param("axis", bridge.KindInt), keepdimsParam},
		Samples: samples{{reals(2, 5), 1}, {reals(4, 2), 0, true}},
	})
	unary(elementwise{
		name: "erfinv", doc: "Returns the inverse of erf.", toFloat: true, loops: floatLoops(math.Erfinv, nil),
		form: ofOne(erfinvForm), domain: [2]float64{-0.9, 0.9},
		grads: slopeOfResult(func(c *call, y *handle) *handle {
			return c.Mul(op.Exp(c, op.Square(c, y)), math.SqrtPi/2)
		}),
	})
}

// erfinvForm refines Winitzki's approximation by Halley's method.
func erfinvForm(x *node) *node {
	const a = 0.147
	size := magnitude(x)
	logarithm := log1pForm(size.Mul(-1)).Add(log1pForm(size))
	middle := logarithm.Div(2).Add(2 / (math.Pi * a))
	guess := prim.Map(prim.Maximum, middle.Mul(middle).Sub(logarithm.Div(a)).Sqrt().Sub(middle), 0).Sqrt()
	y := prim.Where(size.Lt(0.1), size.Mul(math.SqrtPi/2), guess)
	for range 3 {
		excess := prim.Where(size.Lt(0.5), prim.Map(prim.Erf, y).Sub(size), size.From(1).Sub(prim.Map(prim.Erfc, y)))
		y = y.Sub(excess.Div(y.Mul(y).Mul(-1).Exp().Mul(2 / math.SqrtPi).Add(y.Mul(excess))))
	}
	return copySignForm(prim.Where(size.Eq(1), math.Inf(1), y), x)
}

func defineIsClose(d *def) {
	rtol, atol, equalNaN, dtype := d.Float("rtol"), d.Float("atol"), d.Bool("equal_nan"), d.Promote(0, 1)
	if !(rtol >= 0 && atol >= 0) {
		fault.Raise(fault.Value, "rtol and atol must not be negative, got %v and %v", rtol, atol)
	}
	broadcastOperands(d)
	d.Expand(func(c *call) *handle {
		if dtype.IsInteger() && rtol == 0 && atol < 1 {
			// Large integers that differ may be one float.
			return op.Equal(c, c.In(0), c.In(1))
		}
		wide := func(i int) *handle {
			t := c.Tensor(i)
			if t == nil {
				t = op.Full(c, []int{}, c.In(i), op.WithDType(dtype))
			}
			return asDType(c, settled(c, op.Detach(c, t)), exactFloat(dtype))
		}
		a, b := wide(0), wide(1)
		distance := op.Abs(c, c.Sub(a, b))
		isNear := op.LogicalAnd(c, op.IsFinite(c, distance),
			op.LessEqual(c, distance, c.Add(c.Mul(op.Abs(c, b), rtol), atol)))
		isSame := op.Equal(c, a, b)
		if equalNaN {
			isSame = op.LogicalOr(c, isSame, op.LogicalAnd(c, op.IsNaN(c, a), op.IsNaN(c, b)))
		}
		return op.LogicalOr(c, isNear, isSame)
	})
}

var largestFloats = map[tensor.DType]float64{
	tensor.Float16: 0x1.ffcp15, tensor.BFloat16: 0x1.fep127,
	tensor.Float32: math.MaxFloat32, tensor.Float64: math.MaxFloat64,
}

func defineNaNToNum(d *def) {
	dtype := d.In(0).DType
	instead := func(name string, usual float64) float64 {
		if d.Attr(name).IsNone() {
			return usual
		}
		return d.Float(name)
	}
	nan := instead("nan", 0)
	above := instead("posinf", largestFloats[dtype])
	below := instead("neginf", -largestFloats[dtype])
	d.Expand(func(c *call) *handle {
		x := settled(c, c.Tensor(0))
		if !dtype.IsFloat() {
			return op.AsType(c, x, dtype)
		}
		finite := op.Where(c, op.Equal(c, x, math.Inf(1)), above, op.Where(c, op.Equal(c, x, math.Inf(-1)), below, x))
		return op.Where(c, op.IsNaN(c, x), nan, finite)
	})
}

func defineDiagonal(d *def) {
	requireDims(d, 0, 2)
	x := d.In(0)
	rows, columns := d.Axis("axis1", x.NDim()), d.Axis("axis2", x.NDim())
	if rows == columns {
		fault.Raise(fault.Value, "axis1 and axis2 must differ, got %d and %d", d.Int("axis1"), d.Int("axis2"))
	}
	offset := min(max(d.Int("offset"), -x.Shape[rows]), x.Shape[columns])
	first := []int{max(-offset, 0), max(offset, 0)}
	count := min(x.Shape[rows]-first[0], x.Shape[columns]-first[1])
	order := append(except(sequence(x.NDim()), []int{rows, columns}), rows, columns)
	d.Expand(func(c *call) *handle {
		run := func(start int) *handle { return op.Arange(c, start, op.WithStop(start+count)) }
		return op.GetItem(c, op.PermuteDims(c, c.Tensor(0), order),
			append(along(x.NDim()-2, run(first[0])), run(first[1])))
	})
}

func defineLerp(d *def) {
	requireFloat(d, 0)
	requireFloat(d, 1)
	broadcastOperands(d)
	dtype := d.Promote(0, 1)
	if d.In(2).NDim() > 0 {
		dtype = d.Promote(0, 1, 2)
	}
	d.Expand(func(c *call) *handle {
		wide := func(i int) *handle { return asDType(c, settled(c, c.Tensor(i)), dtype.Compute()) }
		start, end := wide(0), wide(1)
		way := c.Sub(end, start)
		if weight, isNumber := c.In(2).(tensor.Scalar); isNumber && math.Abs(weight.Float()) < 0.5 {
			return asDType(c, c.Add(start, c.Mul(way, weight.Float())), dtype)
		} else if isNumber {
			return asDType(c, c.Sub(end, c.Mul(way, 1-weight.Float())), dtype)
		}
		weight := wide(2)
		return asDType(c, op.Where(c, op.Less(c, op.Abs(c, weight), 0.5), c.Add(start, c.Mul(way, weight)),
			c.Sub(end, c.Mul(way, c.Sub(1, weight)))), dtype)
	})
}

// middleOf returns the index of the median along an axis, which keeps length 1.
func middleOf(c *call, x *handle, axis int) *handle {
	along, kept := op.WithAxis(axis), op.WithKeepDims(true)
	middle := op.Narrow(c, op.ArgSort(c, x, along), axis, (x.Spec().Shape[axis]-1)/2, 1)
	if !x.Spec().DType.IsFloat() {
		return middle
	}
	isNaN := op.IsNaN(c, x)
	return op.Where(c, op.Any(c, isNaN, along, kept), op.ArgMax(c, isNaN, along, kept), middle)
}

func defineMedian(d *def) {
	x := d.In(0)
	if x.Shape.Size() == 0 && !x.DType.IsFloat() {
		fault.Raise(fault.Value, "input must have an element, got shape %v", x.Shape)
	}
	d.Expand(func(c *call) *handle {
		all := op.Flatten(c, replicated(c, c.Tensor(0)))
		if x.Shape.Size() == 0 {
			return op.Mean(c, all)
		}
		median := op.Reshape(c, op.Take(c, op.Detach(c, all), middleOf(c, op.Detach(c, all), 0)), []int{})
		if c.NoGrad || !all.RequiresGrad() {
			return median
		}
		// Equal elements share the gradient, as those of max do.
		isSame := op.LogicalOr(c, op.Equal(c, all, median), op.IsNaN(c, all))
		return op.Max(c, op.Where(c, isSame, all, math.Inf(-1)))
	})
}

func defineMedianAlong(d *def) {
	shape := asVector(d.In(0).Shape)
	axis, result := d.Axis("axis", len(shape)), d.In(0).Shape
	if shape[axis] == 0 {
		fault.Raise(fault.Value, "input must have an element along axis %d, got shape %v", axis, shape)
	}
	if len(result) > 0 {
		result = shape.With(axis, 1)
		if !d.Bool("keepdims") {
			result = slices.Delete(result, axis, axis+1)
		}
	}
	d.ExpandAll(func(c *call) []*handle {
		x := op.WholeAlong(c, op.Reshape(c, settled(c, c.Tensor(0)), shape), op.WithAxis(axis))
		index := middleOf(c, op.Detach(c, x), axis)
		return []*handle{
			op.Reshape(c, op.TakeAlongAxis(c, x, index, op.WithAxis(axis)), result), op.Reshape(c, index, result),
		}
	})
}
