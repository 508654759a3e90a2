package ops

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	shape := param("normalized_shape", bridge.KindInts)
	weight := tensorParam("weight").Or(nil)
	eps := param("eps", bridge.KindFloat)
	register(&record{
		Name: "layer_norm", Go: "LayerNorm", Python: inFunctional,
		Doc:    "Returns input with mean 0 and variance 1 over its last axes, which have normalized_shape, times weight, plus bias.",
		Params: params{inputParam, shape, weight, tensorParam("bias").Or(nil), eps.Or(1e-5)},
		Samples: samples{
			{reals(2, 5), 5, reals(5), reals(5)}, {reals(2, 2, 3), []int{2, 3}}, {reals(3), 3, nil, reals(3), 0.1},
		},
		Define: func(d *def) { defineLayerNorm(d, true) },
	})
	register(&record{
		Name: "rms_norm", Go: "RMSNorm", Python: inFunctional,
		Doc: "Returns input divided by its root mean square over its last axes, which have normalized_shape, times weight. " +
			"Without eps, the epsilon of the dtype that it computes in is used.",
		Params:  params{inputParam, shape, weight, eps.Or(nil)},
		Samples: samples{{reals(2, 5), 5, reals(5)}, {reals(2, 2, 3), []int{2, 3}, nil, 0.1}},
		Define:  func(d *def) { defineLayerNorm(d, false) },
	})
}

// layerNorm describes a norm over the axes from lead on. The result has the input's dtype.
type layerNorm struct {
	kernel.Norm
	lead  int
	shape tensor.Shape
	dtype tensor.DType
}

func layerNormOf(d *def, centered bool) layerNorm {
	requireFloat(d, 0)
	x, shape := d.In(0), d.Shape("normalized_shape")
	n := layerNorm{kernel.Norm{Centered: centered, Eps: 0x1p-23}, x.NDim() - len(shape), shape, x.DType}
	if len(shape) == 0 || n.lead < 0 || !x.Shape[n.lead:].Equal(shape) {
		fault.Raise(fault.Value,
			"normalized_shape must be one or more last lengths of input, which has shape %v, got %v", x.Shape, shape)
	}
	for i := 1; i < d.Operands(); i++ {
		if in := d.In(i); in != nil {
			requireFloat(d, i)
			if !in.Shape.Equal(shape) {
				fault.Raise(fault.Value, "%s must have normalized_shape, %v, got %v", d.Label(i), shape, in.Shape)
			}
		}
	}
	if !d.Attr("eps").IsNone() {
		n.Eps = d.Float("eps")
	} else if x.DType == tensor.Float64 {
		n.Eps = 0x1p-52
	}
	if !(n.Eps >= 0) {
		fault.Raise(fault.Value, "eps must not be negative, got %v", n.Eps)
	}
	return n
}

func (n layerNorm) axes() []int { return sequence(n.lead + len(n.shape))[n.lead:] }

// flopsForEach counts a square, a sum, a scale and a weight, and with centering, a sum, a difference and a bias.
func (n layerNorm) flopsForEach() int {
	if n.Centered {
		return 7
	}
	return 4
}

// labels labels the input, and a weight or a bias.
func (n layerNorm) labels() (x, row []int) {
	x = labelsExcept(n.lead+len(n.shape), n.axes()...)
	return x, x[n.lead:]
}

func defineLayerNorm(d *def, centered bool) {
	n := layerNormOf(d, centered)
	onMesh(d, n.stepsIfRowsAreCut)
	x, row := n.labels()
	d.Out(n.dtype, d.In(0).Shape)
	d.Labels([][]int{x, row, row}[:d.Operands()], x)
	d.Kernel(byPrecision(n.dtype,
		func(l *local) { normalizeRows[float32](l, n) }, func(l *local) { normalizeRows[float64](l, n) }))
	form.SetOne(d, n.form)
	flopsPerElement(d, 0, n.flopsForEach())
	d.GradAll(autograd.UsesInputs, func(c *call) []*handle {
		if c.NoGrad {
			return runFused(c, layerNormGrad, c.In(0), c.In(1), c.Grad, n.shape, n.Eps, centered)[:len(c.Inputs())]
		}
		return gradsOfSteps(c, func(in []*handle) *handle { return n.steps(c, in) })
	})
}

