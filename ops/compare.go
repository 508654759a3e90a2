package ops

import (
	"math"
	"unsafe"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// outcomes says what a comparison gives for each order of two values.
type outcomes struct{ less, equal, greater, unordered bool }

func compareLoop[T kernel.Number](o outcomes) kernel.Loop {
	return kernel.Binary(func(out []bool, a, b []T) {
		if o.greater && !o.less {
			a, b = b, a
		}
		switch {
		case o.less == o.greater:
			for i, x := range a {
				out[i] = (x == b[i]) == o.equal
			}
		case o.equal:
			for i, x := range a {
				out[i] = x <= b[i]
			}
		default:
			for i, x := range a {
				out[i] = x < b[i]
			}
		}
	})
}

func (o outcomes) pick(less, equal, greater bool) bool {
	return less && o.less || equal && o.equal || greater && o.greater || !less && !equal && !greater && o.unordered
}

// exactLoop compares numbers of two types, neither of which holds all of the other's values.
func exactLoop[A, B int64 | uint64 | float64](o outcomes) kernel.Loop {
	return func(n int, results, first, second, _ unsafe.Pointer) {
		out, a, b := kernel.Slice[bool](results, n), kernel.Slice[A](first, n), kernel.Slice[B](second, n)
		for i := range out {
			x, y := float64(a[i]), float64(b[i])
			if x == y && math.Abs(x) >= 1<<53 {
				x, y = roundedAway(a[i]), roundedAway(b[i])
			}
			out[i] = o.pick(x < y, x == y, x > y)
		}
	}
}

// roundedAway returns what a number loses in becoming a float64.
func roundedAway[T int64 | uint64 | float64](x T) float64 {
	if T(1)/2 != 0 {
		return 0
	}
	// Each of the two parts is exact as a float64.
	low := T(uint64(x) & 0xffff)
	return float64(x-low) - float64(x) + float64(low)
}

// promotionIsExact reports whether the operands can be compared in their promoted dtype. A scalar
// beside a float tensor stands for the nearest value of that dtype, as it does in NumPy.
func promotionIsExact(d *def) bool {
	isFloatTensor := func(i int) bool { return !d.IsScalar(i) && d.In(i).DType.IsFloat() }
	if d.IsScalar(0) || d.IsScalar(1) {
		return isFloatTensor(0) || isFloatTensor(1)
	}
	return widest(d.In(0).DType) == widest(d.In(1).DType)
}

func comparison(name, symbol string, o outcomes) {
	promoted := elementwise{
		predicate: true, form: o.form,
		loops: loops{
			compareLoop[float32](o), compareLoop[float64](o), compareLoop[int64](o),
			compareLoop[uint64](o), compareLoop[uint8](o),
		},
	}
	const i, u, f = tensor.Int64, tensor.Uint64, tensor.Float64
	exact := map[[3]tensor.DType]kernel.Loop{
		{i, i}: promoted.loops.signed, {i, u}: exactLoop[int64, uint64](o), {i, f}: exactLoop[int64, float64](o),
		{u, i}: exactLoop[uint64, int64](o), {u, u}: promoted.loops.unsigned, {u, f}: exactLoop[uint64, float64](o),
		{f, i}: exactLoop[float64, int64](o), {f, u}: exactLoop[float64, uint64](o), {f, f}: promoted.loops.f64,
	}
	register(&record{
		Name: name, Go: goName(name), Python: inMain, Doc: "Returns x1 " + symbol + " x2.",
		Params: params{param("x1", bridge.KindOperand), param("x2", bridge.KindOperand)},
		Samples: samples{
			{reals(5, 2), reals(5, 2)}, {indices(3, 2, 1, 7), indices(3, 5, 1)}, {reals(7), 1}, {1.5, indices(3, 7)},
		},
		Define: func(d *def) {
			if promotionIsExact(d) {
				promoted.define(d)
				return
			}
			in := [3]tensor.DType{widest(d.In(0).DType), widest(d.In(1).DType)}
			d.ComputeIn(in[0], 0)
			d.ComputeIn(in[1], 1)
			f := &tensor.Elementwise{Loop: exact[in], In: in, Out: tensor.Bool, Form: ofTwo(o.exactForm)}
			if in[0] == in[1] {
				f.Form = o.form
			}
			defineMap(d, tensor.Bool, f)
			d.Constant()
		},
	})
}

var selectLoops = [...]kernel.Loop{
	1: kernel.Ternary(kernel.Select[uint8]), 2: kernel.Ternary(kernel.Select[uint16]),
	4: kernel.Ternary(kernel.Select[uint32]), 8: kernel.Ternary(kernel.Select[uint64]),
}

func init() {
	comparison("equal", "==", outcomes{equal: true})
	comparison("not_equal", "!=", outcomes{less: true, greater: true, unordered: true})
	comparison("less", "<", outcomes{less: true})
	comparison("less_equal", "<=", outcomes{less: true, equal: true})
	comparison("greater", ">", outcomes{greater: true})
	comparison("greater_equal", ">=", outcomes{greater: true, equal: true})

	register(&record{
		Name: "where", Go: "Where", Python: inMain, Doc: "Returns x1 where the condition holds, and x2 elsewhere.",
		Params: params{
			param("condition", bridge.KindOperand), param("x1", bridge.KindOperand), param("x2", bridge.KindOperand),
		},
		Samples: samples{{flags(5, 2), reals(5, 1), reals(2)}, {flags(7), reals(7), 0.5}},
		Define: func(d *def) {
			requireDType(d, 0, func(dtype tensor.DType) bool { return dtype == tensor.Bool }, "the bool")
			dtype := d.Promote(1, 2)
			d.ComputeIn(dtype, 1, 2)
			defineMap(d, dtype, &tensor.Elementwise{
				Loop: selectLoops[dtype.Size()], In: [3]tensor.DType{tensor.Bool, dtype, dtype}, Out: dtype,
				Form: func(in ...*node) *node { return prim.Where(in[0], in[1], in[2]) },
			})
			if !dtype.IsHalf() {
				d.Linear(1, 2)
			}
			d.Grad(1, usesIn(0), func(c *call) *handle { return op.Where(c, c.In(0), c.Grad, 0) })
			d.Grad(2, usesIn(0), func(c *call) *handle { return op.Where(c, c.In(0), 0, c.Grad) })
		},
	})
}
