package compile

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op/ref"
)

// These rules recognise layers that are spelled out in plain ops.

// perRow matches a reduction of the last axis that keeps it.
func perRow(reduction *autograd.Op, operand pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		var n *node
		return provided(isNode(&n, reduction, operand), "a reduction is not along the last axis", func() bool {
			return alongLastAxis(n) && n.attr("keepdims").Scalar.Bits() != 0 &&
				(reduction != ref.Var || n.attr("correction").Scalar.Float() == 0)
		})(m, a, rest)
	}
}

func spelledLayerNorm(root *value) (pattern, func() []*node) {
	var x, gain, bias *value
	var eps float64
	input := cast(bind(&x))
	centred := is(ref.Subtract, input, perRow(ref.Mean, input))
	scaled := overDeviation(centred, either(meanSquare(centred), perRow(ref.Var, input)), &eps, &gain)
	shifted := cast(either(commutes(ref.Add, scaled, cast(bind(&bias))), scaled))
	fits := func() bool { return eps >= 0 && isRowOf(x, gain) && isRowOf(x, bias) }
	return inDTypeOf(root, provided(shifted, "the gain or the bias is not one row", fits), &x, &gain, &bias),
		func() []*node {
			return []*node{apply(root, ref.LayerNorm, x, x.spec.Shape[x.spec.NDim()-1:], gain, bias, eps)}
		}
}

func spelledRMSNorm(root *value) (pattern, func() []*node) {
	var x, gain *value
	var eps float64
	var call *node
	input := cast(bind(&x))
	bare := provided(isNode(&call, ref.RMSNorm, input), "a norm has a gain already", func() bool {
		return call.attr("weight").IsNone() && len(call.attr("normalized_shape").Ints()) == 1
	})
	scaled := cast(either(overDeviation(input, meanSquare(input), &eps, &gain),
		commutes(ref.Multiply, cast(bare), cast(bind(&gain)))))
	fits := func() bool { return eps >= 0 && isRowOf(x, gain) }
	return inDTypeOf(root, provided(scaled, "the gain is not one row", fits), &x, &gain), func() []*node {
		given := bridge.Pack(eps)
		if call != nil {
			given = call.attr("eps")
		}
		return []*node{apply(root, ref.RMSNorm, x, x.spec.Shape[x.spec.NDim()-1:], gain, given)}
	}
}

func isRowOf(x, row *value) bool {
	return row == nil || row.spec.Shape.Equal(x.spec.Shape[x.spec.NDim()-1:])
}

func meanSquare(x pattern) pattern {
	return perRow(ref.Mean, either(is(ref.Multiply, x, x), is(ref.Square, x), is(ref.Pow, x, exactly(2))))
}

// overDeviation matches x divided by the root of a spread plus eps, perhaps times a gain.
func overDeviation(x, spread pattern, eps *float64, gain **value) pattern {
	variance, by := commutes(ref.Add, spread, number(eps)), cast(bind(gain))
	deviation := either(is(ref.Sqrt, variance), is(ref.Pow, variance, exactly(0.5)))
	inverse := cast(either(is(ref.Rsqrt, variance), is(ref.Pow, variance, exactly(-0.5)),
		is(ref.Divide, exactly(1), deviation), is(ref.Reciprocal, deviation)))
	over := func(p pattern) pattern {
		return either(is(ref.Divide, p, cast(deviation)), commutes(ref.Multiply, p, inverse))
	}
	return either(commutes(ref.Multiply, cast(over(x)), by), over(commutes(ref.Multiply, x, by)), over(x))
}

func spelledSiLU(root *value) (pattern, func() []*node) {
	var x *value
	negated := either(is(ref.Negative, bind(&x)), commutes(ref.Multiply, bind(&x), exactly(-1)))
	product := either(commutes(ref.Multiply, is(ref.Sigmoid, bind(&x)), bind(&x)),
		is(ref.Divide, bind(&x), commutes(ref.Add, exactly(1), is(ref.Exp, negated))))
	return inDTypeOf(root, product, &x), func() []*node { return []*node{apply(root, ref.SiLU, x)} }
}

func spelledSoftmax(root *value) (pattern, func() []*node) {
	var x *value
	weights := is(ref.Exp, is(ref.Subtract, bind(&x), perRow(ref.Max, bind(&x))))
	shares := is(ref.Divide, weights, perRow(ref.Sum, weights))
	return inDTypeOf(root, shares, &x), func() []*node { return []*node{apply(root, ref.Softmax, x, -1)} }
}

