package ops

import (
	"math"
	"math/bits"

	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// These forms give what the loops of the same names give, for infinities, NaN, signed zeros and zero divisors too.

func magnitude(x *node) *node { return prim.Map(prim.Abs, x) }
func log1pForm(x *node) *node { return prim.Map(prim.Log1p, x) }
func logForm(x *node) *node   { return prim.Map(prim.Log, x) }
func isInfForm(x *node) *node { return magnitude(x).Eq(math.Inf(1)) }

func ofTwo(f func(x, y *node) *node) elementForm {
	return func(in ...*node) *node { return f(in[0], in[1]) }
}

// rounded returns a product in a form that no compiler fuses with an addition, where one rounding less would show.
func rounded(product *node) *node {
	if !product.DType.IsFloat() {
		return product
	}
	return prim.Where(product.Ne(product), math.NaN(), product)
}

func signBitForm(x *node) *node {
	if !x.DType.IsFloat() {
		return x.Lt(0)
	}
	return x.AsBits().Shr(8*x.DType.Size() - 1).Ne(0)
}

func copySignForm(x, y *node) *node {
	return prim.Where(signBitForm(y), negativeForm(magnitude(x)), magnitude(x))
}

func signForm(x *node) *node {
	if x.DType == prim.Uint64 {
		return prim.Map(prim.Minimum, x, 1)
	}
	return prim.Where(x.Eq(0), 0, prim.Map(prim.Sign, x))
}

func truncForm(in ...*node) *node {
	return prim.Where(in[0].Lt(0), prim.Map(prim.Ceil, in[0]), prim.Map(prim.Floor, in[0]))
}

func (c numberClass) form(x *node) *node {
	finite := prim.Full(prim.Bool, x.Shape, c.finite)
	if !x.DType.IsFloat() {
		return finite
	}
	return prim.Where(x.Ne(x), c.nan, prim.Where(isInfForm(x), c.infinite, finite))
}

func acosForm(x *node) *node { return prim.Map(prim.Atan2, x.From(1).Sqrt(), x.Add(1).Sqrt()).Mul(2) }
func asinForm(x *node) *node { return prim.Map(prim.Atan2, x, x.From(1).Mul(x.Add(1)).Sqrt()) }
func atanForm(x *node) *node { return prim.Map(prim.Atan2, x, 1) }

// From here on, 1 is nothing beside a square, which might overflow.
const hugeRoot = 1 << 28

func acoshForm(x *node) *node {
	above := x.Sub(1)
	near := log1pForm(above.Add(above.Sqrt().Mul(x.Add(1).Sqrt())))
	return prim.Where(x.Gt(hugeRoot), logForm(x).Add(math.Ln2), near)
}

func asinhForm(x *node) *node {
	size, squared := magnitude(x), x.Mul(x)
	near := log1pForm(size.Add(squared.Div(squared.Add(1).Sqrt().Add(1))))
	return copySignForm(prim.Where(size.Gt(hugeRoot), logForm(size).Add(math.Ln2), near), x)
}

func atanhForm(x *node) *node {
	return copySignForm(log1pForm(x).Sub(log1pForm(negativeForm(x))).Mul(0.5), x)
}

// halfExp is both cosh and sinh of a size above 20, and overflows no earlier than they do.
func halfExp(size *node) *node { return size.Sub(1).Exp().Mul(math.E / 2) }

func coshForm(x *node) *node {
	size := magnitude(x)
	return prim.Where(size.Gt(20), halfExp(size), x.Exp().Add(negativeForm(x).Exp()).Mul(0.5))
}

func sinhForm(x *node) *node {
	size := magnitude(x)
	grown := prim.Map(prim.Expm1, size)
	return copySignForm(prim.Where(size.Gt(20), halfExp(size), grown.Add(grown.Div(grown.Add(1))).Mul(0.5)), x)
}

// logarithmForm is exact at the powers of the base.
func logarithmForm(base float64) func(x *node) *node {
	return func(x *node) *node {
		y := logForm(x).Mul(1 / math.Log(base))
		whole := prim.Map(prim.Round, y)
		return prim.Where(prim.Map(prim.Power, prim.Number(x.DType, base), whole).Eq(x), whole, y)
	}
}

func hypotForm(x, y *node) *node {
	long := prim.Map(prim.Maximum, magnitude(x), magnitude(y))
	short := prim.Map(prim.Minimum, magnitude(x), magnitude(y))
	ratio := prim.Where(long.Eq(0), 0, short.Div(long))
	return prim.Where(isInfForm(x).Or(isInfForm(y)), math.Inf(1), long.Mul(ratio.Mul(ratio).Add(1).Sqrt()))
}

func logAddExpForm(x, y *node) *node {
	gap := prim.Where(x.Eq(y), 0, magnitude(x.Sub(y)))
	return prim.Map(prim.Maximum, x, y).Add(log1pForm(negativeForm(gap).Exp()))
}

// divided returns the rest of a division toward zero, and where rounding down gives a quotient that is one less.
func divided(x, y *node) (rest, lower *node) {
	rest = prim.Map(prim.Remainder, x, y)
	return rest, rest.Ne(0).And(rest.Lt(0).Ne(y.Lt(0)))
}

func remainderForm(x, y *node) *node {
	rest, lower := divided(x, y)
	rest = prim.Where(lower, rest.Add(y), rest)
	if !x.DType.IsFloat() {
		return prim.Where(y.Eq(0), 0, rest)
	}
	return prim.Where(rest.Eq(0), copySignForm(rest, y), rest)
}

func floorDivideForm(x, y *node) *node {
	if !x.DType.IsFloat() {
		_, lower := divided(x, y)
		return prim.Where(y.Eq(0), 0, x.Div(y).Sub(lower.As(x.DType)))
	}
	dtype, x, y := x.DType, x.As(prim.Float64), y.As(prim.Float64)
	rest, lower := divided(x, y)
	quotient := prim.Map(prim.Round, x.Sub(rest).Div(y)).Sub(lower.As(prim.Float64))
	isPlain := y.Eq(0).Or(isInfForm(x)).Or(isInfForm(y))
	return prim.Where(isPlain, x.Div(y), copySignForm(quotient, x.Div(y))).As(dtype)
}

// integerPowerForm is integerPower, with a step for each bit that the exponent may have.
func integerPowerForm(l form.Local, computed tensor.DType, isScalar bool) *node {
	shape, steps := l.OutBox(0).Shape(), 8*l.In[1].DType().Size()
	base, exponent := l.As(0, computed), l.As(1, computed)
	if isScalar {
		steps = bits.Len64(l.In[1].Item().Bits())
	}
	if !l.In[1].DType().IsUnsigned() && (!isScalar || l.In[1].Item().Int() < 0) && shape.Size() > 0 {
		l.Check(exponent, exponent.Lt(0), negativeExponent)
	}
	result := prim.Full(base.DType, shape, 1)
	for bit := range steps {
		result, base = prim.Where(exponent.Shr(bit).And(1).Ne(0), result.Mul(base), result), base.Mul(base)
	}
	return result
}

func nextAfterForm(from, to *node) *node {
	bits, goal := from.AsBits(), to.AsBits()
	size := uint64(1)<<(8*from.DType.Size()-1) - 1
	outward := bits.Xor(goal).Le(size).And(bits.Lt(goal))
	next := prim.Where(outward, bits.Add(1), bits.Sub(1))
	next = prim.Where(bits.And(size).Eq(0), goal.And(size+1).Or(1), next)
	next = prim.Where(to.Ne(to).Or(bits.Eq(goal)).Or(bits.Or(goal).And(size).Eq(0)), goal, next)
	return prim.Where(from.Ne(from), bits, next).FromBits(from.DType)
}

// exactForm is exactLoop.
func (o outcomes) exactForm(a, b *node) *node {
	x, y := a.As(prim.Float64), b.As(prim.Float64)
	lost := func(exact, rounded *node) *node {
		if exact.DType.IsFloat() {
			return prim.Number(prim.Float64, 0)
		}
		low := exact.And(0xffff)
		return exact.Sub(low).As(prim.Float64).Sub(rounded).Add(low.As(prim.Float64))
	}
	tied := x.Eq(y).And(magnitude(x).Ge(0x1p53))
	return o.form(prim.Where(tied, lost(a, x), x), prim.Where(tied, lost(b, y), y))
}
