package fused

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// Linear is a product with a weight from PackWeight, plus a bias.
var Linear = &autograd.Op{
	Name: "packed_linear", Params: []bridge.Param{required("x"), required("weight"), nullable("bias")},
	Define: func(d *autograd.Def) {
		x, weight := d.In(0).Shape, d.In(1).Shape
		last := len(x) - 1
		d.Out(tensor.Float32, x.With(last, weight[0]))
		in := [][]int{append(autograd.Sequence(last), dist.Whole), {last, dist.Whole, dist.Whole}, {last}}
		labelled(d, in, autograd.Sequence(last+1))
		d.Work(x[:last].Size()*weight.Size()/16 + weight.Size())
		tape.SetFLOPs(d, 2*float64(x.Size())*float64(weight[0]))
		d.Kernel(func(l *dist.Local) { l.Out[0] = multiply(l.Stream, l.In[0], l.In[1], false, floats(l, 2), nil) })
		form.SetOne(d, func(l form.Local) *prim.Node { return product(l.Node(0), l.Node(1), false, l.Node(2)) })
	},
}
