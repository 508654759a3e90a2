package ops

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func init() {
	register(&record{
		Name: "astype", Go: "AsType", Python: mainAndMethod, Handwritten: "x, dtype, *, copy=True, device=None",
		Doc:     "Returns x with another dtype. Floats become integers by truncation. They stop at the ends of the range, and NaN gives 0.",
		Params:  params{xParam, param("dtype", bridge.KindDType)},
		Samples: samples{{reals(5, 2), tensor.Float64}, {reals(7), tensor.Int32}},
		Define: func(d *def) {
			dtype := d.DType("dtype", 0)
			autograd.DefineCast(d, dtype)
			if dtype == d.In(0).DType {
				defineCopy(d)
			}
		},
	})
	register(&record{
		Name: "clone", Go: "Clone", Python: asMethod, Doc: "Returns a copy of x, through which gradients flow.",
		Params: params{xParam}, Samples: samples{{reals(5, 2)}},
		Define: func(d *def) {
			autograd.DefineCast(d, d.In(0).DType)
			d.Linear(0)
		},
	})
	register(&record{
		Name: "detach", Go: "Detach", Python: asMethod, View: true,
		Doc:    "Returns the value of x, cut off from the graph.",
		Params: params{xParam}, Samples: samples{{reals(5, 2)}},
		Define: func(d *def) {
			handBack(d)
			onMesh(d, handBack)
			d.Constant()
		},
	})
	register(&record{
		Name: "copy_", Doc: "Returns src with the shape, dtype and layout of x.",
		Params:  params{xParam, param("src", bridge.KindOperand)},
		Samples: samples{{reals(5, 2), reals(2)}, {reals(7), 0.5}},
		Define:  defineOverwrite,
	})
}

// handBack makes the operand itself the result.
func handBack(d *def) { d.Move(d.In(0)) }

// defineCopy shares the operand's memory unless it is borrowed: tensors are values, so nobody can tell.
func defineCopy(d *def) {
	d.Linear(0)
	form.Portable(d, func(l *local) {
		l.Out[0] = l.In[0]
		if l.In[0].IsBorrowed() {
			l.Out[0] = l.Clone(l.In[0])
		}
	})
}

func defineOverwrite(d *def) {
	x, src := d.In(0), d.In(1)
	if !autograd.BroadcastsTo(src.Shape, x.Shape) {
		fault.Raise(fault.Value, "src has shape %v, which does not broadcast to the shape of x, %v", src.Shape, x.Shape)
	}
	d.Expand(func(c *call) *handle {
		if c.Tensor(1) == nil {
			return op.FullLike(c, c.Tensor(0), c.In(1))
		}
		return op.BroadcastTo(c, op.AsType(c, c.Tensor(1), x.DType), x.Shape)
	})
}
