package ops

import (
	"math"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
)

// pairLoops serves a function of two floats. Float32 is computed in float64.
func pairLoops(f func(x, y float64) float64) loops {
	return loops{
		f32: kernel.EachPair(func(x, y float32) float32 { return float32(f(float64(x), float64(y))) }),
		f64: kernel.EachPair(f),
	}
}

// smooth registers a function of one float, whose slope is a function of its input.
func smooth(
	name, what string, f func(float64) float64, form elementForm,
	domain [2]float64, slope func(c *call, x *handle) *handle,
) {
	unary(elementwise{
		name: name, doc: "Returns " + what + ".", toFloat: true, domain: domain, loops: floatLoops(f, nil),
		form: form, grads: slopeOfInput(slope),
	})
}

func init() {
	var anywhere, insideOne, aboveOne = [2]float64{}, [2]float64{-0.9, 0.9}, [2]float64{1.2, 3}
	// This form keeps its precision near 1 and -1.
	oneLessSquare := func(c *call, x *handle) *handle { return c.Mul(c.Sub(1, x), c.Add(1, x)) }
	smooth("acos", "the inverse cosine of x", acos, ofOne(acosForm), insideOne,
		func(c *call, x *handle) *handle { return op.Negative(c, op.Rsqrt(c, oneLessSquare(c, x))) })
	smooth("asin", "the inverse sine of x", asin, ofOne(asinForm), insideOne,
		func(c *call, x *handle) *handle { return op.Rsqrt(c, oneLessSquare(c, x)) })
	smooth("atan", "the inverse tangent of x", math.Atan, ofOne(atanForm), anywhere,
		func(c *call, x *handle) *handle { return c.Div(1, c.Add(op.Square(c, x), 1)) })
	smooth("acosh", "the inverse hyperbolic cosine of x", math.Acosh, ofOne(acoshForm), aboveOne,
		func(c *call, x *handle) *handle { return c.Mul(op.Rsqrt(c, c.Sub(x, 1)), op.Rsqrt(c, c.Add(x, 1))) })
	smooth("asinh", "the inverse hyperbolic sine of x", math.Asinh, ofOne(asinhForm), anywhere,
		func(c *call, x *handle) *handle { return c.Div(1, op.Hypot(c, x, 1)) })
	smooth("atanh", "the inverse hyperbolic tangent of x", math.Atanh, ofOne(atanhForm), insideOne,
		func(c *call, x *handle) *handle { return c.Div(1, oneLessSquare(c, x)) })
	smooth("cosh", "the hyperbolic cosine of x", cosh, ofOne(coshForm), anywhere,
		func(c *call, x *handle) *handle { return op.Sinh(c, x) })
	smooth("sinh", "the hyperbolic sine of x", sinh, ofOne(sinhForm), anywhere,
		func(c *call, x *handle) *handle { return op.Cosh(c, x) })
	smooth("tan", "the tangent of x", math.Tan, primitive(prim.Tan), insideOne,
		func(c *call, x *handle) *handle { return c.Add(op.Square(c, op.Tan(c, x)), 1) })
	smooth("expm1", "exp(x) - 1, precisely also near 0", math.Expm1, primitive(prim.Expm1), anywhere,
		func(c *call, x *handle) *handle { return op.Exp(c, x) })
	smooth("log1p", "log(1 + x), precisely also near 0", math.Log1p, primitive(prim.Log1p), positive,
		func(c *call, x *handle) *handle { return c.Div(1, c.Add(x, 1)) })
	smooth("log2", "the base 2 logarithm of x", log2, ofOne(logarithmForm(2)), positive,
		func(c *call, x *handle) *handle { return c.Div(math.Log2E, x) })
	smooth("log10", "the base 10 logarithm of x", log10, ofOne(logarithmForm(10)), positive,
		func(c *call, x *handle) *handle { return c.Div(math.Log10E, x) })

	unary(elementwise{
		name: "reciprocal", doc: "Returns 1 / x.", toFloat: true, domain: positive,
		form:  ofOne(func(x *node) *node { return x.Into(1) }),
		loops: floatLoops(func(x float64) float64 { return 1 / x }, reciprocals),
		grads: slopeOfResult(func(c *call, y *handle) *handle { return op.Negative(c, op.Square(c, y)) }),
	})
	unary(elementwise{
		name: "rsqrt", doc: "Returns 1 / sqrt(x).", toFloat: true, domain: positive,
		form: ofOne(func(x *node) *node { return x.Sqrt().Into(1) }),
		loops: floatLoops(func(x float64) float64 { return 1 / math.Sqrt(x) }, func(out, a []float32) {
			vector.Sqrt(out, a)
			reciprocals(out, out)
		}),
		grads: slopeOfResult(func(c *call, y *handle) *handle { return c.Mul(c.Mul(y, -0.5), op.Square(c, y)) }),
	})
	binary(elementwise{
		name: "atan2", doc: "Returns the angle of the point (x2, x1), in radians.", toFloat: true, domain: positive,
		// The sign would be lost where the quotient underflows.
		loops: pairLoops(func(y, x float64) float64 { return math.Copysign(math.Atan2(y, x), y) }),
		form:  primitive(prim.Atan2), grads: []formula{angleGrad(1, 1), angleGrad(0, -1)},
	})
	binary(elementwise{
		name: "hypot", doc: "Returns sqrt(x1 * x1 + x2 * x2), without overflow on the way.",
		toFloat: true, domain: positive,
		loops: pairLoops(math.Hypot), form: ofTwo(hypotForm), grads: []formula{legGrad(0), legGrad(1)},
	})
	binary(elementwise{
		name: "logaddexp", goName: "LogAddExp",
		doc: "Returns log(exp(x1) + exp(x2)), without overflow on the way.", toFloat: true,
		loops: pairLoops(logAddExp), form: ofTwo(logAddExpForm), grads: []formula{logShareGrad(0), logShareGrad(1)},
	})
}

