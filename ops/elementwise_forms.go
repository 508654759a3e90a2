package ops

import (
	"math"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
)

type (
	node = prim.Node
	// elementForm states an elementwise op in primitives. Its operands have the dtype that its loop computes in.
	elementForm = func(in ...*node) *node
)

// primitive is the form of an op that is one primitive.
func primitive(op prim.Op) elementForm {
	return func(in ...*node) *node {
		if len(in) == 1 {
			return prim.Map(op, in[0])
		}
		return prim.Map(op, in[0], in[1])
	}
}

func ofOne(f func(x *node) *node) elementForm { return func(in ...*node) *node { return f(in[0]) } }

// chained is the form of a gradient times a slope.
func chained(slope func(x *node) *node) elementForm {
	return func(in ...*node) *node { return in[1].Mul(slope(in[0])) }
}

func negativeForm(x *node) *node {
	if x.DType.IsFloat() {
		return prim.Map(prim.Negate, x)
	}
	return x.From(0)
}

func absForm(x *node) *node {
	if x.DType == prim.Uint64 {
		return x
	}
	return magnitude(x)
}

func sigmoidForm(x *node) *node {
	small := negativeForm(magnitude(x)).Exp()
	return prim.Where(x.Lt(0), small, 1).Div(small.Add(1))
}

// gated returns x times a factor that vanishes faster than x grows, and so 0 where that has.
func gated(x, factor *node) *node { return prim.Where(factor.Eq(0), factor, x.Mul(factor)) }

// curve has the forms of an activation and of its slope.
type curve struct{ value, slope func(x *node) *node }

// sigmoidGate is x * sigmoid(u), given u and its derivative.
func sigmoidGate(u, rate func(x *node) *node) curve {
	return curve{
		func(x *node) *node { return gated(x, sigmoidForm(u(x))) },
		func(x *node) *node {
			s := sigmoidForm(u(x))
			return s.Add(gated(x.Mul(rate(x)), s.Mul(s.From(1))))
		},
	}
}

var (
	siluCurve = sigmoidGate(func(x *node) *node { return x }, func(x *node) *node { return prim.Number(x.DType, 1) })

	geluTanhCurve = sigmoidGate(
		func(x *node) *node {
			return x.Mul(x).Mul(kernel.GELUTanhCubic).Add(1).Mul(x).Mul(2 * kernel.GELUTanhScale)
		},
		func(x *node) *node {
			return x.Mul(x).Mul(3 * kernel.GELUTanhCubic).Add(1).Mul(2 * kernel.GELUTanhScale)
		})

	geluCurve = curve{
		func(x *node) *node { return gated(x, normalDistribution(x)) },
		func(x *node) *node {
			return normalDistribution(x).Add(gated(x, x.Mul(x).Mul(-0.5).Exp().Mul(kernel.NormalPeak)))
		},
	}
)

func normalDistribution(x *node) *node { return prim.Map(prim.Erfc, x.Mul(-1/math.Sqrt2)).Mul(0.5) }

func (o outcomes) form(in ...*node) *node {
	a, b := in[0], in[1]
	if o.greater && !o.less {
		a, b = b, a
	}
	switch {
	case o.less == o.greater && o.equal:
		return a.Eq(b)
	case o.less == o.greater:
		return a.Ne(b)
	case o.equal:
		return a.Le(b)
	default:
		return a.Lt(b)
	}
}

func reluGradForm(in ...*node) *node { return prim.Where(in[0].Le(0), 0, in[1]) }

func tanhSlopeForm(y *node) *node { return y.Mul(y).From(1) }
