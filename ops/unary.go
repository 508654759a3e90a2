package ops

import (
	"math"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
)

var positive = [2]float64{0.2, 2}

// slopeOfInput is the gradient of an op whose derivative is a function of its input.
func slopeOfInput(slope func(c *call, x *handle) *handle) []formula {
	return []formula{{usesIn(0), func(c *call) *handle { return c.Mul(c.Grad, slope(c, c.Tensor(0))) }}}
}

// slopeOfResult is the gradient of an op whose derivative is a function of its result.
func slopeOfResult(slope func(c *call, y *handle) *handle) []formula {
	return []formula{{usesOut(0), func(c *call) *handle { return c.Mul(c.Grad, slope(c, c.Out(0))) }}}
}

// withIntegers adds the integer loops.
func (l loops) withIntegers(signed func(int64) int64, unsigned func(uint64) uint64) loops {
	l.signed, l.unsigned = kernel.Each(signed), kernel.Each(unsigned)
	return l
}

func negative[T kernel.Number](x T) T { return -x }

func unchanged[T any](x T) T { return x }

func nothing[T kernel.Number](T) T { return 0 }

func square[T kernel.Number](x T) T { return x * x }

func sign[T kernel.Number](x T) T {
	var one T = 1
	switch {
	case x > 0:
		return one
	case x < 0:
		return -one
	case x == 0:
		return 0
	default:
		return x
	}
}

func init() {
	unary(elementwise{
		name: "negative", goName: "Neg", doc: "Returns -x.", linear: linearInAll, grads: []formula{negate},
		form:  ofOne(negativeForm),
		loops: floatLoops(negative[float64], vector.Negative).withIntegers(negative[int64], negative[uint64]),
	})
	for name, what := range map[string]string{
		"positive": "+x", "real": "the real part of x, which is x", "conj": "the conjugate of x, which is x",
	} {
		unary(elementwise{
			name: name, doc: "Returns " + what + ".", linear: linearInAll,
			grads: []formula{passOn}, form: ofOne(unchanged[*node]),
			loops: floatLoops(unchanged[float64], func(out, a []float32) { copy(out, a) }).
				withIntegers(unchanged[int64], unchanged[uint64]),
		})
	}
	unary(elementwise{
		name: "imag", doc: "Returns the imaginary part of x, which is 0.", linear: linearInAll, grads: []formula{flat},
		form:  ofOne(func(x *node) *node { return prim.Full(x.DType, x.Shape, 0) }),
		loops: floatLoops(nothing[float64], nil).withIntegers(nothing[int64], nothing[uint64]),
	})
	unary(elementwise{
		name: "abs", doc: "Returns the absolute value of x.",
		form: ofOne(absForm),
		loops: floatLoops(math.Abs, vector.Abs).
			withIntegers(func(x int64) int64 { return max(x, -x) }, unchanged[uint64]),
		grads: slopeOfInput(func(c *call, x *handle) *handle { return op.Sign(c, x) }),
	})
	unary(elementwise{
		name: "sign", doc: "Returns -1, 0 or 1 for the sign of x, and NaN for NaN.",
		grads: []formula{flat}, form: ofOne(signForm),
		loops: floatLoops(sign[float64], nil).withIntegers(sign[int64], sign[uint64]),
	})
	unary(elementwise{
		name: "square", doc: "Returns x * x.",
		form: ofOne(func(x *node) *node { return x.Mul(x) }),
		loops: floatLoops(square[float64], func(out, a []float32) { vector.Multiply(out, a, a) }).
			withIntegers(square[int64], square[uint64]),
		grads: slopeOfInput(func(c *call, x *handle) *handle { return c.Mul(x, 2) }),
	})
	unary(elementwise{
		name: "sqrt", doc: "Returns the square root of x.", toFloat: true,
		domain: positive, loops: floatLoops(math.Sqrt, vector.Sqrt),
		form:  primitive(prim.Sqrt),
		grads: slopeOfResult(func(c *call, y *handle) *handle { return c.Div(0.5, y) }),
	})
	unary(elementwise{
		name: "exp", doc: "Returns e to the power x.", toFloat: true, loops: floatLoops(exp, vector.Exp),
		form:  primitive(prim.Exp),
		grads: slopeOfResult(func(_ *call, y *handle) *handle { return y }),
	})
	unary(elementwise{
		name: "log", doc: "Returns the natural logarithm of x.", toFloat: true,
		domain: positive, loops: floatLoops(naturalLog, vector.Log),
		form:  primitive(prim.Log),
		grads: []formula{{usesIn(0), func(c *call) *handle { return c.Div(c.Grad, c.In(0)) }}},
	})
	unary(elementwise{
		name: "sin", doc: "Returns the sine of x.", toFloat: true, loops: floatLoops(math.Sin, vector.Sin),
		form:  primitive(prim.Sin),
		grads: slopeOfInput(func(c *call, x *handle) *handle { return op.Cos(c, x) }),
	})
	unary(elementwise{
		name: "cos", doc: "Returns the cosine of x.", toFloat: true, loops: floatLoops(math.Cos, vector.Cos),
		form:  primitive(prim.Cos),
		grads: slopeOfInput(func(c *call, x *handle) *handle { return op.Negative(c, op.Sin(c, x)) }),
	})
	unary(elementwise{
		name: "tanh", doc: "Returns the hyperbolic tangent of x.", toFloat: true,
		loops: floatLoops(math.Tanh, vector.Tanh),
		form:  primitive(prim.Tanh),
		grads: []formula{{usesOut(0), func(c *call) *handle { return op.TanhGrad(c, c.Out(0), c.Grad) }}},
	})
	unary(elementwise{
		name: "erf", doc: "Returns the error function of x.", toFloat: true, loops: floatLoops(math.Erf, vector.Erf),
		form: primitive(prim.Erf),
		grads: slopeOfInput(func(c *call, x *handle) *handle {
			return c.Mul(op.Exp(c, op.Negative(c, op.Square(c, x))), 2/math.SqrtPi)
		}),
	})
}

// flat is the gradient of a step function.
var flat = formula{0, func(c *call) *handle { return c.Like(0) }}