// steps moves only per-row results along sharded axes.
func (n layerNorm) steps(c *call, in []*handle) *handle {
	mean := func(x *handle) *handle {
		return settled(c, op.Mean(c, x, op.WithAxes(n.axes()), op.WithKeepDims(true)))
	}
	x := widened(c, settled(c, in[0]))
	if n.Centered {
		x = c.Sub(x, mean(x))
	}
	x = c.Mul(x, c.Div(1, op.Sqrt(c, c.Add(mean(op.Square(c, x)), n.Eps))))
	if in[1] != nil {
		x = c.Mul(x, in[1])
	}
	if n.Centered && in[2] != nil {
		x = c.Add(x, in[2])
	}
	return op.AsType(c, x, n.dtype)
}

func normalizeRows[T kernel.Float](l *local, n layerNorm) {
	var optionalBias tensor.Dense
	if n.Centered {
		optionalBias = l.In[2]
	}
	width, rows := n.shape.Size(), kernel.Rows[T]()
	x := floatsOf[T](l, l.In[0])
	weight := floatsOr[T](l, l.In[1], width, 1)
	bias := floatsOr[T](l, optionalBias, width, minusZero)
	result, out := newFloats[T](l.Stream, l.In[0].Shape())
	forEachRow(l, len(x), width, func(i, j int) { rows.Normalize(n.Norm, out[i:j], x[i:j], weight, bias) })
	l.Out[0] = l.Cast(result, n.dtype)
}

// layerNormGrad returns the gradients of the input, the weight and the bias.
var layerNormGrad = &record{
	Name: "layer_norm_grad", Results: 3,
	Params: params{
		inputParam, tensorParam("weight").Or(nil), tensorParam("grad"),
		shapeParam, param("eps", bridge.KindFloat), param("centered", bridge.KindBool),
	},
	Define: func(d *def) {
		in, shape := d.In(0), d.Shape("shape")
		n := layerNorm{
			kernel.Norm{Centered: d.Bool("centered"), Eps: d.Float("eps")}, in.NDim() - len(shape), shape, in.DType,
		}
		x, row := n.labels()
		d.Out(n.dtype, in.Shape)
		d.Out(n.dtype.Compute(), shape)
		d.Out(n.dtype.Compute(), shape)
		d.Labels([][]int{x, row, x}, x, row, row)
		d.Kernel(byPrecision(n.dtype,
			func(l *local) { normalizeGrads[float32](l, n) }, func(l *local) { normalizeGrads[float64](l, n) }))
		form.Set(d, n.gradForm)
		// It normalizes again, and the gradients take about twice that.
		flopsPerElement(d, 0, 3*n.flopsForEach())
	},
}

func normalizeGrads[T kernel.Float](l *local, n layerNorm) {
	// Each block of rows has its own totals, so that sums stay short and do not depend on the threads.
	const blockRows = 64
	width, count, rows := n.shape.Size(), l.In[0].Shape()[:n.lead].Size(), kernel.Rows[T]()
	blocks := (count + blockRows - 1) / blockRows
	x, weight, grad := floatsOf[T](l, l.In[0]), floatsOr[T](l, l.In[1], width, 1), floatsOf[T](l, l.In[2])
	result, out := newFloats[T](l.Stream, l.In[0].Shape())
	parts, totals := newFloats[T](l.Stream, tensor.Shape{blocks, 2, width})
	l.ForRange(blocks, blockRows*width, func(first, last int) {
		clear(totals[2*first*width : 2*last*width])
		for row := first * blockRows; row < min(last*blockRows, count); row++ {
			i, j, own := row*width, (row+1)*width, totals[row/blockRows*2*width:]
			rows.NormalizeGrad(n.Norm, out[i:j], own[:width], own[width:2*width], x[i:j], grad[i:j], weight)
		}
	})
	l.Out[0] = l.Cast(result, n.dtype)
	for i := range 2 {
		l.Out[1+i] = l.Reshape(l.Reduce(tensor.Sum, parts.Slice(1, i, 1, 1), []int{0}, parts.DType()), n.shape)
	}
}
