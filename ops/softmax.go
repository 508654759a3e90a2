package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	for name, doc := range map[string]string{
		"softmax":     "Returns exp(input), scaled to sum to 1 along an axis.",
		"log_softmax": "Returns the logarithm of softmax(input).",
	} {
		register(&record{
			Name: name, Go: goName(name), Python: inFunctional, Doc: doc + " With a dtype, input is cast to it first.",
			Params:  params{inputParam, lastAxisParam, dtypeParam},
			Samples: samples{{reals(5, 7)}, {reals(2, 5, 2), 1}, {reals(2, 0)}},
			Define:  func(d *def) { defineSoftmax(d, name) },
		})
	}
}

// softmax describes a softmax or its logarithm.
type softmax struct {
	axis      int
	logarithm bool
	dtype     tensor.DType
}

func defineSoftmax(d *def, name string) {
	x := d.In(0)
	s := softmax{d.Axis("axis", x.NDim()), name == "log_softmax", d.DType("dtype", x.DType)}
	if s.dtype != x.DType {
		if !s.dtype.IsFloat() {
			fault.Raise(fault.Type, "dtype must be a floating-point type, got %v", s.dtype)
		}
		again := op.Softmax
		if s.logarithm {
			again = op.LogSoftmax
		}
		d.Expand(func(c *call) *handle { return again(c, op.AsType(c, c.Tensor(0), s.dtype), op.WithAxis(s.axis)) })
		return
	}
	requireFloat(d, 0)
	onMesh(d, s.stepsIfRowsAreCut)
	s.defineKernel(d)
	d.Grad(0, usesOut(0), func(c *call) *handle {
		if c.NoGrad {
			return runFused(c, softmaxGrad, c.Out(0), c.Grad, s.axis, s.logarithm)[0]
		}
		y, grad := widened(c, c.Out(0)), widened(c, c.Grad)
		if s.logarithm {
			return c.Sub(grad, c.Mul(op.Exp(c, y), op.Sum(c, grad, op.WithAxis(s.axis), op.WithKeepDims(true))))
		}
		return c.Mul(y, c.Sub(grad, op.Sum(c, c.Mul(grad, y), op.WithAxis(s.axis), op.WithKeepDims(true))))
	})
}

var softmaxGrad = &record{
	Name:   "softmax_grad",
	Params: params{tensorParam("y"), tensorParam("grad"), lastAxisParam, param("logarithm", bridge.KindBool)},
	Define: func(d *def) { softmax{d.Int("axis"), d.Bool("logarithm"), d.In(0).DType}.defineKernel(d) },
}

// steps moves only per-row results along a sharded axis.
func (s softmax) steps(c *call, x *handle) *handle {
	x = widened(c, settled(c, x))
	shifted := c.Sub(x, op.Max(c, op.Detach(c, x), op.WithAxis(s.axis), op.WithKeepDims(true)))
	weights := op.Exp(c, shifted)
	total := settled(c, op.Sum(c, weights, op.WithAxis(s.axis), op.WithKeepDims(true)))
	if s.logarithm {
		return op.AsType(c, c.Sub(shifted, op.Log(c, total)), s.dtype)
	}
	return op.AsType(c, c.Div(weights, total), s.dtype)
}

// defineKernel serves the function, which has one operand, and its gradient, which has two.
func (s softmax) defineKernel(d *def) {
	labels := labelsExcept(d.In(0).NDim(), s.axis)
	d.Out(s.dtype, d.In(0).Shape)
	d.Labels([][]int{labels, labels}[:d.Operands()], labels)
	d.Kernel(byPrecision(s.dtype,
		func(l *local) { softmaxRows[float32](l, s) }, func(l *local) { softmaxRows[float64](l, s) }))
	form.SetOne(d, s.form)
	flopsPerElement(d, 0, 5)
}

func softmaxRows[T kernel.Float](l *local, s softmax) {
	last, rows := l.In[0].NDim()-1, kernel.Rows[T]()
	swapped := func(d tensor.Dense) tensor.Dense {
		if s.axis == last {
			return d
		}
		return d.SwapAxes(s.axis, last)
	}
	in := swapped(l.In[0])
	result, out := newFloats[T](l.Stream, in.Shape())
	x, width := floatsOf[T](l, in), in.Shape()[last]
	forward, backward := rows.Softmax, rows.SoftmaxGrad
	if s.logarithm {
		forward, backward = rows.LogSoftmax, rows.LogSoftmaxGrad
	}
	if len(l.In) == 1 {
		forEachRow(l, len(x), width, func(i, j int) { forward(out[i:j], x[i:j], rows.Max(x[i:j])) })
	} else {
		grad := floatsOf[T](l, swapped(l.In[1]))
		forEachRow(l, len(x), width, func(i, j int) { backward(out[i:j], x[i:j], grad[i:j]) })
	}
	l.Out[0] = swapped(l.Cast(result, s.dtype))
}
