package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/conv"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// A convolution relates images, filters and outputs. Three steps each make one of those from the other two,
// and so are each other's gradients.

type convolution struct{ conv.Shape }

var (
	sweepParam      = param("sweep", bridge.KindInts)
	convolve        = step("convolve", tensorParam("images"), tensorParam("filters"), sweepParam)
	convolveBack    = step("convolve_back", tensorParam("outputs"), tensorParam("filters"), sweepParam)
	convolveFilters = step("convolve_filters", tensorParam("images"), tensorParam("outputs"), sweepParam)
)

func init() {
	convolve.Define = defineConvolve
	convolveBack.Define = defineConvolveBack
	convolveFilters.Define = defineConvolveFilters
}

func (g *convolution) fields() []*int {
	return slices.Concat([]*int{&g.Batch, &g.Groups, &g.Inputs, &g.Outputs}, fieldsOf(&g.Rows), fieldsOf(&g.Columns))
}

func fieldsOf(a *conv.Axis) []*int {
	return []*int{&a.In, &a.Out, &a.Size, &a.Stride, &a.Before, &a.Dilation}
}

// packed lists some fields for an attribute, and unpack sets them from that.
func packed(fields []*int) (values []int) {
	for _, field := range fields {
		values = append(values, *field)
	}
	return values
}

func unpack(d *def, name string, fields []*int) {
	for i, value := range d.Attr(name).Ints() {
		*fields[i] = value
	}
}

func (g convolution) run(c *call, r *record, a, b *handle) *handle {
	return runFused(c, r, a, b, packed(g.fields()))[0]
}

// The places of a convolution's three tensors in the lists of their shapes and labels.
const ofImages, ofFilters, ofOutputs = 0, 1, 2

func (g convolution) shapes() [3]tensor.Shape {
	return [3]tensor.Shape{
		{g.Batch, g.Groups * g.Inputs, g.Rows.In, g.Columns.In},
		{g.Groups * g.Outputs, g.Inputs, g.Rows.Size, g.Columns.Size},
		{g.Batch, g.Groups * g.Outputs, g.Rows.Out, g.Columns.Out},
	}
}

func (g convolution) labels() [3][]int {
	const in, out, whole = 4, 1, dist.Whole
	if g.Groups > 1 {
		return [3][]int{sequence(4), {out, whole, whole, whole}, sequence(4)}
	}
	return [3][]int{{0, in, 2, 3}, {out, in, whole, whole}, sequence(4)}
}

// describe states the step whose two operands and result have some roles. Any other operands have labels of their own.
func (g convolution) describe(d *def, labels [3][]int, others [][]int, roles ...int) {
	in := append([][]int{labels[roles[0]], labels[roles[1]]}, others...)
	d.Out(d.In(0).DType, g.shapes()[roles[2]])
	d.Labels(in, labels[roles[2]])
	costsProduct(d, g.shapes()[ofOutputs].Size(), g.shapes()[ofFilters][1:].Size())
	if g.Groups > 1 {
		onMesh(d, g.keepGroupsWhole(slices.Index(roles, ofImages),
			slices.Index(roles, ofFilters), slices.Index(roles, ofOutputs)))
	}
}

func (g convolution) reads() []halo   { return []halo{{2, g.Rows.Reads}, {3, g.Columns.Reads}} }
func (g convolution) readers() []halo { return []halo{{2, g.Rows.Readers}, {3, g.Columns.Readers}} }

// part returns a rank's convolution, given the shapes of its images and outputs, and where their space starts.
func (g convolution) part(images, outputs tensor.Shape, imagesAt, outputsAt []int) *conv.Shape {
	s := g.Shape
	s.Batch = images[0]
	if g.Groups > 1 {
		s.Groups = images[1] / g.Inputs
	} else {
		s.Inputs, s.Outputs = images[1], outputs[1]
	}
	s.Rows = s.Rows.Part(imagesAt[0], images[2], outputsAt[0], outputs[2])
	s.Columns = s.Columns.Part(imagesAt[1], images[3], outputsAt[1], outputs[3])
	return &s
}

// imagesFor returns the part of operand 0 that a box of the outputs reads, and the convolution between the two.
func (g convolution) imagesFor(l *local, outputs dist.Box) (tensor.Dense, *conv.Shape) {
	images, at := withHalo(l, 0, g.shapes()[ofImages], outputs, g.reads()...)
	return images, g.part(images.Shape(), outputs.Shape(), at, outputs.Corner[2:])
}

