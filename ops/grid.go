package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "eye", Go: "Eye", Python: inMain, Creates: true,
		Doc: "Returns a matrix with ones on diagonal k and zeros elsewhere.",
		Params: params{
			param("n_rows", bridge.KindInt), param("n_cols", bridge.KindInt).Or(nil), diagonalParam, dtypeParam,
		},
		Samples: samples{{5}, {2, 7, 1}},
		Define: func(d *def) {
			shape := tensor.Shape{d.Int("n_rows"), d.Int("n_rows")}
			k := d.Int("k")
			dtype := d.DType("dtype", tensor.Float32)
			if !d.Attr("n_cols").IsNone() {
				shape[1] = d.Int("n_cols")
			}
			shape.Check("(n_rows, n_cols)")
			d.Expand(func(c *call) *handle {
				return op.Band(c, op.FullLike(c, template(c, dtype, shape), 1), 0, 1, k, k)
			})
		},
	})
	start := param("start", bridge.KindFloat)
	stop := param("stop", bridge.KindFloat)
	endpoint := param("endpoint", bridge.KindBool).Or(true).Keyword()
	register(&record{
		Name: "linspace", Go: "Linspace", Python: inMain, Creates: true,
		Doc:    "Returns num evenly spaced values from start to stop, which without endpoint is left out.",
		Params: params{start, stop, param("num", bridge.KindInt), dtypeParam, endpoint}, Samples: samples{{-1, 2.5, 7}},
		Define: func(d *def) {
			shape, dtype := d.Shape("num"), d.DType("dtype", tensor.Float32)
			start, stop, endpoint := d.Attr("start").Scalar, d.Attr("stop").Scalar, d.Bool("endpoint")
			d.Expand(func(c *call) *handle {
				return op.LinspaceLike(c, template(c, dtype, shape), start, stop, op.WithEndpoint(endpoint))
			})
		},
	})
	register(&record{
		Name: "linspace_like", Doc: "Is linspace over the row-major indices of x.",
		Params:  params{xParam, start, stop, endpoint},
		Samples: samples{{reals(5, 2), -1, 2.5}}, Define: defineLinspaceLike,
	})
	register(&record{
		Name: "meshgrid", Go: "Meshgrid", Python: inMain, Results: autograd.ListResult,
		Handwritten: `*arrays, indexing="xy"`,
		Doc:         `Returns each vector repeated over the grid that all of them span. Unless indexing is "ij", the first two axes are exchanged.`,
		Params:      params{param("arrays", bridge.KindTensorList), param("indexing", bridge.KindString).Or("xy")},
		Samples:     samples{{[]any{reals(5), reals(2)}}, {[]any{reals(2), reals(1), reals(3)}, "ij"}},
		Define:      defineMeshgrid,
	})
}

func defineLinspaceLike(d *def) {
	x, start, stop, steps := d.In(0), d.Float("start"), d.Float("stop"), d.In(0).Shape.Size()
	if d.Bool("endpoint") {
		steps--
	}
	value := func(i int) float64 {
		switch {
		case i == 0:
			return start
		case i == steps:
			return stop
		case math.IsInf(stop-start, 0):
			share := float64(i) / float64(steps)
			return float64(start*(1-share)) + float64(stop*share)
		default:
			return start + float64(float64(i)*((stop-start)/float64(steps)))
		}
	}
	defineFill(d, x.DType, func(l *local, out tensor.Dense) {
		fillByIndex(l, out, x.Shape, func(run []float64, globalIndex int) {
			for i := range run {
				run[i] = value(globalIndex + i)
				if x.DType.IsInteger() {
					run[i] = math.Floor(run[i])
				}
			}
		})
	})
	form.SetOne(d, func(l form.Local) *node {
		index := patchOfResult(l, x.Shape).indices()
		at, first, last := index.As(prim.Float64), form.Number(l, start), form.Number(l, stop)
		values := rounded(at.Mul(form.Number(l, (stop-start)/float64(steps)))).Add(first)
		if share := at.Div(form.Number(l, float64(steps))); math.IsInf(stop-start, 0) {
			values = rounded(share.From(1).Mul(first)).Add(rounded(share.Mul(last)))
		}
		values = prim.Where(index.Eq(0), first, prim.Where(index.Eq(steps), last, values))
		if x.DType.IsInteger() {
			return prim.Map(prim.Floor, values)
		}
		return values
	})
}

func defineMeshgrid(d *def) {
	axes, shape := sequence(d.Operands()), make(tensor.Shape, d.Operands())
	if d.Choice("indexing", "xy", "ij") == "xy" && len(axes) > 1 {
		slices.Reverse(axes[:2])
	}
	for i, axis := range axes {
		if d.In(i).NDim() != 1 {
			fault.Raise(fault.Value, "%s must have one dimension, got shape %v", d.Label(i), d.In(i).Shape)
		}
		shape[axis] = d.In(i).Shape[0]
	}
	shape.Check("the grid")
	d.ExpandAll(func(c *call) (grids []*handle) {
		for i, axis := range axes {
			along := slices.Repeat(tensor.Shape{1}, len(shape)).With(axis, shape[axis])
			grids = append(grids, op.BroadcastTo(c, op.Reshape(c, c.Tensor(i), along), shape))
		}
		return grids
	})
}
