package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// outcomes says what a comparison gives for each order of two values.
type outcomes struct{ less, equal, greater, unordered bool }

func compareLoop[T kernel.Number](o outcomes) kernel.Loop {
	return kernel.Binary(func(out []bool, a, b []T) {
		for i, x := range a {
			out[i] = o.pick(x < b[i], x == b[i], x > b[i])
		}
	})
}

func (o outcomes) pick(less, equal, greater bool) bool {
	return less && o.less || equal && o.equal || greater && o.greater || !less && !equal && !greater && o.unordered
}

func comparison(name, symbol string, o outcomes) {
	binary(elementwise{
		name: name, doc: "Returns x1 " + symbol + " x2.", predicate: true,
		loops: loops{compareLoop[float32](o), compareLoop[float64](o), compareLoop[int64](o), compareLoop[uint64](o), compareLoop[uint8](o)},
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
		Params:  params{param("condition", bridge.KindOperand), param("x1", bridge.KindOperand), param("x2", bridge.KindOperand)},
		Samples: samples{{flags(5, 2), reals(5, 1), reals(2)}, {flags(7), reals(7), 0.5}},
		Define: func(d *def) {
			requireDType(d, 0, func(dtype tensor.DType) bool { return dtype == tensor.Bool }, "the bool")
			dtype := d.Promote(1, 2)
			d.ComputeIn(dtype, 1, 2)
			defineMap(d, dtype, &tensor.Elementwise{Loop: selectLoops[dtype.Size()], In: [3]tensor.DType{tensor.Bool, dtype, dtype}, Out: dtype})
			d.Linear(1, 2)
			d.Grad(1, usesIn(0), func(c *call) *handle { return c.Op("where", c.In(0), c.Grad, 0) })
			d.Grad(2, usesIn(0), func(c *call) *handle { return c.Op("where", c.In(0), 0, c.Grad) })
		},
	})
}
