package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

func clipLoop[T kernel.Number]() kernel.Loop {
	return kernel.Ternary(func(out, a, low, high []T) {
		for i, x := range a {
			out[i] = min(max(x, low[i]), high[i])
		}
	})
}

// clipFloat32 goes through a buffer, because out may be either bound.
func clipFloat32(out, a, low, high []float32) {
	raised := make([]float32, min(len(a), 1024))
	for start := 0; start < len(a); start += len(raised) {
		end := min(start+len(raised), len(a))
		vector.Maximum(raised[:end-start], a[start:end], low[start:end])
		vector.Minimum(out[start:end], raised[:end-start], high[start:end])
	}
}

func init() {
	low, high := param("min", bridge.KindOperand), param("max", bridge.KindOperand)
	register(&record{
		Name: "clip", Go: "Clip", Python: mainAndMethod,
		Doc:    "Returns x limited to the range from min to max, or NaN if any of them is. At a bound, x takes the gradient.",
		Params: params{xParam, low.Or(nil), high.Or(nil)}, Define: defineClip,
		Samples: samples{{reals(5, 2), -1, 0.5}, {reals(7), nil, reals(7)}, {indices(9, 5), 2}},
	})
	elementwise{
		name: "clip_between", doc: "Is clip with both bounds.", hidden: true,
		form: func(in ...*node) *node { return prim.Map(prim.Minimum, prim.Map(prim.Maximum, in[0], in[1]), in[2]) },
		loops: loops{
			kernel.Ternary(clipFloat32), clipLoop[float64](), clipLoop[int64](), clipLoop[uint64](), clipLoop[uint8](),
		},
		grads: []formula{
			clipGrad(func(c *call, below, above *handle) *handle {
				return op.LogicalNot(c, op.LogicalOr(c, below, above))
			}),
			clipGrad(func(c *call, below, above *handle) *handle { return op.Greater(c, below, above) }),
			clipGrad(func(_ *call, _, above *handle) *handle { return above }),
		},
	}.register(params{xParam, low, high}, samples{{reals(5, 2), reals(2), reals(5, 1)}})
}

// clipGrad passes the gradient where chosen says, given where x is raised to min and where the
// result is lowered to max.
func clipGrad(chosen func(c *call, below, above *handle) *handle) formula {
	return formula{usesIn(0) | usesIn(1) | usesIn(2), func(c *call) *handle {
		below, above := op.Less(c, c.In(0), c.In(1)), op.Greater(c, op.Maximum(c, c.In(0), c.In(1)), c.In(2))
		return op.Where(c, chosen(c, below, above), c.Grad, 0)
	}}
}

func defineClip(d *def) {
	x, dtype := d.In(0), d.Promote(0, 1, 2)
	d.Expand(func(c *call) *handle {
		// A bound that is missing, or an integer beyond that end of the dtype's range, limits nothing.
		bound := func(operand int, end tensor.Reduction) any {
			v, isScalar := c.In(operand).(tensor.Scalar)
			if c.In(operand) == nil || isScalar && !v.Fits(dtype) && (v.Float() < 0) == (end == tensor.Max) {
				return end.Identity(dtype).Dense(dtype).Item()
			}
			return c.In(operand)
		}
		clipped := op.ClipBetween(c, c.Tensor(0), bound(1, tensor.Max), bound(2, tensor.Min))
		if x.DType.IsFloat() {
			return op.AsType(c, clipped, x.DType)
		}
		return clipped
	})
}