func (g convolution) outputsFor(l *local, images dist.Box) (tensor.Dense, *conv.Shape) {
	outputs, at := withHalo(l, 0, g.shapes()[ofOutputs], images, g.readers()...)
	return outputs, g.part(images.Shape(), outputs.Shape(), images.Corner[2:], at)
}

// inSlabs runs a kernel on a few images at a time if their elements must be converted or gathered,
// which bounds the copies.
// It writes the last of the tensors if told to.
func inSlabs[T kernel.Float](
	l *local, s *conv.Shape, writes bool, a, b tensor.Dense, run func(s *conv.Shape, a, b []T),
) {
	const slabElements = 1 << 21
	dtype, size := tensor.DTypeOf[T](), s.Batch
	if a.DType() != dtype || b.DType() != dtype || !a.IsContiguous() || !b.IsContiguous() {
		size = max(slabElements*s.Batch/(a.Size()+b.Size()), 1)
	}
	own := l.Fork()
	defer own.Close()
	for first := 0; first < s.Batch; first += size {
		slab := *s
		slab.Batch = min(size, s.Batch-first)
		to := b.Slice(0, first, slab.Batch, 1)
		wide := to
		if !writes {
			wide = own.Contiguous(own.Cast(to, dtype))
		} else if to.DType() != dtype {
			wide = own.New(dtype, to.Shape())
		}
		run(&slab, tensor.Data[T](own.Contiguous(own.Cast(a.Slice(0, first, slab.Batch, 1), dtype))),
			tensor.Data[T](wide))
		if writes && to.DType() != dtype {
			own.Copy(to, wide)
		}
		own.Close()
	}
}

// unlessEmpty gives zeros if a rank has nothing to multiply, and otherwise runs a kernel.
func unlessEmpty(l *local, s *conv.Shape, run func(out tensor.Dense)) {
	box := l.OutBox(0)
	if s.IsEmpty() {
		l.Out[0] = l.Zeros(box.DType(), box.Shape())
	} else {
		run(l.NewOut(0))
	}
}

// convolved is Convolve in the dtype of a rank's result, which for a pending sum is wider than that of the operands.
func convolved(l form.Local, s *conv.Shape, images, filters func() *node, sweep func(a conv.Axis) prim.Sweep) *node {
	dtype := prim.DType(l.OutBox(0).DType())
	if s.IsEmpty() {
		return prim.Number(dtype, 0)
	}
	return images().As(dtype).Convolve(filters().As(dtype), sweep(s.Rows), sweep(s.Columns))
}

func forwardKernel[T kernel.Float](l *local, g convolution) {
	images, s := g.imagesFor(l, l.OutBox(0))
	unlessEmpty(l, s, func(out tensor.Dense) {
		filters := floatsOf[T](l, l.In[1])
		inSlabs(l, s, true, images, out, func(s *conv.Shape, images, out []T) {
			conv.Forward(l.Stream, s, out, images, filters, nil)
		})
	})
}

func defineConvolve(d *def) {
	var g convolution
	unpack(d, "sweep", g.fields())
	g.describe(d, g.labels(), nil, ofImages, ofFilters, ofOutputs)
	onMesh(d, exchangeHalos(1, theResult, g.reads()...))
	d.Kernel(byPrecision(d.In(0).DType,
		func(l *local) { forwardKernel[float32](l, g) }, func(l *local) { forwardKernel[float64](l, g) }))
	form.SetOne(d, func(l form.Local) *node {
		images, s := g.imagesFor(l.Local, l.OutBox(0))
		return convolved(l, s, func() *node { return tensors.Node(l.Stream, images) },
			func() *node { return l.Node(1) }, func(a conv.Axis) prim.Sweep {
				return prim.Sweep{Results: a.Out, Stride: a.Stride, Before: a.Before, Spread: 1, Dilation: a.Dilation}
			})
	})
	d.Grad(0, usesIn(1), func(c *call) *handle { return g.run(c, convolveBack, c.Grad, c.Tensor(1)) })
	d.Grad(1, usesIn(0), func(c *call) *handle { return g.run(c, convolveFilters, c.Tensor(0), c.Grad) })
}

