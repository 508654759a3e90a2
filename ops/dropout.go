package ops

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// dropByDraw is its own gradient, so no mask is kept.
var dropByDraw = &record{Name: "drop_by_draw", Params: append(drawParams[:3:3], param("p", bridge.KindFloat))}

func init() {
	dropByDraw.Define = defineDropByDraw
	register(&record{
		Name: "dropout", Go: "Dropout", Python: inFunctional, Effects: dropoutEffects,
		Doc: "Returns input with each element zeroed with probability p and the rest divided by 1 - p, or unchanged if training is false. " +
			"The mask is the same on every layout.",
		Params: params{
			inputParam, param("p", bridge.KindFloat).Or(0.5),
			param("training", bridge.KindBool).Or(true), generatorParam,
		},
		Samples: samples{{reals(5, 7)}, {reals(7), 1.0}, {reals(7), 0.5, false}},
		Define: func(d *def) {
			requireFloat(d, 0)
			p, training := probability(d, "p"), d.Bool("training")
			d.Expand(func(c *call) *handle {
				if p == 0 || !training {
					return op.AsType(c, c.Tensor(0), c.Tensor(0).Spec().DType)
				}
				seed, number := nextDraw(c, c.Tensor(0).Spec().Shape.Size())
				return runFused(c, dropByDraw, c.In(0), seed, number, p)[0]
			})
		},
	})
}

func defineDropByDraw(d *def) {
	x, p := d.In(0), d.Float("p")
	d.Out(x.DType, x.Shape)
	d.Labels([][]int{sequence(x.NDim()), nil, nil}, sequence(x.NDim()))
	if !x.DType.IsHalf() {
		d.Linear(0)
	}
	d.Kernel(byPrecision(x.DType,
		func(l *local) { dropRuns[float32](l, p, x.Shape) }, func(l *local) { dropRuns[float64](l, p, x.Shape) }))
	form.SetOne(d, func(l form.Local) *node {
		return drawnAt(l, 1).dropout(patchOfResult(l, x.Shape), p)(l.As(0, x.DType.Compute()))
	})
	var draw autograd.Uses
	if !d.IsScalar(1) {
		draw = usesIn(1) | usesIn(2)
	}
	d.Grad(0, draw, func(c *call) *handle { return runFused(c, dropByDraw, c.Grad, c.In(1), c.In(2), p)[0] })
}

// dropoutOf reads a draw from its two operands.
func dropoutOf(p float64, seed, number tensor.Dense) kernel.Dropout {
	draw, first := drawOf(seed, number)
	return kernel.Dropout{P: p, Draw: draw, First: first}
}

func dropRuns[T kernel.Float](l *local, p float64, global tensor.Shape) {
	dropout, rows, x := dropoutOf(p, l.In[1], l.In[2]), kernel.Rows[T](), floatsOf[T](l, l.In[0])
	result, out := newFloats[T](l.Stream, l.In[0].Shape())
	forEachRun(l, global, func(start, globalIndex, n int) {
		rows.Drop(dropout, out[start:][:n], x[start:][:n], globalIndex)
	})
	l.Out[0] = l.Cast(result, l.In[0].DType())
}
