package ops

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// runningProducts multiplies each element of x by the product of those before it. Its gradient for x is that of
// the whole cumulative product, so the first operand gets none, and serves only second derivatives.
var runningProducts = &record{
	Name: "running_products", Params: params{tensorParam("before"), xParam, lastAxisParam},
	Define: func(d *def) {
		dtype, axis := d.In(1).DType, d.Int("axis")
		defineMap(d, dtype, tensor.Product.Pairwise(dtype))
		d.GradAll(autograd.UsesInputs, func(c *call) []*handle {
			return []*handle{nil, c.Mul(c.Tensor(0), carriedBack(c, c.Tensor(1), c.Grad, axis))}
		})
	},
}

// carriedBack returns b, where b[i] = grad[i] + x[i+1] * b[i+1].
//
// An infinite factor does not distribute over a sum, so ranks could not join their pieces of one scan that had any.
// The first scan therefore takes only the sign of such a factor, and the second carries the infinities that it makes.
func carriedBack(c *call, x, grad *handle, axis int) *handle {
	back := func(factors, terms *handle) *handle {
		return op.Scan(c, op.WithFactors(factors), op.WithTerms(terms), op.WithAxis(axis), op.WithReverse(true))
	}
	fixed := op.Detach(c, x)
	isInfinite, signs := op.IsInf(c, fixed), op.Sign(c, fixed)
	factors := op.Where(c, isInfinite, signs, x)
	finite := c.Add(grad, back(factors, c.Mul(grad, factors)))
	jumps := op.Where(c, isInfinite, c.Mul(op.Detach(c, finite), fixed), 0)
	return c.Add(finite, back(signs, jumps))
}
