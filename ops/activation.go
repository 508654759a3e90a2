package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
)

func init() {
	unary(elementwise{
		name: "sigmoid", doc: "Returns 1 / (1 + exp(-x)).", python: []string{"mc", "F"}, toFloat: true,
		form:  ofOne(sigmoidForm),
		loops: floatLoops(kernel.Sigmoid, vector.Sigmoid),
		grads: slopeOfResult(func(c *call, y *handle) *handle { return c.Mul(y, c.Sub(1, y)) }),
	})
	rectify := hiddenGrad("relu", kernel.ReLUGrad[float64], vector.ReLUGrad, reluGradForm, flat)
	elementwise{
		name: "relu", goName: "ReLU", doc: "Returns input where it is positive, and 0 elsewhere.", python: inFunctional,
		form:  ofOne(func(x *node) *node { return prim.Map(prim.Maximum, x, 0) }),
		loops: floatLoops(relu[float64], vector.ReLU).withIntegers(relu[int64], relu[uint64]),
		grads: []formula{{usesOut(0), func(c *call) *handle { return rectify(c, c.Out(0), c.Grad) }}},
	}.register(params{inputParam}, samples{{reals(5, 2)}})

	hiddenGrad("tanh", kernel.Chain[float64](kernel.TanhSlope), vector.TanhGrad,
		chained(tanhSlopeForm), formula{usesIn(0) | usesIn(1), func(c *call) *handle {
			return c.Mul(c.Mul(c.Grad, c.In(1)), c.Mul(c.In(0), -2))
		}})

	silu := activation("silu", siluCurve, floatLoops(kernel.SiLU, vector.SiLU),
		kernel.SiLUSlope, vector.SiLUGrad, siluCurvature)
	silu.goName, silu.doc, silu.python = "SiLU", "Returns input times its sigmoid.", inFunctional
	silu.register(params{inputParam}, samples{{reals(5, 2)}})

	exact := activation("gelu_exact", geluCurve, floatLoops(kernel.GELU, vector.GELU),
		kernel.GELUSlope, vector.GELUGrad, geluCurvature)
	approximate := activation("gelu_tanh", geluTanhCurve, floatLoops(kernel.GELUTanh, vector.GELUTanh),
		kernel.GELUTanhSlope, vector.GELUTanhGrad, geluTanhCurvature)
	register(&record{
		Name: "gelu", Go: "GELU", Python: inFunctional,
		Doc:     `Returns input times its normal distribution function, or with approximate="tanh", its tanh approximation.`,
		Params:  params{inputParam, param("approximate", bridge.KindString).Or("none")},
		Samples: samples{{reals(5, 2)}, {reals(7), "tanh"}},
		Define: func(d *def) {
			if d.Choice("approximate", "none", "tanh") == "tanh" {
				approximate.define(d)
			} else {
				exact.define(d)
			}
		},
	})
}

func relu[T kernel.Number](x T) T { return max(x, 0) }

// hiddenGrad registers the op that multiplies a gradient by a function's slope in one pass, and returns its call.
func hiddenGrad(
	function string, f64 func(out, a, grad []float64), f32 func(out, a, grad []float32), f elementForm, bend formula,
) func(c *call, x, grad *handle) *handle {
	var own *record
	run := func(c *call, x, grad *handle) *handle { return runFused(c, own, x, grad)[0] }
	own = elementwise{
		name: function + "_grad", hidden: true, toFloat: true,
		doc:   "Returns grad times the derivative of " + function + ", from x, which is its argument or its result.",
		loops: loops{f32: kernel.Binary(f32), f64: kernel.Binary(f64)}, form: f,
		grads: []formula{bend, {usesIn(0), func(c *call) *handle { return run(c, c.Tensor(0), c.Grad) }}},
	}.register(params{xParam, tensorParam("grad")}, samples{{reals(5, 2), reals(5, 2)}})
	return run
}

// activation returns a smooth function of floats, given its first two derivatives.
func activation(
	name string, forms curve, value loops, slope func(float64) float64,
	vectorGrad func(out, a, grad []float32), curvature func(c *call, x *handle) *handle,
) elementwise {
	grad := hiddenGrad(name, kernel.Chain[float64](slope), vectorGrad, chained(forms.slope),
		formula{usesIn(0) | usesIn(1), func(c *call) *handle {
			return c.Mul(c.Mul(c.Grad, c.In(1)), curvature(c, widened(c, c.Tensor(0))))
		}})
	return elementwise{
		name: name, toFloat: true, loops: value, form: ofOne(forms.value),
		grads: []formula{{usesIn(0), func(c *call) *handle { return grad(c, c.Tensor(0), c.Grad) }}},
	}
}

func siluCurvature(c *call, x *handle) *handle {
	s := op.Sigmoid(c, x)
	return c.Mul(c.Mul(s, c.Sub(1, s)), c.Add(2, c.Mul(x, c.Sub(1, c.Mul(s, 2)))))
}

func geluCurvature(c *call, x *handle) *handle {
	squared := op.Square(c, x)
	return c.Mul(c.Mul(op.Exp(c, c.Mul(squared, -0.5)), kernel.NormalPeak), c.Sub(2, squared))
}

// geluTanhCurvature is the second derivative of x * sigmoid(u), with u cubic in x.
func geluTanhCurvature(c *call, x *handle) *handle {
	const linear, cubic = 2 * kernel.GELUTanhScale, 2 * kernel.GELUTanhScale * kernel.GELUTanhCubic
	squared := op.Square(c, x)
	s := op.Sigmoid(c, c.Mul(x, c.Add(linear, c.Mul(squared, cubic))))
	rate := c.Add(linear, c.Mul(squared, 3*cubic))
	bend := c.Mul(c.Mul(x, op.Square(c, rate)), c.Sub(1, c.Mul(s, 2)))
	return c.Mul(c.Mul(s, c.Sub(1, s)), c.Add(c.Add(c.Mul(rate, 2), c.Mul(squared, 6*cubic)), bend))
}
