package ops

import (
	"math"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
)

var vector = &kernel.Float32

var (
	passOn = formula{0, autograd.Identity}
	negate = formula{0, func(c *call) *handle { return op.Negative(c, c.Grad) }}
)

func init() {
	or, and := kernel.Binary(kernel.Maximum[uint8]), kernel.Binary(kernel.Minimum[uint8])
	binary(elementwise{
		name: "add", doc: "Returns x1 + x2.", linear: linearInAll, grads: []formula{passOn, passOn},
		form: primitive(prim.Add),
		loops: loops{
			kernel.Binary(vector.Add), kernel.Binary(kernel.Add[float64]),
			kernel.Binary(kernel.Add[int64]), kernel.Binary(kernel.Add[uint64]), or,
		},
	})
	binary(elementwise{
		name: "subtract", goName: "Sub", doc: "Returns x1 - x2.", linear: linearInAll, grads: []formula{passOn, negate},
		form: primitive(prim.Subtract),
		loops: loops{
			kernel.Binary(vector.Subtract), kernel.Binary(kernel.Subtract[float64]),
			kernel.Binary(kernel.Subtract[int64]), kernel.Binary(kernel.Subtract[uint64]), nil,
		},
	})
	binary(elementwise{
		name: "multiply", goName: "Mul", doc: "Returns x1 * x2.",
		form: primitive(prim.Multiply),
		loops: loops{
			kernel.Binary(vector.Multiply), kernel.Binary(kernel.Multiply[float64]),
			kernel.Binary(kernel.Multiply[int64]), kernel.Binary(kernel.Multiply[uint64]), and,
		},
		linear: func(d *def) {
			for i := range 2 {
				if d.IsFiniteScalar(1-i, false) {
					d.Linear(i)
				}
			}
		},
		grads: []formula{
			{usesIn(1), func(c *call) *handle { return c.Mul(c.Grad, c.In(1)) }},
			{usesIn(0), func(c *call) *handle { return c.Mul(c.Grad, c.In(0)) }},
		},
	})
	binary(elementwise{
		name: "divide", goName: "Div", doc: "Returns x1 / x2. Integers give float32.",
		toFloat: true, domain: [2]float64{0.5, 2},
		form:  primitive(prim.Divide),
		loops: divideLoops,
		linear: func(d *def) {
			if d.IsFiniteScalar(1, true) {
				d.Linear(0)
			}
		},
		grads: []formula{
			{usesIn(1), func(c *call) *handle { return c.Div(c.Grad, c.In(1)) }},
			{usesIn(1) | usesOut(0), func(c *call) *handle {
				return c.Mul(op.Negative(c, c.Grad), c.Div(c.Out(0), c.In(1)))
			}},
		},
	})
	binary(elementwise{
		name: "pow", doc: "Returns x1 to the power x2. An integer to a negative power is an error.",
		domain: [2]float64{0.5, 2},
		form:   primitive(prim.Power), integerForm: integerPowerForm,
		signedMayFail: true, effects: powerEffects,
		loops: loops{
			kernel.EachPair(func(x, y float32) float32 { return float32(floatPower(float64(x), float64(y))) }),
			kernel.EachPair(precisePower), kernel.EachPair(integerPower[int64]),
			kernel.EachPair(integerPower[uint64]), nil,
		},
		grads: []formula{{usesIn(0) | usesIn(1), powerBaseGrad}, {usesIn(0) | usesOut(0), powerExponentGrad}},
	})
	binary(elementwise{
		name: "maximum", doc: "Returns the larger of x1 and x2, or NaN if either is. Ties share the gradient.",
		form: primitive(prim.Maximum),
		loops: loops{
			kernel.Binary(vector.Maximum), kernel.Binary(kernel.Maximum[float64]),
			kernel.Binary(kernel.Maximum[int64]), kernel.Binary(kernel.Maximum[uint64]), or,
		},
		grads: []formula{winnerGrad(op.Less, 0), winnerGrad(op.Less, 1)},
	})
	binary(elementwise{
		name: "minimum", doc: "Returns the smaller of x1 and x2, or NaN if either is. Ties share the gradient.",
		form: primitive(prim.Minimum),
		loops: loops{
			kernel.Binary(vector.Minimum), kernel.Binary(kernel.Minimum[float64]),
			kernel.Binary(kernel.Minimum[int64]), kernel.Binary(kernel.Minimum[uint64]), and,
		},
		grads: []formula{winnerGrad(op.Greater, 0), winnerGrad(op.Greater, 1)},
	})
}

func floatPower(x, y float64) float64 {
	if y == 2 {
		return x * x
	}
	return math.Pow(x, y)
}

func negativeExponent(exponent int64) *fault.Error {
	return fault.New(fault.Value, "x2 must not be negative when x1 is an integer, got %d; cast x1 with astype",
		exponent)
}

func integerPower[T int64 | uint64](base, exponent T) T {
	if exponent < 0 {
		panic(negativeExponent(int64(exponent)))
	}
	result := T(1)
	for ; exponent > 0; exponent >>= 1 {
		if exponent&1 == 1 {
			result *= base
		}
		base *= base
	}
	return result
}

// asResult returns an operand as a tensor with the gradient's dtype, so that scalars and integers lose no precision.
func asResult(c *call, operand int) *handle {
	dtype := c.Grad.Spec().DType
	if t := c.Tensor(operand); t != nil {
		return op.AsType(c, t, dtype)
	}
	return op.Full(c, []int{}, c.In(operand), op.WithDType(dtype))
}

func powerBaseGrad(c *call) *handle {
	exponent := asResult(c, 1)
	// A zero exponent gives zero, also where the base is zero.
	lowered := op.Where(c, op.Equal(c, exponent, 0), 1, c.Sub(exponent, 1))
	return c.Mul(c.Grad, c.Mul(exponent, op.Pow(c, c.In(0), lowered)))
}

func powerExponentGrad(c *call) *handle {
	base := asResult(c, 0)
	return c.Mul(c.Grad, c.Mul(c.Out(0), op.Log(c, op.Where(c, op.Equal(c, base, 0), 1, base))))
}

// winnerGrad gives an operand nothing where it loses, and half where it ties.
func winnerGrad(loses func(c op.Caller, x1, x2 any) *handle, operand int) formula {
	return formula{usesIn(0) | usesIn(1), func(c *call) *handle {
		own, other := c.In(operand), c.In(1-operand)
		share := op.Where(c, op.Equal(c, own, other), c.Mul(c.Grad, 0.5), c.Grad)
		return op.Where(c, loses(c, own, other), 0, share)
	}}
}
