package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "matmul", Go: "MatMul", Python: []string{"mc", "linalg"},
		Doc:    "Returns the matrix product of x1 and x2. Leading axes broadcast, and a 1-D operand is a vector.",
		Params: params{tensorParam("x1"), tensorParam("x2")}, Define: defineMatMul,
		Samples: samples{
			{reals(5, 7), reals(7, 2)}, {reals(2, 5, 7), reals(7, 2)}, {reals(2, 1, 1, 2), reals(5, 2, 2)},
			{reals(7), reals(2, 7, 5)}, {reals(5, 7), reals(7)}, {reals(5), reals(5)}, {reals(2, 0), reals(0, 5)},
		},
	})
	register(&record{
		Name:   "contract_rows",
		Doc:    "Returns the sum, over all leading axes, of the outer products of the rows of x1 and x2.",
		Params: params{tensorParam("x1"), tensorParam("x2")}, Samples: samples{{reals(2, 5, 7), reals(2, 5, 2)}},
		Define: func(d *def) { defineContractRows(d, false) },
	})
}

func defineMatMul(d *def) {
	for i := range 2 {
		requireDims(d, i, 1)
		requireDType(d, i, func(dtype tensor.DType) bool { return dtype != tensor.Bool }, "a numeric")
	}
	a, b, dtype := d.In(0).Shape, d.In(1).Shape, d.Promote(0, 1)
	aLead, bLead := a[:max(len(a)-2, 0)], b[:max(len(b)-2, 0)]
	inner := a[len(a)-1]
	if inner != b[len(bLead)] {
		fault.Raise(fault.Value, "x1 has shape %v and x2 has shape %v, but the inner lengths %d and %d must be equal",
			a, b, inner, b[len(bLead)])
	}
	batch, ok := tensor.BroadcastShapes(aLead, bLead)
	if !ok {
		fault.Raise(fault.Value, "x1 has shape %v and x2 has shape %v, whose leading axes do not broadcast", a, b)
	}
	if len(a) == 1 || len(b) == 1 {
		d.Expand(func(c *call) *handle { return vectorProduct(c, a, b) })
		return
	}
	rows, columns, summed := len(batch), len(batch)+1, len(batch)+2
	shape := append(slices.Clone(batch), a[len(a)-2], b[len(b)-1])
	d.ComputeIn(dtype, 0, 1)
	d.Out(dtype, shape)
	d.Labels([][]int{
		append(autograd.BroadcastLabels(aLead, batch), rows, summed),
		append(autograd.BroadcastLabels(bLead, batch), summed, columns),
	}, sequence(len(shape)))
	costsProduct(d, shape.Size(), inner)
	form.Portable(d, func(l *local) { l.Out[0] = l.MatMul(l.In[0], l.In[1], l.OutBox(0).DType()) })
	// An operand that was broadcast gets a sum of products, which must not be rounded one by one.
	gradFor := func(c *call, lead tensor.Shape) *handle {
		if lead.Size() < batch.Size() {
			return widened(c, c.Grad)
		}
		return c.Grad
	}
	d.Grad(0, usesIn(1), func(c *call) *handle {
		return op.MatMul(c, gradFor(c, aLead), op.MatrixTranspose(c, c.Tensor(1)))
	})
	d.Grad(1, usesIn(0), func(c *call) *handle {
		if len(b) == 2 {
			return op.ContractRows(c, c.Tensor(0), c.Grad)
		}
		return op.MatMul(c, op.MatrixTranspose(c, c.Tensor(0)), gradFor(c, bLead))
	})
}

// vectorProduct treats a vector as one row or one column, and drops that axis from the result.
func vectorProduct(c *call, a, b tensor.Shape) *handle {
	left, right := c.Tensor(0), c.Tensor(1)
	if len(a) == 1 {
		left = op.Reshape(c, left, []int{1, a[0]})
	}
	if len(b) == 1 {
		right = op.Reshape(c, right, []int{b[0], 1})
	}
	product := op.MatMul(c, left, right)
	shape := slices.Clone(product.Spec().Shape)
	rows := len(shape) - 2
	if len(a) == 1 {
		shape = slices.Delete(shape, rows, rows+1)
	}
	if len(b) == 1 {
		shape = shape[:len(shape)-1]
	}
	return op.Reshape(c, product, shape)
}

// defineContractRows serves a weight's gradient. Flattening the leading axes
// first would move data whenever any but the first is sharded.
func defineContractRows(d *def, wide bool) {
	requireDims(d, 0, 1)
	requireDims(d, 1, 1)
	a, b, dtype := d.In(0).Shape, d.In(1).Shape, floatOr(d.Promote(0, 1))
	lead := len(a) - 1
	if !a[:lead].Equal(b[:len(b)-1]) {
		fault.Raise(fault.Value, "x1 has shape %v and x2 has shape %v, which may differ on the last axis only", a, b)
	}
	d.ComputeIn(dtype, 0, 1)
	if wide {
		dtype = dtype.Compute()
	}
	d.Out(dtype, tensor.Shape{a[lead], b[lead]})
	d.Labels([][]int{sequence(lead + 1), append(sequence(lead), lead+1)}, []int{lead, lead + 1})
	costsProduct(d, a[lead]*b[lead], a[:lead].Size())
	form.Portable(d, func(l *local) {
		l.Out[0] = l.MatMul(asRows(l, l.In[0]).SwapAxes(0, 1), asRows(l, l.In[1]), l.OutBox(0).DType())
	})
	d.Grad(0, usesIn(1), func(c *call) *handle { return op.MatMul(c, c.Tensor(1), op.MatrixTranspose(c, c.Grad)) })
	d.Grad(1, usesIn(0), func(c *call) *handle { return op.MatMul(c, c.Tensor(0), c.Grad) })
}

// asRows merges all of d's axes but the last.
func asRows(l *local, d tensor.Dense) tensor.Dense {
	last := d.NDim() - 1
	return l.Reshape(d, tensor.Shape{d.Shape()[:last].Size(), d.Shape()[last]})
}
