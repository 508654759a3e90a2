package ops

import (
	"math"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

func rounding(name, where string, f func(float64) float64, form elementForm) {
	unary(elementwise{
		name: name, doc: "Returns x rounded " + where + ".", grads: []formula{flat},
		loops: floatLoops(f, nil).withIntegers(unchanged[int64], unchanged[uint64]),
		form: ofOne(func(x *node) *node {
			if x.DType.IsFloat() {
				return form(x)
			}
			return x
		}),
	})
}

// withIntegerPairs adds the integer loops of a function of two operands.
func (l loops) withIntegerPairs(signed func(x, y int64) int64, unsigned func(x, y uint64) uint64) loops {
	l.signed, l.unsigned = kernel.EachPair(signed), kernel.EachPair(unsigned)
	return l
}

func init() {
	rounding("ceil", "up", math.Ceil, primitive(prim.Ceil))
	rounding("floor", "down", math.Floor, primitive(prim.Floor))
	rounding("trunc", "toward zero", math.Trunc, truncForm)
	rounding("round", "to the nearest integer, and halves to the even one", math.RoundToEven, primitive(prim.Round))
	binary(elementwise{
		name: "floor_divide", doc: "Returns x1 / x2, rounded down. An integer divided by zero gives 0.",
		domain: [2]float64{0.5, 2},
		loops:  pairLoops(floorDivideFloats).withIntegerPairs(floorDivide[int64], floorDivide[uint64]),
		form:   ofTwo(floorDivideForm),
		grads:  []formula{flat, {0, func(c *call) *handle { return c.Like(1) }}},
	})
	binary(elementwise{
		name:   "remainder",
		doc:    "Returns what floor_divide leaves over, with the sign of x2. An integer divided by zero leaves 0.",
		domain: [2]float64{0.5, 2},
		loops:  pairLoops(remainderOfFloats).withIntegerPairs(remainder[int64], remainder[uint64]),
		form:   ofTwo(remainderForm),
		grads: []formula{passOn, {usesIn(0) | usesIn(1), func(c *call) *handle {
			return c.Mul(op.Negative(c, c.Grad), op.FloorDivide(c, c.In(0), c.In(1)))
		}}},
	})
	binary(elementwise{
		name: "copysign", goName: "CopySign", doc: "Returns the size of x1 with the sign of x2.",
		toFloat: true, loops: pairLoops(math.Copysign),
		form: ofTwo(copySignForm),
		grads: []formula{{usesIn(0) | usesOut(0), func(c *call) *handle {
			return c.Mul(c.Grad, c.Mul(op.Sign(c, c.Tensor(0)), op.Sign(c, c.Out(0))))
		}}, {0, func(c *call) *handle { return c.Like(1) }}},
	})
	register(&record{
		Name: "nextafter", Go: "NextAfter", Python: inMain,
		Doc:     "Returns the float that follows x1 in the direction of x2.",
		Params:  params{param("x1", bridge.KindOperand), param("x2", bridge.KindOperand)},
		Samples: samples{{reals(5, 2), reals(2)}, {reals(7), 0.5}},
		Define: func(d *def) {
			dtype := floatOr(d.Promote(0, 1))
			d.ComputeIn(dtype, 0, 1)
			defineMap(d, dtype, &tensor.Elementwise{
				Loop: nextAfterLoops[dtype], In: [3]tensor.DType{dtype, dtype}, Out: dtype, Form: ofTwo(nextAfterForm),
			})
			d.Grad(0, 0, passOn.of)
			d.Grad(1, 0, func(c *call) *handle { return c.Like(1) })
		},
	})
}

func floorDivide[T int64 | uint64](x, y T) T {
	switch {
	case y == 0:
		return 0
	case x%y != 0 && (x < 0) != (y < 0):
		return x/y - 1
	default:
		return x / y
	}
}

func remainder[T int64 | uint64](x, y T) T {
	if y == 0 {
		return 0
	}
	return x - floorDivide(x, y)*y
}

// truncatedRest is math.Mod, which takes a step for each bit of the quotient.
func truncatedRest(x, y float64) float64 {
	if quotient := math.Trunc(x / y); math.Abs(quotient) < 1<<52 {
		// This is exact, and has the wrong sign only if the quotient was rounded up to a whole number.
		if rest := math.FMA(-quotient, y, x); x > 0 && rest >= 0 || x < 0 && rest <= 0 {
			return rest
		}
	}
	return math.Mod(x, y)
}

func remainderOfFloats(x, y float64) float64 {
	switch rest := truncatedRest(x, y); {
	case rest == 0:
		return math.Copysign(0, y)
	case (rest < 0) != (y < 0):
		return rest + y
	default:
		return rest
	}
}

// floorDivideFloats agrees with remainderOfFloats where the rounded quotient would not: 1 // 0.1 is 9.
func floorDivideFloats(x, y float64) float64 {
	if y == 0 || math.IsInf(x, 0) || math.IsInf(y, 0) {
		return x / y
	}
	rest := truncatedRest(x, y)
	quotient := math.Round((x - rest) / y)
	if rest != 0 && (rest < 0) != (y < 0) {
		quotient--
	}
	return math.Copysign(quotient, x/y)
}

var nextAfterLoops = map[tensor.DType]kernel.Loop{
	tensor.Float16: nextAfterLoop[uint16](0x7c00), tensor.BFloat16: nextAfterLoop[uint16](0x7f80),
	tensor.Float32: nextAfterLoop[uint32](0x7f80 << 16), tensor.Float64: nextAfterLoop[uint64](0x7ff0 << 48),
}

// nextAfterLoop works on the bits of a float format, given those of its infinity.
func nextAfterLoop[T uint16 | uint32 | uint64](infinity T) kernel.Loop {
	size := ^T(0) >> 1
	return kernel.EachPair(func(from, to T) T {
		switch {
		case from&size > infinity:
			return from
		case to&size > infinity, from == to, (from|to)&size == 0:
			return to
		case from&size == 0:
			return to&^size | 1
		case (from^to)&^size == 0 && from < to:
			return from + 1
		default:
			return from - 1
		}
	})
}
