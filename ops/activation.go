package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
)

func init() {
	unary(elementwise{
		name: "sigmoid", doc: "Returns 1 / (1 + exp(-x)).", python: []string{"mc", "F"}, toFloat: true,
		loops: floatLoops(kernel.Sigmoid, vector.Sigmoid),
		grads: slopeOfResult(func(c *call, y *handle) *handle { return c.Mul(y, c.Sub(1, y)) }),
	})
	unary(elementwise{
		name: "relu", goName: "ReLU", doc: "Returns x where it is positive, and 0 elsewhere.", python: inFunctional,
		loops: floatLoops(relu[float64], vector.ReLU).withIntegers(relu[int64], relu[uint64]),
		grads: []formula{{usesOut(0), func(c *call) *handle { return c.Op("where", c.Op("less_equal", c.Out(0), 0), 0, c.Grad) }}},
	})

	exact := activation("gelu_exact", floatLoops(kernel.GELU, vector.GELU), floatLoops(kernel.GELUSlope, vector.GELUSlope), geluCurvature)
	approximate := activation("gelu_tanh",
		floatLoops(kernel.GELUTanh, vector.GELUTanh), floatLoops(kernel.GELUTanhSlope, vector.GELUTanhSlope), geluTanhCurvature)
	register(&record{
		Name: "gelu", Go: "GELU", Python: inFunctional,
		Doc:     `Returns x times the normal distribution function of x, or with approximate="tanh", its tanh approximation.`,
		Params:  params{xParam, param("approximate", bridge.KindString).Or("none")},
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

// activation returns a float function whose derivative has a loop of its own, registered as a hidden op.
func activation(name string, value, slope loops, curvature func(c *call, x *handle) *handle) elementwise {
	unary(elementwise{
		name: name + "_slope", doc: "Returns the derivative of " + name + ".", hidden: true, toFloat: true,
		loops: slope, grads: slopeOfInput(curvature),
	})
	return elementwise{toFloat: true, loops: value, grads: slopeOfInput(func(c *call, x *handle) *handle { return c.Op(name+"_slope", x) })}
}

func geluCurvature(c *call, x *handle) *handle {
	squared := c.Op("square", x)
	return c.Mul(c.Mul(c.Op("exp", c.Mul(squared, -0.5)), kernel.NormalPeak), c.Sub(2, squared))
}

// geluTanhCurvature is the second derivative of x * sigmoid(u), with u cubic in x.
func geluTanhCurvature(c *call, x *handle) *handle {
	const linear, cubic = 2 * kernel.GELUTanhScale, 2 * kernel.GELUTanhScale * kernel.GELUTanhCubic
	squared := c.Op("square", x)
	s := c.Op("sigmoid", c.Mul(x, c.Add(linear, c.Mul(squared, cubic))))
	rate := c.Add(linear, c.Mul(squared, 3*cubic))
	bend := c.Mul(c.Mul(x, c.Op("square", rate)), c.Sub(1, c.Mul(s, 2)))
	return c.Mul(c.Mul(s, c.Sub(1, s)), c.Add(c.Add(c.Mul(rate, 2), c.Mul(squared, 6*cubic)), bend))
}
