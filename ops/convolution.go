package ops

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/conv"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// mostStep limits strides, paddings and the like, so that no product of two overflows.
const mostStep = 1 << 30

var (
	strideParam   = param("stride", bridge.KindInts).Or(1)
	paddingParam  = param("padding", bridge.KindInts).Or(0)
	dilationParam = param("dilation", bridge.KindInts).Or(1)
	groupsParam   = param("groups", bridge.KindInt).Or(1)
)

func init() {
	operands := params{inputParam, tensorParam("weight"), tensorParam("bias").Or(nil), strideParam}
	plain := slices.Concat(operands, params{param("padding", bridge.KindPadding).Or(0), dilationParam, groupsParam})
	turned := slices.Concat(operands, params{
		paddingParam, param("output_padding", bridge.KindInts).Or(0), groupsParam, dilationParam,
	})
	const cuts = " The batch, the channels and space may be sharded; of space, only the edges move."
	for dims, examples := range map[int][2]samples{
		1: {
			{{reals(2, 2, 7), reals(3, 2, 3), reals(3), 2, 1}, {reals(2, 5), reals(4, 1, 2), nil, 1, "same", 2, 2}},
			{{reals(2, 2, 5), reals(2, 1, 3), reals(2), 2, 1, 1, 2}},
		},
		2: {
			{{reals(1, 2, 5, 3), reals(1, 2, 2, 2), nil, []int{1, 2}, 1}},
			{{reals(1, 1, 2, 3), reals(1, 2, 2, 2), nil, []int{3, 1}}},
		},
	} {
		register(&record{
			Name: fmt.Sprintf("conv%dd", dims), Go: fmt.Sprintf("Conv%dD", dims),
			Python: inFunctional, Params: plain, Samples: examples[0],
			Doc: "Returns the cross-correlation of input, (batch, channels, space), with weight, (out, channels / groups, window), plus bias. " +
				`The padding may be "same" or "valid".` + cuts,
			Define: func(d *def) { defineConvolution(d, dims, false) },
		})
		register(&record{
			Name: fmt.Sprintf("conv_transpose%dd", dims),
			Go:   fmt.Sprintf("ConvTranspose%dD", dims), Python: inFunctional,
			Params: turned, Samples: examples[1],
			Doc:    "Returns the transpose of a convolution applied to input, for a weight of shape (channels, out / groups, window), plus bias." + cuts,
			Define: func(d *def) { defineConvolution(d, dims, true) },
		})
	}
}

// perAxis reads an attribute that has one integer for all of some axes, or one for each.
func perAxis(d *def, name string, dims, least int) []int {
	given := d.Attr(name).Ints()
	if len(given) != 1 && len(given) != dims || slices.Min(given) < least || slices.Max(given) > mostStep {
		fault.Raise(fault.Value, "%s must be one integer or %d, from %d to 2**30, got %v",
			name, dims, least, d.Attr(name))
	}
	return slices.Repeat(given, dims/len(given))
}

// requireImages checks operand 0, which may lack the batch, and returns the lengths of its space.
func requireImages(d *def, dims int) tensor.Shape {
	requireFloat(d, 0)
	shape := d.In(0).Shape
	if len(shape) != dims+1 && len(shape) != dims+2 || slices.Contains(shape[len(shape)-dims:], 0) {
		fault.Raise(fault.Value,
			"input must have shape (batch, channels, %s), with or without the batch, and some space, got %v",
			[]string{1: "length", 2: "height, width"}[dims], shape)
	}
	return shape[len(shape)-dims:]
}