var onesTile = func() (tile [256]float32) {
	kernel.Fill(tile[:], 1)
	return tile
}()

func reciprocals(out, a []float32) {
	for start := 0; start < len(a); start += len(onesTile) {
		n := min(len(onesTile), len(a)-start)
		vector.Divide(out[start:start+n], onesTile[:n], a[start:start+n])
	}
}

// The standard library's versions of the next eight lose digits near 1, overflow early, or misread subnormals.

func acos(x float64) float64 { return 2 * math.Atan2(math.Sqrt(1-x), math.Sqrt(1+x)) }

func asin(x float64) float64 { return math.Atan2(x, math.Sqrt((1-x)*(1+x))) }

// From here on, exp(x) is close to overflow and exp(-x) is nothing beside it.
const hugeExponent = 700

func exp(x float64) float64 {
	if x > hugeExponent {
		return math.Exp(x-1) * math.E
	}
	return math.Exp(x)
}

func naturalLog(x float64) float64 {
	if x < 0x1p-1022 {
		return math.Log(x*0x1p54) - 54*math.Ln2
	}
	return math.Log(x)
}

func cosh(x float64) float64 {
	if math.Abs(x) > hugeExponent {
		root := math.Exp(math.Abs(x) / 2)
		return root / 2 * root
	}
	return math.Cosh(x)
}

func sinh(x float64) float64 {
	if math.Abs(x) > hugeExponent {
		return math.Copysign(cosh(x), x)
	}
	return math.Sinh(x)
}

func log2(x float64) float64 {
	if x > 0.5 && x < 2 {
		return math.Log(x) * math.Log2E
	}
	return math.Log2(x)
}

func log10(x float64) float64 {
	y := log2(x) * (math.Ln2 / math.Ln10)
	if whole := math.Round(y); math.Abs(y-whole) < 1e-12 && math.Pow10(int(whole)) == x {
		return whole
	}
	return y
}

func logAddExp(x, y float64) float64 {
	if x == y {
		return x + math.Ln2
	}
	if math.IsNaN(x) || math.IsNaN(y) {
		return math.NaN()
	}
	return max(x, y) + math.Log1p(math.Exp(-math.Abs(x-y)))
}

// nonZeroOr1 makes a divisor safe where the dividend is zero as well.
func nonZeroOr1(c *call, t *handle) *handle { return op.Where(c, op.Equal(c, t, 0), 1, t) }

func angleGrad(other, sign int) formula {
	return formula{usesIn(0) | usesIn(1), func(c *call) *handle {
		radius := nonZeroOr1(c, op.Hypot(c, c.In(0), c.In(1)))
		return c.Mul(c.Mul(c.Grad, sign), c.Div(c.Div(c.In(other), radius), radius))
	}}
}

func legGrad(operand int) formula {
	return formula{usesIn(operand) | usesOut(0), func(c *call) *handle {
		return c.Mul(c.Grad, c.Div(c.In(operand), nonZeroOr1(c, c.Out(0))))
	}}
}

func logShareGrad(operand int) formula {
	return formula{usesIn(0) | usesIn(1), func(c *call) *handle {
		own, other := c.In(operand), c.In(1-operand)
		// Equal infinities share the gradient, as equal numbers do.
		tied := op.LogicalAnd(c, op.Equal(c, own, other), op.IsInf(c, c.Tensor(operand)))
		return c.Mul(c.Grad, op.Sigmoid(c, op.Where(c, tied, 0, c.Sub(own, other))))
	}}
}
