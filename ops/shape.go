package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "reshape", Go: "Reshape", Python: inMain, View: true,
		Doc:    "Returns the elements of x in a new shape, in which one length may be -1.",
		Copies: func(args []bridge.Arg) bool { return len(args) > 2 && args[2].Scalar.Bits() != 0 },
		Params: params{xParam, shapeParam, param("copy", bridge.KindBool).Or(nil).Keyword()},
		Define: func(d *def) {
			shape := resolveShape(d)
			if d.Bool("copy") {
				d.Expand(func(c *call) *handle { return op.Clone(c, op.Reshape(c, c.Tensor(0), shape)) })
			} else {
				defineReshape(d, shape, d.Attr("copy").IsNone())
			}
		},
		Samples: samples{
			{reals(5, 2), []int{-1}}, {reals(6, 2), []int{3, 1, 4}},
			{reals(2, 6), []int{2, 2, 3}}, {reals(0, 2), []int{2, 0}},
		},
	})
	register(&record{
		Name: "flatten", Go: "Flatten", Python: asMethod, View: true,
		Doc:     "Returns x with the axes from start_axis to end_axis merged into one.",
		Params:  params{xParam, param("start_axis", bridge.KindInt).Or(0), param("end_axis", bridge.KindInt).Or(-1)},
		Samples: samples{{reals(5, 2)}, {reals(2, 3, 2), 1}, {reals()}}, Define: defineFlatten,
	})
}

func defineFlatten(d *def) {
	shape := d.In(0).Shape
	if len(shape) == 0 {
		shape = tensor.Shape{1}
	}
	first, last := d.Axis("start_axis", len(shape)), d.Axis("end_axis", len(shape))
	if first > last {
		fault.Raise(fault.Value, "start_axis must not come after end_axis, got %d and %d for shape %v",
			d.Int("start_axis"), d.Int("end_axis"), shape)
	}
	defineReshape(d, slices.Concat(shape[:first], tensor.Shape{shape[first : last+1].Size()}, shape[last+1:]), true)
}

// resolveShape reads the shape attribute and fills in a length of -1.
func resolveShape(d *def) tensor.Shape {
	x, shape := d.In(0), tensor.Shape(d.Attr("shape").Ints())
	free := slices.Index(shape, -1)
	if free >= 0 {
		shape[free] = 1
	}
	shape.Check("shape")
	if free >= 0 && shape.Size() > 0 {
		shape[free] = x.Shape.Size() / shape.Size()
	} else if free >= 0 {
		fault.Raise(fault.Value, "shape %v is ambiguous, because it has both -1 and 0", d.Attr("shape"))
	}
	if shape.Size() != x.Shape.Size() {
		fault.Raise(fault.Value, "shape %v does not hold the %d elements of x, which has shape %v",
			d.Attr("shape"), x.Shape.Size(), x.Shape)
	}
	return shape
}

// reshaping is one kind of reshape.
type reshaping struct {
	// x is for an error message, which shows its layout if it has one.
	x       *dist.Spec
	shape   tensor.Shape
	mayCopy bool
}

func (r *reshaping) needCopy() {
	if !r.mayCopy && r.shape.Size() > 0 {
		fault.Raise(fault.Value, "x, which is %v, needs a copy to take shape %v, but copy is False", r.x, r.shape)
	}
}

func defineReshape(d *def, shape tensor.Shape, mayCopy bool) {
	x := d.In(0)
	r := &reshaping{x, shape, mayCopy}
	d.Out(x.DType, shape)
	d.Linear(0)
	onMesh(d, r.across)
	form.Portable(d, func(l *local) {
		l.Out[0] = l.Reshape(l.In[0], l.OutBox(0).Shape())
		if !mayCopy && l.Device == tensor.CPU && l.Out[0].Size() > 0 && l.Out[0].Pointer() != l.In[0].Pointer() {
			r.needCopy()
		}
	})
	d.Grad(0, 0, func(c *call) *handle { return op.Reshape(c, c.Grad, x.Shape) })
}