// convolutionOf checks a call, and returns the convolution that it is, or is the transpose of.
func convolutionOf(d *def, dims int, turned bool) convolution {
	space, x, weight, groups := requireImages(d, dims), d.In(0).Shape, d.In(1).Shape, d.Int("groups")
	requireFloat(d, 1)
	if len(weight) != dims+2 || weight.Size() == 0 {
		fault.Raise(fault.Value, "weight must have %d dimensions, none of them empty, got shape %v", dims+2, weight)
	}
	if groups < 1 || weight[0]%groups != 0 {
		fault.Raise(fault.Value,
			"groups must be positive and divide the first length of weight, which has shape %v, got %d", weight, groups)
	}
	g := convolution{
		conv.Shape{Batch: x[:len(x)-dims-1].Size(), Groups: groups, Inputs: weight[1], Outputs: weight[0] / groups},
	}
	in, out := groups*weight[1], weight[0]
	if turned {
		in, out = out, in
	}
	if x[len(x)-dims-1] != in {
		fault.Raise(fault.Value, "input must have %d channels for weight of shape %v in %d groups, got shape %v",
			in, weight, groups, x)
	}
	if bias := d.In(2); bias != nil {
		requireFloat(d, 2)
		if !bias.Shape.Equal(tensor.Shape{out}) {
			fault.Raise(fault.Value, "bias must have shape (%d,) for weight of shape %v, got %v",
				out, weight, bias.Shape)
		}
	}
	axes := []conv.Axis{{In: 1, Out: 1, Size: 1, Stride: 1, Dilation: 1}}
	for i, n := range space {
		a := conv.Axis{
			Size: weight[2+i], Stride: perAxis(d, "stride", dims, 1)[i], Dilation: perAxis(d, "dilation", dims, 1)[i],
		}
		axes = append(axes, a)
		if turned {
			axes[i+1] = spreadOver(d, a, n, perAxis(d, "padding", dims, 0)[i], perAxis(d, "output_padding", dims, 0)[i])
		} else {
			axes[i+1] = slidOver(d, a, n, paddingOf(d, a, dims, i))
		}
	}
	g.Rows, g.Columns = axes[dims-1], axes[dims]
	return g
}

// paddingOf returns the padding of both ends of an axis together. As in PyTorch, an odd one goes after it.
func paddingOf(d *def, a conv.Axis, dims, axis int) int {
	if _, isNamed := d.Attr("padding").Object.(string); !isNamed {
		return 2 * perAxis(d, "padding", dims, 0)[axis]
	}
	if d.Choice("padding", "same", "valid") == "valid" {
		return 0
	}
	if a.Stride != 1 {
		fault.Raise(fault.Value, `padding "same" needs a stride of 1, got %v`, d.Attr("stride"))
	}
	return a.Extent() - 1
}

func slidOver(d *def, a conv.Axis, length, padding int) conv.Axis {
	if length+padding < a.Extent() {
		fault.Raise(fault.Value, "the window spans %d, but input, of shape %v, has only %d there with its padding",
			a.Extent(), d.In(0).Shape, length+padding)
	}
	a.In, a.Before, a.Out = length, padding/2, (length+padding-a.Extent())/a.Stride+1
	return a
}

func spreadOver(d *def, a conv.Axis, length, padding, more int) conv.Axis {
	if more >= max(a.Stride, a.Dilation) {
		fault.Raise(fault.Value, "output_padding must be less than the stride or the dilation, got %v",
			d.Attr("output_padding"))
	}
	if float64(length)*float64(a.Stride) > tensor.MaxElements {
		fault.Raise(fault.Value, "stride %v makes the result too long for input of shape %v",
			d.Attr("stride"), d.In(0).Shape)
	}
	a.In, a.Before, a.Out = (length-1)*a.Stride+a.Extent()-2*padding+more, padding, length
	if a.In < 1 {
		fault.Raise(fault.Value, "padding %v leaves nothing of the result, for input of shape %v",
			d.Attr("padding"), d.In(0).Shape)
	}
	return a
}

func defineConvolution(d *def, dims int, turned bool) {
	g, dtype, ndim := convolutionOf(d, dims, turned), d.Promote(0, 1, 2), d.In(0).NDim()
	d.Expand(func(c *call) *handle {
		x, weight := asDType(c, c.Tensor(0), dtype), asDType(c, c.Tensor(1), dtype)
		// The kernels take a batch, and two axes of space.
		added := slices.Concat([]int{0}[:dims+2-ndim], []int{2}[:2-dims])
		if len(added) > 0 {
			x = op.ExpandDims(c, x, op.WithAxes(added))
		}
		if dims == 1 {
			weight = op.ExpandDims(c, weight, op.WithAxes([]int{2}))
		}
		if turned {
			x = g.run(c, convolveBack, x, weight)
		} else {
			x = g.run(c, convolve, x, weight)
		}
		if bias := c.Tensor(2); bias != nil {
			x = c.Add(x, byChannel(c, bias, 4))
		}
		if len(added) > 0 {
			x = op.Squeeze(c, x, op.WithAxes(added))
		}
		return x
	})
}

// byChannel shapes a vector so that it runs along axis 1 of a tensor.
func byChannel(c *call, vector *handle, ndim int) *handle {
	return op.Reshape(c, vector, slices.Concat(vector.Spec().Shape, slices.Repeat([]int{1}, ndim-2)))
}
