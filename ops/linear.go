package ops

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

var (
	linearParams = params{inputParam, tensorParam("weight"), tensorParam("bias").Or(nil)}
	// linearIn is linear with its operands rounded to a dtype. With wide set, its result is not.
	linearIn = step("linear",
		append(linearParams[:3:3], param("dtype", bridge.KindDType), param("wide", bridge.KindBool))...)
	// wideContractRows is contract_rows with a result that is not rounded to 16 bits.
	wideContractRows = step("contract_rows", tensorParam("x1"), tensorParam("x2"))
)

func init() {
	linearIn.Define = func(d *def) { defineLinear(d, d.DType("dtype", 0), d.Bool("wide")) }
	wideContractRows.Define = func(d *def) { defineContractRows(d, true) }
	register(&record{
		Name: "linear", Go: "Linear", Python: inFunctional,
		Doc:    "Returns input @ weight.T + bias, for a weight of shape (out, in).",
		Params: linearParams, Define: func(d *def) { defineLinear(d, 0, false) },
		Samples: samples{
			{reals(2, 5, 7), reals(2, 7), reals(2)}, {reals(5), reals(7, 5)}, {reals(2, 0), reals(1, 0), reals(1)},
		},
	})
}

// requireLinear checks the first two operands, and another that is a bias.
func requireLinear(d *def, biasAt int) {
	requireDims(d, 0, 1)
	x, weight, bias := d.In(0).Shape, d.In(1).Shape, d.In(biasAt)
	if width := x[len(x)-1]; len(weight) != 2 || weight[1] != width {
		fault.Raise(fault.Value, "%s must have shape (out, %d) for input of shape %v, got %v",
			d.Label(1), width, x, weight)
	}
	if bias != nil && !bias.Shape.Equal(weight[:1]) {
		fault.Raise(fault.Value, "%s must have shape %v for weight of shape %v, got %v",
			d.Label(biasAt), weight[:1], weight, bias.Shape)
	}
	requireFloat(d, 0)
	requireFloat(d, 1)
}

// defineLinear takes 0 for the dtype to which the operands promote.
func defineLinear(d *def, dtype tensor.DType, wide bool) {
	requireLinear(d, 2)
	x, weight, bias, isGiven := d.In(0), d.In(1), d.In(2), dtype != 0
	if !isGiven {
		dtype = d.Promote(0, 1)
	}
	last := x.NDim() - 1
	rows, labels, summed, biasLabels := sequence(last), sequence(last+1), last+1, []int(nil)
	switch {
	case bias == nil:
	case !isGiven && d.Promote(0, 1, 2) != dtype:
		d.Expand(func(c *call) *handle { return c.Add(op.Linear(c, c.Tensor(0), c.Tensor(1)), c.In(2)) })
		return
	default:
		summed, biasLabels = dist.Whole, labels[last:]
		onMesh(d, separateBias(dtype))
	}
	shape, rounds := x.Shape.With(last, weight.Shape[0]), isGiven && weight.DType != dtype
	d.ComputeIn(dtype, 0, 1)
	if wide {
		d.Out(dtype.Compute(), shape)
	} else {
		d.Out(dtype, shape)
	}
	d.Labels([][]int{append(rows, summed), {last, summed}, biasLabels}, labels)
	costsProduct(d, shape.Size(), x.Shape[last])
	form.Portable(d, func(l *local) {
		box, turned, bias := l.OutBox(0), l.In[1].SwapAxes(0, 1), l.In[2]
		if rounds && turned.IsContiguous() {
			turned = l.Cast(turned, dtype)
		} else if rounds {
			turned = l.Cast(l.In[1], dtype).SwapAxes(0, 1)
		}
		if isGiven && bias.Valid() {
			bias = l.Cast(bias, dtype)
		}
		l.Out[0] = l.Reshape(l.MatMulAdd(asRows(l, l.In[0]), turned, bias, box.DType()), box.Shape())
	})
	grad := func(c *call) *handle { return asDType(c, c.Grad, dtype) }
	d.Grad(0, usesIn(1), func(c *call) *handle {
		if rounds {
			return runFused(c, linearIn, grad(c), op.MatrixTranspose(c, c.Tensor(1)), nil, dtype, false)[0]
		}
		return op.Linear(c, grad(c), op.MatrixTranspose(c, c.Tensor(1)))
	})
	d.Grad(1, usesIn(0), func(c *call) *handle {
		if rounds {
			return runFused(c, wideContractRows, grad(c), c.Tensor(0))[0]
		}
		return op.ContractRows(c, grad(c), c.Tensor(0))
	})
	d.Grad(2, 0, passOn.of)
}

// addBiasUnrounded takes the product and then adds the bias. Like the kernel, it rounds only once.
func addBiasUnrounded(d *def, dtype tensor.DType) {
	d.Expand(func(c *call) *handle {
		if !dtype.IsHalf() {
			return c.Add(op.Linear(c, c.Tensor(0), c.Tensor(1)), c.In(2))
		}
		product := runFused(c, linearIn, c.In(0), c.In(1), nil, dtype, true)[0]
		return op.AsType(c, c.Add(product, asDType(c, c.Tensor(2), dtype)), dtype)
	})
}
