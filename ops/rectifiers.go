package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
)

// These are made of other ops. At a kink, each has the slope that PyTorch gives it.

func floatParam(name string, value float64) bridge.Param {
	return param(name, bridge.KindFloat).Or(value)
}

// rectifier registers a function of each element, whose steps take a float of 32 bits or more, and its settings.
func rectifier(name, goName, doc string, settings params, steps func(c *call, x *handle, settings []float64) *handle) {
	register(&record{
		Name: name, Go: goName, Python: inFunctional, Doc: doc, Params: append(params{inputParam}, settings...),
		Samples: samples{{within(-4, 7, 5, 2)}},
		Define: func(d *def) {
			requireFloat(d, 0)
			dtype, values := d.In(0).DType, make([]float64, len(settings))
			for i, p := range settings {
				values[i] = d.Float(p.Name)
			}
			d.Expand(func(c *call) *handle {
				return asDType(c, steps(c, widened(c, settled(c, c.Tensor(0))), values), dtype)
			})
		},
	})
}

// limited is clip with no slope at the ends.
func limited(c *call, x *handle, low, high float64) *handle {
	return op.Where(c, op.LessEqual(c, x, low), low, op.Where(c, op.GreaterEqual(c, x, high), high, x))
}

// softened returns log(1 + exp(x)).
func softened(c *call, x *handle) *handle {
	isPositive := op.Greater(c, x, 0)
	return c.Add(op.Where(c, isPositive, x, 0), op.Log1p(c, op.Exp(c, op.Where(c, isPositive, op.Negative(c, x), x))))
}

func hardSigmoid(c *call, x *handle, _ []float64) *handle {
	return c.Div(limited(c, c.Add(x, 3), 0, 6), 6)
}

func init() {
	rectifier("leaky_relu", "LeakyReLU", "Returns input where it is positive, and negative_slope times it elsewhere.",
		params{floatParam("negative_slope", 0.01)},
		func(c *call, x *handle, slope []float64) *handle {
			return op.Where(c, op.Greater(c, x, 0), x, c.Mul(x, slope[0]))
		})
	rectifier("elu", "ELU", "Returns input where it is positive, and alpha * (exp(input) - 1) elsewhere.",
		params{floatParam("alpha", 1)},
		func(c *call, x *handle, alpha []float64) *handle {
			isPositive := op.Greater(c, x, 0)
			return op.Where(c, isPositive, x, c.Mul(op.Expm1(c, op.Where(c, isPositive, 0, x)), alpha[0]))
		})
	rectifier("softplus", "Softplus",
		"Returns log(1 + exp(beta * input)) / beta, or input where beta times it is above the threshold.",
		params{floatParam("beta", 1), floatParam("threshold", 20)},
		func(c *call, x *handle, settings []float64) *handle {
			z := c.Mul(x, settings[0])
			return op.Where(c, op.Greater(c, z, settings[1]), x, c.Div(softened(c, z), settings[0]))
		})
	rectifier("logsigmoid", "LogSigmoid", "Returns the logarithm of the sigmoid of input.", nil,
		func(c *call, x *handle, _ []float64) *handle { return op.Negative(c, softened(c, op.Negative(c, x))) })
	rectifier("hardtanh", "HardTanh", "Returns input, limited to the range from min_val to max_val.",
		params{floatParam("min_val", -1), floatParam("max_val", 1)},
		func(c *call, x *handle, ends []float64) *handle {
			if !(ends[0] <= ends[1]) {
				fault.Raise(fault.Value, "min_val must not be above max_val, got %v and %v", ends[0], ends[1])
			}
			return limited(c, x, ends[0], ends[1])
		})
	rectifier("relu6", "ReLU6", "Returns input, limited to the range from 0 to 6.", nil,
		func(c *call, x *handle, _ []float64) *handle { return limited(c, x, 0, 6) })
	rectifier("hardsigmoid", "HardSigmoid",
		"Returns input / 6 + 1/2, limited to the range from 0 to 1.", nil, hardSigmoid)
	rectifier("hardswish", "HardSwish", "Returns input times its hardsigmoid.", nil,
		func(c *call, x *handle, _ []float64) *handle { return c.Mul(x, hardSigmoid(c, x, nil)) })

	register(&record{
		Name: "glu", Go: "GLU", Python: inFunctional, TakesDim: true,
		Doc:    "Returns the first half of input along an axis, times the sigmoid of the second.",
		Params: params{inputParam, lastAxisParam}, Samples: samples{{reals(5, 4)}, {reals(6), 0}}, Define: defineGLU,
	})
	secondAxis := param("axis", bridge.KindInts).Or(1)
	register(&record{
		Name: "normalize", Go: "Normalize", Python: inFunctional, TakesDim: true,
		Doc:     "Returns input divided by its p-norm along the axes, or by eps if that is more.",
		Params:  params{inputParam, floatParam("p", 2), secondAxis, floatParam("eps", 1e-12)},
		Samples: samples{{reals(5, 2)}, {reals(7), 1, 0}},
		Define: func(d *def) {
			requireFloat(d, 0)
			dtype, axes, p, eps := d.In(0).DType, axesOrNone(d, d.In(0).NDim()), d.Float("p"), d.Float("eps")
			d.Expand(func(c *call) *handle {
				return asDType(c, unitVectors(c, widened(c, settled(c, c.Tensor(0))), axes, p, eps), dtype)
			})
		},
	})
	register(&record{
		Name: "cosine_similarity", Go: "CosineSimilarity", Python: inFunctional, TakesDim: true,
		Doc: "Returns the cosine of the angle between x1 and x2, which broadcast, along an axis. A length counts as eps at least.",
		Params: params{
			tensorParam("x1"), tensorParam("x2"), param("axis", bridge.KindInt).Or(1), floatParam("eps", 1e-8),
		},
		Samples: samples{{reals(5, 3), reals(3)}}, Define: defineCosineSimilarity,
	})
}

