package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	axis, index := param("axis", bridge.KindInt), tensorParam("index")
	register(&record{
		Name: "scatter_elements", Called: "scatter", Go: "Scatter",
		Python: mainAndMethod, TakesDim: true, Effects: checksIndices,
		Doc:     "Returns input with each element of src at its own position, but on one axis where index says. Of several writes to one place, the last wins.",
		Params:  params{inputParam, axis, index, param("src", bridge.KindOperand)},
		Samples: samples{{reals(5, 3), 1, indices(3, 5, 2), reals(5, 2)}, {reals(3, 2), 0, indices(3, 2, 1), 0.5}},
		Define:  func(d *def) { defineScatterElements(d, false) },
	})
	register(&record{
		Name: "scatter_add", Go: "ScatterAdd", Python: mainAndMethod, TakesDim: true, Effects: checksIndices,
		Doc:     "Returns input with each element of src added at its own position, but on one axis where index says.",
		Params:  params{inputParam, axis, index, tensorParam("src")},
		Samples: samples{{reals(5, 3), 1, indices(3, 5, 2), reals(5, 3)}},
		Define:  func(d *def) { defineScatterElements(d, true) },
	})
	register(&record{
		Name: "index_add", Go: "IndexAdd", Python: mainAndMethod, TakesDim: true,
		Effects: checksIndices, Define: defineIndexAdd,
		Doc: "Returns input with alpha times each slice of source along an axis added to the slice that index names.",
		Params: params{
			inputParam, axis, index, tensorParam("source"), param("alpha", bridge.KindScalar).Or(1).Keyword(),
		},
		Samples: samples{{reals(3, 2), 0, indices(3, 5), reals(5, 2), -0.5}},
	})
	register(&record{
		Name: "masked_fill", Go: "MaskedFill", Python: mainAndMethod, Define: defineMaskedFill,
		Doc:     "Returns input with value, a number or a 0-d tensor, where mask is true. The two broadcast.",
		Params:  params{inputParam, tensorParam("mask"), param("value", bridge.KindOperand)},
		Samples: samples{{reals(5, 2), flags(2), 0.5}, {reals(7), flags(7), reals()}},
	})
	register(&record{
		Name: "one_hot", Go: "OneHot", Python: inFunctional, Define: defineOneHot,
		Doc: "Returns int64 rows of num_classes, with a 1 at each id. By default the largest id decides their length.",
		Effects: func(argument arguments) autograd.Effects {
			return autograd.MayRaise | when(argument("num_classes").Scalar.Float() < 0, autograd.ShapeFromValues)
		},
		Params:  params{tensorParam("tensor"), param("num_classes", bridge.KindInt).Or(-1)},
		Samples: samples{{indices(3, 5, 2), 3}, {indices(3, 7)}},
	})
	register(&record{
		Name: "bincount", Go: "BinCount", Python: mainAndMethod, Define: defineBinCount,
		Effects: (autograd.MayRaise | autograd.ShapeFromValues).Always,
		Doc:     "Returns how often each integer from 0 to the largest occurs in a vector, or the sum of its weights. The result has minlength or more.",
		Params:  params{inputParam, tensorParam("weights").Or(nil), param("minlength", bridge.KindInt).Or(0)},
		Samples: samples{{indices(4, 7)}, {indices(3, 5), reals(5), 4}},
	})
}

// asVector gives a 0-d shape one axis, as PyTorch does for these ops.
func asVector(shape tensor.Shape) tensor.Shape {
	if len(shape) == 0 {
		return tensor.Shape{1}
	}
	return shape
}

func requireDTypeOfInput(d *def, operand int) {
	requireDType(d, operand, func(dtype tensor.DType) bool { return dtype == d.In(0).DType }, "input's")
}

// addedAt returns x plus values in the places that gather would read. It rounds only the result, and bools add as or.
func addedAt(c *call, x, values *handle, index []any, axes []int) *handle {
	dtype := x.Spec().DType
	wide := dtype.Compute()
	if !dtype.IsFloat() {
		wide = tensor.Int64
	}
	x = asDType(c, settled(c, x), wide)
	sums := op.ScatterSums(c, c.Uniform(x.Spec(), 0), asDType(c, values, wide), index, axes, values.Spec().Shape)
	return asDType(c, c.Add(x, placedLike(c, sums, x)), dtype)
}

func defineScatterElements(d *def, adds bool) {
	x, shape, source := asVector(d.In(0).Shape), asVector(d.In(1).Shape), asVector(d.In(2).Shape)
	axis, isNumber := d.Axis("axis", len(x)), d.IsScalar(2)
	requireInteger(d, 1)
	if !isNumber {
		requireDTypeOfInput(d, 2)
	}
	if d.In(1).Shape.Size() == 0 && len(shape) != len(x) {
		shape, source = make(tensor.Shape, len(x)), x
		isNumber = true
	}
	kept := make([]any, len(shape))
	for i, n := range shape {
		if len(shape) != len(x) || i != axis && n > x[i] || !isNumber && (len(source) != len(x) || n > source[i]) {
			fault.Raise(fault.Value,
				"index has shape %v, which must fit in that of src, %v, and on every axis but %d in that of input, %v",
				shape, source, axis, x)
		}
		kept[i] = span{0, n, 1}.slice()
	}
	others := slices.Delete(sequence(len(x)), axis, axis+1)
	d.Expand(func(c *call) *handle {
		index, input, values := slices.Clone(kept), op.Reshape(c, c.Tensor(0), x), c.In(2)
		index[axis] = op.Reshape(c, c.Tensor(1), shape)
		if !isNumber {
			values = op.GetItem(c, op.Reshape(c, c.Tensor(2), source), kept)
		} else if c.Tensor(2) != nil {
			values = op.Zeros(c, shape, op.WithDType(input.Spec().DType))
		}
		if adds {
			return op.Reshape(c, addedAt(c, input, values.(*handle), index, others), c.Tensor(0).Spec().Shape)
		}
		return op.Reshape(c, runFused(c, scatterVarying, input, values, index, others, shape)[0],
			c.Tensor(0).Spec().Shape)
	})
}

