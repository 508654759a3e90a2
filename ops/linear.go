package ops

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
)

func init() {
	wideProduct.Define = func(d *def) { defineLinear(d, true) }
	register(&record{
		Name: "linear", Go: "Linear", Python: inFunctional, Doc: "Returns input @ weight.T + bias, for a weight of shape (out, in).",
		Params: params{inputParam, tensorParam("weight"), tensorParam("bias").Or(nil)}, Define: func(d *def) { defineLinear(d, false) },
		Samples: samples{{reals(2, 5, 7), reals(2, 7), reals(2)}, {reals(5), reals(7, 5)}, {reals(2, 0), reals(1, 0), reals(1)}},
	})
}

// wideProduct is linear without a bias, whose result is not rounded to 16 bits.
var wideProduct = &record{Name: "wide_product", Params: params{inputParam, tensorParam("weight"), tensorParam("bias").Or(nil)}}

func defineLinear(d *def, wide bool) {
	requireDims(d, 0, 1)
	x, weight, bias := d.In(0), d.In(1), d.In(2)
	last := x.NDim() - 1
	if weight.NDim() != 2 || weight.Shape[1] != x.Shape[last] {
		fault.Raise(fault.Value, "weight must have shape (out, %d) for input of shape %v, got %v", x.Shape[last], x.Shape, weight.Shape)
	}
	if bias != nil && !bias.Shape.Equal(weight.Shape[:1]) {
		fault.Raise(fault.Value, "bias must have shape %v for weight of shape %v, got %v", weight.Shape[:1], weight.Shape, bias.Shape)
	}
	requireFloat(d, 0)
	requireFloat(d, 1)
	dtype, rows, labels := d.Promote(0, 1), sequence(last), sequence(last+1)
	summed, biasLabels := last+1, []int(nil)
	switch {
	case bias == nil:
	case d.Promote(0, 1, 2) != dtype:
		d.Expand(func(c *call) *handle { return c.Add(op.Linear(c, c.Tensor(0), c.Tensor(1)), c.In(2)) })
		return
	default:
		summed, biasLabels = dist.Whole, labels[last:]
		onMesh(d, separateBias)
	}
	shape := x.Shape.With(last, weight.Shape[0])
	d.ComputeIn(dtype, 0, 1)
	if wide {
		d.Out(dtype.Compute(), shape)
	} else {
		d.Out(dtype, shape)
	}
	d.Labels([][]int{append(rows, summed), {last, summed}, biasLabels}, labels)
	costsProduct(d, shape.Size(), x.Shape[last])
	form.Portable(d, func(l *local) {
		box := l.OutBox(0)
		l.Out[0] = l.Reshape(l.MatMulAdd(asRows(l, l.In[0]), l.In[1].SwapAxes(0, 1), l.In[2], box.DType()), box.Shape())
	})
	grad := func(c *call) *handle { return asDType(c, c.Grad, dtype) }
	d.Grad(0, usesIn(1), func(c *call) *handle { return op.Linear(c, grad(c), op.MatrixTranspose(c, c.Tensor(1))) })
	d.Grad(1, usesIn(0), func(c *call) *handle { return op.ContractRows(c, grad(c), c.Tensor(0)) })
	d.Grad(2, 0, passOn.of)
}

// addBiasUnrounded takes the product and then adds the bias. Like the kernel, it rounds only once.
func addBiasUnrounded(d *def) {
	dtype := d.Promote(0, 1)
	d.Expand(func(c *call) *handle {
		if !dtype.IsHalf() {
			return c.Add(op.Linear(c, c.Tensor(0), c.Tensor(1)), c.In(2))
		}
		return op.AsType(c, c.Add(runFused(c, wideProduct, c.In(0), c.In(1), nil)[0], c.In(2)), dtype)
	})
}