// axesOrNone reads the axis attribute. As in PyTorch, a 0-d tensor has the axes 0 and -1, which stand for none.
func axesOrNone(d *def, ndim int) []int {
	axes := d.Axes("axis", max(ndim, 1))
	return axes[:min(ndim, len(axes))]
}

func unitVectors(c *call, x *handle, axes []int, p, eps float64) *handle {
	lengths := op.VectorNorm(c, x, op.WithAxes(axes), op.WithKeepDims(true), op.WithOrd(p))
	return c.Div(x, op.Where(c, op.Less(c, lengths, eps), eps, lengths))
}

func defineGLU(d *def) {
	requireFloat(d, 0)
	x, axis := d.In(0), d.Axis("axis", d.In(0).NDim())
	half := x.Shape[axis] / 2
	if x.Shape[axis]%2 != 0 {
		fault.Raise(fault.Value, "input must have an even length on axis %d, got shape %v", axis, x.Shape)
	}
	d.Expand(func(c *call) *handle {
		wide := widened(c, settled(c, c.Tensor(0)))
		return asDType(c, c.Mul(op.Narrow(c, wide, axis, 0, half), op.Sigmoid(c, op.Narrow(c, wide, axis, half, half))),
			x.DType)
	})
}

func defineCosineSimilarity(d *def) {
	requireFloat(d, 0)
	requireFloat(d, 1)
	shape, dtype, eps := broadcastOperands(d), d.Promote(0, 1), d.Float("eps")
	axes := axesOrNone(d, len(shape))
	d.Expand(func(c *call) *handle {
		unit := func(i int) *handle {
			return unitVectors(c, op.BroadcastTo(c, asDType(c, settled(c, c.Tensor(i)), dtype.Compute()), shape),
				axes, 2, eps)
		}
		return asDType(c, op.Sum(c, c.Mul(unit(0), unit(1)), op.WithAxes(axes)), dtype)
	})
}