func backKernel[T kernel.Float](l *local, g convolution) {
	outputs, s := g.outputsFor(l, l.OutBox(0))
	unlessEmpty(l, s, func(out tensor.Dense) {
		filters := floatsOf[T](l, l.In[1])
		inSlabs(l, s, true, outputs, out, func(s *conv.Shape, outputs, out []T) {
			conv.Backward(l.Stream, s, out, outputs, filters)
		})
	})
}

func defineConvolveBack(d *def) {
	var g convolution
	unpack(d, "sweep", g.fields())
	g.describe(d, g.labels(), nil, ofOutputs, ofFilters, ofImages)
	onMesh(d, exchangeHalos(1, theResult, g.readers()...))
	d.Kernel(byPrecision(d.In(0).DType,
		func(l *local) { backKernel[float32](l, g) }, func(l *local) { backKernel[float64](l, g) }))
	form.SetOne(d, func(l form.Local) *node {
		outputs, s := g.outputsFor(l.Local, l.OutBox(0))
		turned := func() *node {
			grouped := l.Node(1).Flip([]int{2, 3}).Reshape(s.Groups, s.Outputs, s.Inputs, s.Rows.Size, s.Columns.Size)
			return grouped.Permute([]int{0, 2, 1, 3, 4}).
				Reshape(s.Groups*s.Inputs, s.Outputs, s.Rows.Size, s.Columns.Size)
		}
		return convolved(l, s,
			func() *node { return tensors.Node(l.Stream, outputs) }, turned, func(a conv.Axis) prim.Sweep {
				return prim.Sweep{
					Results: a.In, Stride: 1, Before: a.Extent() - 1 - a.Before, Spread: a.Stride, Dilation: a.Dilation,
				}
			})
	})
	d.Grad(0, usesIn(1), func(c *call) *handle { return g.run(c, convolve, c.Grad, c.Tensor(1)) })
	d.Grad(1, usesIn(0), func(c *call) *handle { return g.run(c, convolveFilters, c.Grad, c.Tensor(0)) })
}

func filtersKernel[T kernel.Float](l *local, g convolution) {
	images, s := g.imagesFor(l, l.InBox(1))
	sums := l.Zeros(tensor.DTypeOf[T](), l.OutBox(0).Shape())
	if !s.IsEmpty() {
		inSlabs(l, s, false, images, l.In[1], func(s *conv.Shape, images, outputs []T) {
			conv.AddFilterGradient(l.Stream, s, tensor.Data[T](sums), images, outputs)
		})
	}
	l.Out[0] = l.Cast(sums, l.OutBox(0).DType())
}

func defineConvolveFilters(d *def) {
	var g convolution
	unpack(d, "sweep", g.fields())
	g.describe(d, g.labels(), nil, ofImages, ofOutputs, ofFilters)
	onMesh(d, exchangeHalos(1, 1, g.reads()...))
	d.Kernel(byPrecision(d.In(0).DType,
		func(l *local) { filtersKernel[float32](l, g) }, func(l *local) { filtersKernel[float64](l, g) }))
	form.SetOne(d, func(l form.Local) *node {
		// The batch and a group's channels change places.
		images, s := g.imagesFor(l.Local, l.InBox(1))
		swap := []int{1, 0, 2, 3}
		byInput := func() *node {
			grouped := tensors.Node(l.Stream, images).Reshape(s.Batch, s.Groups, s.Inputs, s.Rows.In, s.Columns.In)
			return grouped.Permute([]int{2, 1, 0, 3, 4}).Reshape(s.Inputs, s.Groups*s.Batch, s.Rows.In, s.Columns.In)
		}
		sums := convolved(l, s, byInput, func() *node { return l.Node(1).Permute(swap) }, func(a conv.Axis) prim.Sweep {
			return prim.Sweep{Results: a.Size, Stride: a.Dilation, Before: a.Before, Spread: 1, Dilation: a.Stride}
		})
		if s.IsEmpty() {
			return sums
		}
		return sums.Permute(swap)
	})
	d.Grad(0, usesIn(1), func(c *call) *handle { return g.run(c, convolveBack, c.Tensor(1), c.Grad) })
	d.Grad(1, usesIn(0), func(c *call) *handle { return g.run(c, convolve, c.Tensor(0), c.Grad) })
}
