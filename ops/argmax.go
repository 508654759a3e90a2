package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	position("max", "largest", op.Max)
	position("min", "smallest", op.Min)
	register(&record{
		Name:    "first_match",
		Doc:     "Returns the first row-major index along the axes at which x is NaN or equals wanted, which has length 1 there.",
		Params:  params{xParam, tensorParam("wanted"), axesParam, keepdimsParam},
		Samples: samples{{indices(2, 5, 7), indices(2, 5, 1), 1}, {indices(3, 5, 2), indices(3, 1, 1)}},
		Define:  defineFirstMatch,
	})
}

// position registers an op that finds the extremum and then its first place. Each step moves one value for each row.
func position(extremum, adjective string, find func(op.Caller, *handle, ...op.MaxOption) *handle) {
	register(&record{
		Name: "arg" + extremum, Go: "Arg" + goName(extremum), Python: mainAndMethod,
		Doc: "Returns the index of the first " + adjective +
			" element, or the first NaN, along an axis or in all of x flattened.",
		Params:  params{xParam, param("axis", bridge.KindInt).Or(nil), keepdimsParam},
		Samples: samples{{reals(5, 2)}, {indices(3, 2, 7), 1}, {reals(5, 2), 0, true}},
		Define: func(d *def) {
			r, keepdims := reductionOf(d), d.Bool("keepdims")
			if r.count == 0 {
				fault.Raise(fault.Value, "x has shape %v, so there is no %s element along axis %v",
					d.In(0).Shape, adjective, r.axes)
			}
			d.Expand(func(c *call) *handle {
				x := op.Detach(c, c.Tensor(0))
				axes := op.WithAxes(r.axes)
				return op.FirstMatch(c, x, find(c, x, axes, op.WithKeepDims(true)), axes, op.WithKeepDims(keepdims))
			})
		},
	})
}

// axesLast returns an order of ndim axes that ends with the given ones.
func axesLast(ndim int, axes ...int) []int {
	return append(slices.DeleteFunc(sequence(ndim), func(axis int) bool { return slices.Contains(axes, axis) }),
		axes...)
}

var matchers = map[tensor.DType]func(l *local, found []int64, rows, wanted tensor.Dense){
	tensor.Float32: matchRows[float32], tensor.Float64: matchRows[float64], tensor.Bool: matchRows[uint8],
	tensor.Int8: matchRows[uint8], tensor.Int16: matchRows[uint16],
	tensor.Int32: matchRows[uint32], tensor.Int64: matchRows[uint64],
	tensor.Uint8: matchRows[uint8], tensor.Uint16: matchRows[uint16],
	tensor.Uint32: matchRows[uint32], tensor.Uint64: matchRows[uint64],
}

// matchRows finds each row's first match, or -1.
func matchRows[T kernel.Number](l *local, found []int64, rows, wanted tensor.Dense) {
	data, targets, n := tensor.Data[T](rows), tensor.Data[T](wanted), rows.Size()/max(len(found), 1)
	l.ForRange(len(found), n, func(start, stop int) {
		for row := start; row < stop; row++ {
			target := targets[row]
			found[row] = int64(slices.IndexFunc(data[row*n:][:n], func(x T) bool {
				return x == target || x != x //nolint:gocritic,staticcheck // Only NaN differs from itself.
			}))
		}
	})
}

func defineFirstMatch(d *def) {
	x, r := d.In(0), reductionOf(d)
	if wanted := d.In(1); !wanted.Shape.Equal(r.kept) || wanted.DType != x.DType {
		fault.Raise(fault.Value, "wanted must be %v with shape %v, got %v", x.DType, r.kept, wanted)
	}
	order, computed := axesLast(x.NDim(), r.axes...), x.DType.Compute()
	d.Out(tensor.Int64, r.shape)
	d.Labels([][]int{sequence(x.NDim()), labelsExcept(x.NDim(), r.axes...)}, r.labels)
	d.Rule.Reduction = tensor.Min
	d.Constant()
	d.Kernel(func(l *local) {
		found, box := tensor.Data[int64](l.NewOut(0)), l.InBox(0)
		matchers[computed](l, found, l.Contiguous(l.Cast(l.In[0].Permute(order), computed)),
			l.Contiguous(l.Cast(l.In[1], computed)))
		for row, index := range found {
			if index < 0 {
				found[row] = math.MaxInt64
				continue
			}
			rest, global, step := int(index), 0, 1
			for _, axis := range slices.Backward(r.axes) {
				global += (rest%box.Shape()[axis] + box.Corner[axis]) * step
				rest, step = rest/box.Shape()[axis], step*x.Shape[axis]
			}
			found[row] = int64(global)
		}
	})
	form.SetOne(d, func(l form.Local) *node { return firstMatchForm(l, x.Shape, r.axes) })
}
