package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	x1, x2 := tensorParam("x1"), tensorParam("x2")
	register(&record{
		Name: "contract",
		Doc:  "Multiplies x1 and x2 along equal labels, and sums over those that the result lacks. Each label occurs in two lists or all three.",
		Params: params{
			x1, x2, param("labels1", bridge.KindInts), param("labels2", bridge.KindInts),
			param("result", bridge.KindInts),
		},
		Samples: samples{{reals(5, 2, 3), reals(3, 2, 2), []int{0, 1, 2}, []int{2, 3, 1}, []int{3, 1, 0}}},
		Define:  defineContract,
	})
	register(&record{
		Name: "tensordot", Go: "TensorDot", Python: inMain, Handwritten: "x1, x2, axes=2",
		Doc:     "Returns the sum of products over pairs of axes of x1 and x2. The other axes of x1 come first.",
		Params:  params{x1, x2, param("axes1", bridge.KindInts), param("axes2", bridge.KindInts)},
		Samples: samples{{reals(5, 2, 3), reals(3, 2), []int{-1}, []int{0}}, {reals(2), reals(5), []int{}, []int{}}},
		Define:  defineTensorDot,
	})
	register(&record{
		Name: "vecdot", Go: "VecDot", Python: []string{"mc", "linalg"},
		Doc:     "Returns the dot products of x1 and x2 along an axis, which is best counted from the end. The other axes broadcast.",
		Params:  params{x1, x2, lastAxisParam},
		Samples: samples{{reals(5, 2), reals(2)}, {reals(7, 1), reals(7, 2), -2}}, Define: defineVecDot,
	})
}

// productDType returns the dtype of a sum of products of all the operands.
func productDType(d *def) tensor.DType {
	dtype := d.Promote(sequence(d.Operands())...)
	if dtype == tensor.Bool {
		requireDType(d, 0, func(dtype tensor.DType) bool { return dtype != tensor.Bool }, "a numeric")
	}
	return dtype
}

// among returns the labels that others has too, and except those that it lacks.
func among(labels, others []int) []int {
	return slices.DeleteFunc(slices.Clone(labels), func(label int) bool { return !slices.Contains(others, label) })
}

func except(labels, others []int) []int {
	return slices.DeleteFunc(slices.Clone(labels), func(label int) bool { return slices.Contains(others, label) })
}

// positions returns where each of the wanted labels is.
func positions(labels, wanted []int) []int {
	axes := make([]int, len(wanted))
	for i, label := range wanted {
		axes[i] = slices.Index(labels, label)
	}
	return axes
}

func lengthsOf(shape tensor.Shape, axes []int) tensor.Shape {
	lengths := make(tensor.Shape, len(axes))
	for i, axis := range axes {
		lengths[i] = shape[axis]
	}
	return lengths
}

func defineContract(d *def) {
	a, b, out, dtype := d.Attr("labels1").Ints(), d.Attr("labels2").Ints(), d.Attr("result").Ints(), productDType(d)
	batch, inner, rows, columns := among(among(a, b), out), except(a, out), except(a, b), except(b, a)
	both, made := slices.Concat(a, b), slices.Concat(batch, rows, columns)
	if len(a) != d.In(0).NDim() || len(b) != d.In(1).NDim() ||
		!slices.Equal(slices.Sorted(slices.Values(made)), slices.Sorted(slices.Values(out))) ||
		!lengthsOf(d.In(0).Shape, positions(a, among(a, b))).
			Equal(lengthsOf(d.In(1).Shape, positions(b, among(a, b)))) {
		fault.Raise(fault.Value, "labels %v, %v and %v do not fit shapes %v and %v",
			a, b, out, d.In(0).Shape, d.In(1).Shape)
	}
	shape := lengthsOf(slices.Concat(d.In(0).Shape, d.In(1).Shape), positions(both, out))
	d.ComputeIn(dtype, 0, 1)
	d.Out(dtype, shape)
	d.Labels([][]int{a, b}, out)
	costsProduct(d, shape.Size(), lengthsOf(d.In(0).Shape, positions(a, inner)).Size())
	form.Portable(d, func(l *local) {
		matrices := func(t tensor.Dense, labels, rows, columns []int) tensor.Dense {
			size := func(group []int) int { return lengthsOf(t.Shape(), positions(labels, group)).Size() }
			merged := append(lengthsOf(t.Shape(), positions(labels, batch)), size(rows), size(columns))
			return l.Reshape(t.Permute(positions(labels, slices.Concat(batch, rows, columns))), merged)
		}
		product := l.MatMul(matrices(l.In[0], a, rows, inner),
			matrices(l.In[1], b, inner, columns), l.OutBox(0).DType())
		l.Out[0] = l.Reshape(product, lengthsOf(l.OutBox(0).Shape(), positions(out, made))).
			Permute(positions(made, out))
	})
	d.Grad(0, usesIn(1), func(c *call) *handle { return op.Contract(c, c.Grad, c.Tensor(1), out, b, a) })
	d.Grad(1, usesIn(0), func(c *call) *handle { return op.Contract(c, c.Tensor(0), c.Grad, a, out, b) })
}

func defineTensorDot(d *def) {
	x1, x2 := d.In(0), d.In(1)
	axes1, axes2, dtype := d.Axes("axes1", x1.NDim()), d.Axes("axes2", x2.NDim()), productDType(d)
	if !lengthsOf(x1.Shape, axes1).Equal(lengthsOf(x2.Shape, axes2)) {
		fault.Raise(fault.Value,
			"x1 has shape %v and x2 has shape %v, but their axes %v and %v must have the same lengths",
			x1.Shape, x2.Shape, axes1, axes2)
	}
	a, b := sequence(x1.NDim()), sequence(x1.NDim() + x2.NDim())[x1.NDim():]
	for i, axis := range axes2 {
		b[axis] = axes1[i]
	}
	d.Expand(func(c *call) *handle {
		left, right := widened(c, asDType(c, c.Tensor(0), dtype)), widened(c, asDType(c, c.Tensor(1), dtype))
		return asDType(c, op.Contract(c, left, right, a, b, append(except(a, b), except(b, a)...)), dtype)
	})
}

func defineVecDot(d *def) {
	x1, x2, dtype := d.In(0), d.In(1), productDType(d)
	axes := []int{d.Axis("axis", x1.NDim()), d.Axis("axis", x2.NDim())}
	if x1.Shape[axes[0]] != x2.Shape[axes[1]] {
		fault.Raise(fault.Value, "x1 has shape %v and x2 has shape %v, but axis %d must have the same length in both",
			x1.Shape, x2.Shape, d.Int("axis"))
	}
	d.Expand(func(c *call) *handle {
		vectors := func(i int) *handle {
			return op.PermuteDims(c, widened(c, asDType(c, c.Tensor(i), dtype)),
				axesLast(c.Tensor(i).Spec().NDim(), axes[i]))
		}
		return asDType(c, op.Sum(c, c.Mul(vectors(0), vectors(1)), op.WithAxis(-1), op.WithDType(dtype.Compute())),
			dtype)
	})
}
