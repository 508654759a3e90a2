package ops

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
)

func init() {
	register(&record{
		Name: "linear", Go: "Linear", Python: inFunctional, Doc: "Returns input @ weight.T + bias, for a weight of shape (out, in).",
		Params: params{inputParam, tensorParam("weight"), tensorParam("bias").Or(nil)}, Define: defineLinear,
		Samples: samples{{reals(2, 5, 7), reals(2, 7), reals(2)}, {reals(5), reals(7, 5)}, {reals(2, 0), reals(1, 0), reals(1)}},
	})
}

func defineLinear(d *def) {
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
		onMesh(d, widenCutProduct(withoutBias, dtype, last, 1))
	case d.Promote(0, 1, 2) != dtype:
		addBiasAfter(d)
		return
	default:
		summed, biasLabels = dist.Whole, labels[last:]
		onMesh(d, separateBias)
	}
	shape := x.Shape.With(last, weight.Shape[0])
	d.ComputeIn(dtype, 0, 1)
	d.Out(dtype, shape)
	d.Labels([][]int{append(rows, summed), {last, summed}, biasLabels}, labels)
	costsProduct(d, shape.Size(), x.Shape[last])
	form.Portable(d, func(l *local) {
		l.Out[0] = l.Reshape(l.MatMulAdd(asRows(l, l.In[0]), l.In[1].SwapAxes(0, 1), l.In[2], dtype), l.OutBox(0).Shape())
	})
	d.Grad(0, usesIn(1), func(c *call) *handle { return op.Linear(c, c.Grad, op.MatrixTranspose(c, c.Tensor(1))) })
	d.Grad(1, usesIn(0), func(c *call) *handle { return op.ContractRows(c, c.Grad, c.Tensor(0)) })
	d.Grad(2, 0, passOn.of)
}

func withoutBias(c op.Caller, input, weight *handle) *handle { return op.Linear(c, input, weight) }

func addBiasAfter(d *def) {
	d.Expand(func(c *call) *handle { return c.Add(withoutBias(c, c.Tensor(0), c.Tensor(1)), c.In(2)) })
}