func spelledReLU(root *value) (pattern, func() []*node) {
	var x *value
	clipped := commutes(ref.Maximum, bind(&x), exactly(0))
	return inDTypeOf(root, clipped, &x), func() []*node { return []*node{apply(root, ref.ReLU, x)} }
}

func spelledGELU(root *value) (pattern, func() []*node) {
	var x *value
	var factor float64
	var argument polynomial
	var approximate string
	curve := func(op *autograd.Op, want polynomial) pattern {
		isNear := func() bool { return argument.isNear(want) }
		return is(op, provided(polynomialOf(&x, &argument, 8), "the constants are not GELU's", isNear))
	}
	gate := commutes(ref.Add, exactly(1), either(
		setting(&approximate, "none", curve(ref.Erf, polynomial{1: 1 / math.Sqrt2})),
		setting(&approximate, "tanh", curve(ref.Tanh,
			polynomial{1: kernel.GELUTanhScale, 3: kernel.GELUTanhScale * kernel.GELUTanhCubic}))))
	factor = 1
	product := scaledBy(&factor, commutes(ref.Multiply, scaledBy(&factor, bind(&x)), scaledBy(&factor, gate)))
	return inDTypeOf(root, provided(product, "the constants are not GELU's", func() bool { return factor == 0.5 }), &x),
		func() []*node { return []*node{apply(root, ref.GELU, x, approximate)} }
}

// scaling returns the operand and the factor of a node that multiplies or divides by a number.
func scaling(n *node) (operand bridge.Arg, factor float64, ok bool) {
	switch {
	case n == nil:
	case n.op == ref.Multiply && n.args[0].IsScalar():
		operand, factor = n.args[1], n.args[0].Scalar.Float()
	case n.op == ref.Multiply && n.args[1].IsScalar():
		operand, factor = n.args[0], n.args[1].Scalar.Float()
	case n.op == ref.Divide && n.args[1].IsScalar():
		operand, factor = n.args[0], 1/n.args[1].Scalar.Float()
	}
	return operand, factor, factor != 0 && !math.IsInf(factor, 0) && !math.IsNaN(factor)
}

// mostScalings keeps a pass from walking a long chain of products again from each of its links.
const mostScalings = 8

// scaledBy matches p times some numbers, by which it multiplies the factor.
func scaledBy(factor *float64, p pattern) pattern { return scaledAtMost(mostScalings, factor, p) }

func scaledAtMost(times int, factor *float64, p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		if p(m, a, rest) {
			return true
		}
		n := producer(a)
		operand, by, ok := scaling(n)
		return ok && times > 0 && m.cover(n, func() bool {
			return assume(factor, *factor*by, func() bool { return scaledAtMost(times-1, factor, p)(m, operand, rest) })
		})
	}
}

// polynomial has the coefficient of each power up to the third.
type polynomial [4]float64

// isNear allows for constants that were written with seven digits.
func (p polynomial) isNear(want polynomial) bool {
	return slices.EqualFunc(p[:], want[:], func(a, b float64) bool { return math.Abs(a-b) <= 2e-7*math.Abs(b) })
}

func (p polynomial) times(q polynomial) (product polynomial) {
	for i, a := range p {
		for j, b := range q {
			if i+j < len(product) {
				product[i+j] += a * b
			} else if a*b != 0 {
				return polynomial{math.NaN()}
			}
		}
	}
	return product
}

// polynomialOf matches sums and products of numbers and x, which is already bound or is bound first, up to some depth.
func polynomialOf(x **value, result *polynomial, depth int) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		n := producer(a)
		switch {
		case a.IsScalar():
			return assume(result, polynomial{a.Scalar.Float()}, rest)
		case bind(x)(m, a, func() bool { return assume(result, polynomial{1: 1}, rest) }):
			return true
		case n == nil || depth == 0:
			return false
		}
		var p, q polynomial
		left, right := polynomialOf(x, &p, depth-1), polynomialOf(x, &q, depth-1)
		form := func(op pattern, combine func() polynomial) bool {
			return op(m, a, func() bool { return assume(result, combine(), rest) })
		}
		var divisor float64
		return form(is(ref.Add, left, right),
			func() polynomial { return polynomial{p[0] + q[0], p[1] + q[1], p[2] + q[2], p[3] + q[3]} }) ||
			form(is(ref.Multiply, left, right), func() polynomial { return p.times(q) }) ||
			form(is(ref.Divide, left, number(&divisor)),
				func() polynomial { return p.times(polynomial{1 / divisor}) }) ||
			form(either(is(ref.Square, left), is(ref.Pow, left, exactly(2))),
				func() polynomial { return p.times(p) }) ||
			form(is(ref.Pow, left, exactly(3)), func() polynomial { return p.times(p).times(p) })
	}
}
