package compile

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/weight"
)

// affine is a product with a weight, and perhaps a bias.
type affine struct {
	weight, bias *value
	// inputFirst says that the weight is (in, out), where linear has it (out, in).
	inputFirst bool
	// quantized is the product's node if the weight is blocks.
	quantized *node
}

// product matches input times the weight, with a bias only if linear adds it.
func (f *affine) product(input pattern) pattern {
	matrix, bias := constantOf(&f.weight), optional(constantOf(&f.bias))
	return either(
		provided(either(is(ref.Linear, input, matrix, bias),
			setting(&f.inputFirst, true, is(ref.MatMul, input, matrix))),
			"a weight is not a matrix", func() bool { return f.weight.spec != nil && f.weight.spec.NDim() == 2 }),
		func(m *match, a bridge.Arg, rest func() bool) bool {
			// Any other op has had its failure.
			n := producer(a)
			return n != nil && n.op == weight.Linear &&
				isNode(&f.quantized, weight.Linear, input, matrix, bias)(m, a, rest)
		})
}

// biased matches p plus the bias, which p must not have added yet.
func (f *affine) biased(p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		var bias *value
		sum := commutes(ref.Add, constantOf(&bias), func(m *match, a bridge.Arg, rest func() bool) bool {
			return p(m, a, func() bool { return f.bias == nil && assume(&f.bias, bias, rest) })
		})
		// A residual is an addition too, and failing inside it would hide the real reason.
		n := producer(a)
		return n != nil && slices.ContainsFunc(n.operands(), func(v *value) bool { return v.constant }) &&
			sum(m, a, rest)
	}
}

func (f *affine) of(input pattern) pattern {
	return either(f.product(input), f.biased(f.product(input)))
}

// plus matches the residual connection around f, however its additions are grouped.
func (f *affine) plus(residual, input pattern) pattern {
	return either(commutes(ref.Add, f.of(input), residual), f.biased(commutes(ref.Add, f.product(input), residual)))
}

func (f *affine) outputs() int {
	if f.inputFirst {
		return f.weight.spec.Shape[1]
	}
	return f.weight.spec.Shape[0]
}

func (f *affine) hasRowBias() bool {
	if f.bias == nil {
		return true
	}
	shape := f.bias.spec.Shape
	return len(shape) > 0 && shape.Size() == f.outputs() && shape[len(shape)-1] == f.outputs()
}

// quantizedProduct has a product with dequantised weights, such as a tied head's, read their blocks.
func quantizedProduct(root *value) (pattern, func() []*node) {
	var f affine
	var x *value
	var decoded *node
	isDecoded := func() bool {
		v, isTransposed := f.weight, false
		if n := v.node; n != nil && n.op == ref.MatrixTranspose ||
			n != nil && n.op == ref.PermuteDims && slices.Equal(n.args[1].Ints(), []int{1, 0}) {
			v, isTransposed = origin(n.args[0]), true
		}
		decoded = v.node
		return decoded != nil && decoded.op == weight.Dequantize &&
			isTransposed == f.inputFirst && x.spec.DType.IsFloat()
	}
	return provided(f.product(bind(&x)), "the weight is not quantised", isDecoded), func() []*node {
		return []*node{
			apply(root, weight.Linear, x, decoded.args[0], f.bias, decoded.attr("width"), decoded.attr("dtype")),
		}
	}
}
