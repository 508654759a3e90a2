package ops

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

// The layers of a network are defined twice: as fused kernels, and as steps made of other ops.
// The steps serve where a row is cut across ranks, and when backward is itself differentiated.
// The kernels' records are not registered, so only an op that has validated their arguments can run them.

var inputParam = tensorParam("input")

// runFused runs a record that has no typed call.
func runFused(c *call, r *record, args ...any) []*handle {
	return c.Apply(nil, r, bridge.PackAll(args))
}

// gradsOfSteps returns the gradients that backward needs, by running steps on the operands and differentiating that.
func gradsOfSteps(c *call, steps func(in []*handle) *handle) []*handle {
	options := autograd.GradOptions{CreateGraph: !c.NoGrad, RetainGraph: !c.NoGrad}
	defer func(noGrad bool) { c.NoGrad = noGrad }(c.NoGrad)
	c.NoGrad = false
	in := c.Inputs()
	var wanted []*handle
	for i := range in {
		if c.Needs(i) {
			// One tensor may be several operands, and each needs a gradient of its own.
			in[i] = op.AsType(c, in[i], in[i].Spec().DType)
			wanted = append(wanted, in[i])
		}
	}
	found, grads := c.Scope.Grad([]*handle{steps(in)}, wanted, c.Grads[:1], options), make([]*handle, len(in))
	for i := range grads {
		if c.Needs(i) {
			grads[i], found = found[0], found[1:]
		}
	}
	return grads
}

// byPrecision picks the kernel for a float dtype. 16-bit floats compute in float32.
func byPrecision(dtype tensor.DType, single, double dist.Kernel) dist.Kernel {
	if dtype == tensor.Float64 {
		return double
	}
	return single
}

// floatsOf returns d's elements in row-major order.
func floatsOf[T kernel.Float](l *local, d tensor.Dense) []T {
	return tensor.Data[T](l.Contiguous(l.Cast(d, tensor.DTypeOf[T]())))
}

// floatsOr is floatsOf for an operand that may be None, which stands for n copies of a value.
func floatsOr[T kernel.Float](l *local, d tensor.Dense, n int, value float64) []T {
	if !d.Valid() {
		d = l.Full(tensor.DTypeOf[T](), tensor.Shape{n}, tensor.FloatScalar(value))
	}
	return floatsOf[T](l, d)
}

// newFloats returns a row-major tensor with arbitrary contents, and its elements.
func newFloats[T kernel.Float](s *tensor.Stream, shape tensor.Shape) (tensor.Dense, []T) {
	d := s.New(tensor.DTypeOf[T](), shape)
	return d, tensor.Data[T](d)
}

// forEachRow calls body, in parallel, with the bounds of each row among size elements.
func forEachRow(l *local, size, width int, body func(start, stop int)) {
	if size > 0 {
		l.ForRange(size/width, width+16, func(first, last int) {
			for row := first; row < last; row++ {
				body(row*width, (row+1)*width)
			}
		})
	}
}

// withLastAxis gives t a last axis of length 1.
func withLastAxis(c *call, t *handle) *handle {
	return op.Reshape(c, t, append(slices.Clone(t.Spec().Shape), 1))
}

// probability reads an attribute that must lie in [0, 1].
func probability(d *def, name string) float64 {
	p := d.Float(name)
	if !(p >= 0 && p <= 1) {
		fault.Raise(fault.Value, "%s must be between 0 and 1, got %v", name, p)
	}
	return p
}
