package fused

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/weight"
	"github.com/meshcast/meshcast/tensor"
)

// Linear is a float32 product, plus a bias, in which the inputs are packed and the weight is read where it lies.
var Linear = &autograd.Op{
	Name: "packed_linear", Params: []bridge.Param{required("x"), required("weight"), nullable("bias")},
	Define: func(d *autograd.Def) {
		x, w := d.In(0).Shape, d.In(1).Shape
		last := len(x) - 1
		d.Out(tensor.Float32, x.With(last, w[0]))
		labelled(d, [][]int{append(autograd.Sequence(last), dist.Whole), {last, dist.Whole}, {last}},
			autograd.Sequence(last+1))
		d.Work(x[:last].Size()*w.Size()/16 + w.Size())
		tape.SetFLOPs(d, 2*float64(x.Size())*float64(w[0]))
		rows := func(l *dist.Local) tensor.Shape { return tensor.Shape{l.In[0].Shape()[:last].Size(), w[1]} }
		d.Kernel(func(l *dist.Local) {
			product := weight.Products(l.Stream, l.Reshape(l.In[0], rows(l)), weight.Term{
				Weight: l.In[1], Bias: l.In[2],
			})
			l.Out[0] = l.Reshape(product[0], l.OutBox(0).Shape())
		})
		form.SetOne(d, func(l form.Local) *prim.Node {
			product := weight.ProductForm(l.Node(0).Reshape(rows(l.Local)...), l.Node(1), l.Node(2), prim.Float32)
			return product.Reshape(l.OutBox(0).Shape()...)
		})
	},
}