func defineIndexAdd(d *def) {
	x, count, alpha := asVector(d.In(0).Shape), d.In(1).Shape.Size(), d.Attr("alpha").Scalar
	axis := d.Axis("axis", len(x))
	requireInteger(d, 1)
	requireDTypeOfInput(d, 2)
	if d.In(1).NDim() > 1 || !asVector(d.In(2).Shape).Equal(x.With(axis, count)) {
		fault.Raise(fault.Value, "index must be a vector, and source have shape %v, got shapes %v and %v",
			x.With(axis, count), d.In(1).Shape, d.In(2).Shape)
	}
	if alpha.DType().IsFloat() && !d.In(0).DType.IsFloat() {
		fault.Raise(fault.Type, "alpha must be an integer for input of dtype %v, got %v", d.In(0).DType, alpha)
	}
	others := slices.Delete(sequence(len(x)), axis, axis+1)
	d.Expand(func(c *call) *handle {
		ids := op.Reshape(c, c.Tensor(1), append([]int{count}, slices.Repeat([]int{1}, len(x)-1-axis)...))
		values := op.Reshape(c, c.Tensor(2), x.With(axis, count))
		if alpha.Float() != 1 {
			values = c.Mul(widened(c, values), alpha)
		}
		return op.Reshape(c, addedAt(c, op.Reshape(c, c.Tensor(0), x), values, along(axis, ids), others),
			c.Tensor(0).Spec().Shape)
	})
}

func defineMaskedFill(d *def) {
	requireDType(d, 1, isBool, "the bool")
	if d.In(2).NDim() > 0 {
		fault.Raise(fault.Value, "value must be a number or a 0-d tensor, got shape %v", d.In(2).Shape)
	}
	broadcastOperands(d)
	dtype := d.In(0).DType
	needsCast := d.Promote(0, 2) != dtype
	d.Expand(func(c *call) *handle {
		value := c.In(2)
		if needsCast {
			value = op.Full(c, []int{}, value, op.WithDType(dtype))
		}
		return op.Where(c, c.Tensor(1), value, c.Tensor(0))
	})
}

// countOfIDs reads one more than the largest of some ids, none of which may be negative.
func countOfIDs(c *call, ids *handle, name string) int {
	if ids.Spec().Shape.Size() == 0 {
		return 0
	}
	// A negative id counts as the largest of all, so one read finds both.
	largest := c.Item("", op.Max(c, op.AsType(c, ids, tensor.Uint64))).Bits()
	if largest >= tensor.MaxElements {
		fault.Raise(fault.Value, "%s must be from 0 to 2**56, got %d", name, int64(largest))
	}
	return int(largest) + 1
}

func defineOneHot(d *def) {
	requireInteger(d, 0)
	given := d.Int("num_classes")
	if given < -1 || given == -1 && d.In(0).Shape.Size() == 0 {
		fault.Raise(fault.Value, "num_classes must not be negative, or may be -1 if there are ids, got %d for shape %v",
			given, d.In(0).Shape)
	}
	d.Expand(func(c *call) *handle {
		ids, classes := asIDs(c, c.Tensor(0)), given
		if classes < 0 {
			classes = countOfIDs(c, ids, "each id")
		} else {
			ids = idsBelow(c, ids, classes, "each id must be in [0, %d)")
		}
		return op.AsType(c, op.Equal(c, withLastAxis(c, ids), op.Arange(c, classes)), tensor.Int64)
	})
}

func defineBinCount(d *def) {
	requireInteger(d, 0)
	x, weights, least, dtype := d.In(0).Shape, d.In(1), d.Int("minlength"), tensor.Int64
	if len(x) != 1 || least < 0 || weights != nil && !weights.Shape.Equal(x) {
		fault.Raise(fault.Value,
			"input must be a vector, any weights as long, and minlength not negative, got shape %v and minlength %d",
			x, least)
	}
	if weights != nil {
		dtype = tensor.Float64
		if weights.DType == tensor.Float32 {
			dtype = tensor.Float32
		}
	}
	d.Expand(func(c *call) *handle {
		ids, values := asIDs(c, c.Tensor(0)), c.Tensor(1)
		if values == nil {
			values = op.OnesLike(c, ids)
		}
		zeros := op.Zeros(c, []int{max(least, countOfIDs(c, ids, "input"))}, op.WithDType(dtype))
		return op.ScatterSums(c, zeros, asDType(c, values, dtype), []any{ids}, []int{}, x)
	})
}
