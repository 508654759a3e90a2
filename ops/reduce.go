package ops

import (
	"slices"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// reduction is what the ops that combine elements along axes have in common.
type reduction struct {
	axes []int
	// kept is the result's shape with the axes left in, and shape its final one.
	kept, shape tensor.Shape
	labels      []int
	count       int
}

// reductionOf reads the axis and keepdims attributes.
func reductionOf(d *def) reduction {
	x, keepdims := d.In(0), d.Bool("keepdims")
	r := reduction{axes: d.Axes("axis", x.NDim()), kept: slices.Clone(x.Shape), shape: tensor.Shape{}, count: 1}
	for axis, label := range labelsExcept(x.NDim(), r.axes...) {
		if label != axis {
			r.count, r.kept[axis] = r.count*x.Shape[axis], 1
		}
		if label == axis || keepdims {
			r.shape = append(r.shape, r.kept[axis])
			r.labels = append(r.labels, label)
		}
	}
	return r
}

// define gives the op its result and rule. Each rank reduces its own part, and finish may change that.
func (r reduction) define(
	d *def, how tensor.Reduction, dtype tensor.DType, finish func(l *local, part tensor.Dense) tensor.Dense,
) {
	d.Out(dtype, r.shape)
	d.Labels([][]int{sequence(d.In(0).NDim())}, r.labels)
	d.Rule.Reduction = how
	d.ComputeIn(dtype, 0)
	if how == tensor.Sum && !dtype.IsHalf() {
		d.Linear(0)
	}
	form.Deferrable(d, func(l *local) {
		part := l.Reduce(how, l.Cast(l.In[0], dtype), r.axes, dtype.Compute())
		if how == tensor.Sum && dtype.IsFloat() && !r.addsRows(l) {
			part = fromZero(l, part)
		}
		if finish != nil {
			part = finish(l, part)
		}
		box := l.OutBox(0)
		l.Out[0] = l.Reshape(l.Cast(part, box.DType()), box.Shape())
	})
}

// addsRows reports whether a rank's sum runs in the loop for rows, which starts from zero.
func (r reduction) addsRows(l *local) bool {
	last := l.In[0].NDim() - 1
	return l.Device == tensor.CPU && slices.Contains(r.axes, last) && l.In[0].Shape()[last] > 1
}

// fromZero adds zero to sums. As in NumPy, none is then minus zero, however its terms were grouped.
func fromZero(l *local, sums tensor.Dense) tensor.Dense {
	add := tensor.Sum.Pairwise(sums.DType())
	// A compiler would leave the addition out.
	add.Form = func(in ...*node) *node { return prim.Where(in[0].Eq(0), 0, in[0]) }
	return l.Compute(add, tensor.NewGeometry(sums.DType(), sums.Shape()), sums, tensor.IntScalar(0).Dense(sums.DType()))
}

// restore puts the reduced axes back into a result or its gradient, with length 1.
func (r reduction) restore(c *call, t *handle) *handle { return op.Reshape(c, t, r.kept) }

func reductionSamples() samples {
	return samples{{reals(5, 2)}, {reals(2, 5, 7), 1}, {reals(5, 1, 2), []int{0, -1}, true}}
}

func init() {
	register(&record{
		Name: "sum", Go: "Sum", Python: mainAndMethod,
		Doc:     "Returns the sum of x along the axes, or of all of it. Integers and bools add up in 64 bits.",
		Params:  params{xParam, axesParam, keepdimsParam, dtypeParam},
		Samples: append(reductionSamples(), []any{reals(0, 2), 0}),
		Define: func(d *def) {
			r, dtype := reductionOf(d), d.DType("dtype", accumulatorOf(d.In(0).DType))
			r.define(d, tensor.Sum, dtype, nil)
			d.Grad(0, 0, func(c *call) *handle { return r.restore(c, c.Grad) })
		},
	})
	register(&record{
		Name: "mean", Go: "Mean", Python: mainAndMethod, Doc: "Returns the mean of x along the axes, or of all of it.",
		Params: params{xParam, axesParam, keepdimsParam}, Samples: reductionSamples(), Define: defineMean,
	})
	extremum("max", "largest", tensor.Max)
	extremum("min", "smallest", tensor.Min)
}

func accumulatorOf(dtype tensor.DType) tensor.DType {
	switch {
	case dtype.IsFloat():
		return dtype
	case dtype.IsUnsigned():
		return tensor.Uint64
	default:
		return tensor.Int64
	}
}

var divideLoops = loops{f32: kernel.Binary(vector.Divide), f64: kernel.Binary(kernel.Divide[float64])}

func defineMean(d *def) {
	r, dtype := reductionOf(d), floatOr(d.In(0).DType)
	if exactFloat(d.In(0).DType) != dtype.Compute() {
		expandStatistic(d, func(c *call, r statistic, x *handle) *handle { return op.Mean(c, x, r.over, r.keep) })
		return
	}
	loop, computed := divideLoops.forDType(dtype)
	divide := &tensor.Elementwise{
		Loop: loop, In: [3]tensor.DType{computed, computed}, Out: computed, Form: primitive(prim.Divide),
	}
	// Every rank divides by the global count, so uneven shards weigh what they should.
	count := tensor.IntScalar(int64(r.count)).Dense(computed)
	r.define(d, tensor.Sum, dtype, func(l *local, part tensor.Dense) tensor.Dense {
		return l.Compute(divide, tensor.NewGeometry(computed, part.Shape()), part, count)
	})
	d.Grad(0, 0, func(c *call) *handle { return c.Div(widened(c, r.restore(c, c.Grad)), r.count) })
}

// widened returns t in float32 if it is a 16-bit float.
func widened(c *call, t *handle) *handle {
	if dtype := t.Spec().DType; dtype.IsHalf() {
		return op.AsType(c, t, dtype.Compute())
	}
	return t
}

func extremum(name, adjective string, how tensor.Reduction) {
	register(&record{
		Name: name, Go: goName(name), Python: mainAndMethod,
		Doc: "Returns the " + adjective +
			" element of x along the axes, or NaN if there is one. Ties share the gradient evenly.",
		Params: params{xParam, axesParam, keepdimsParam}, Samples: reductionSamples(),
		Define: func(d *def) {
			r := reductionOf(d)
			if r.count == 0 {
				fault.Raise(fault.Value, "x has shape %v, so there is no %s element along axis %v",
					d.In(0).Shape, adjective, r.axes)
			}
			r.define(d, how, d.In(0).DType, nil)
			d.Grad(0, usesIn(0)|usesOut(0), func(c *call) *handle {
				isNaN := op.NotEqual(c, c.In(0), c.In(0))
				chosen := op.Maximum(c, op.Equal(c, c.In(0), r.restore(c, c.Out(0))), isNaN)
				grad := widened(c, r.restore(c, c.Grad))
				ties := op.Sum(c, chosen, op.WithAxes(r.axes), op.WithKeepDims(true))
				return op.Where(c, chosen, c.Div(grad, ties), 0)
			})
		},
	})
}
