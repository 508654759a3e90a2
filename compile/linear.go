package compile

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// largeWeight is a size that no longer stays in a core's cache. Packed, it is read from memory in order.
const largeWeight = 1 << 20

// largeProduct packs the weight of a product that no fused layer took, such as a language model's head.
func largeProduct(root *value) (pattern, func() []*node) {
	var f affine
	var x *value
	return provided(f.product(bind(&x)), "the product cannot be packed", func() bool { return f.canPack(x) }), func() []*node {
		grouped := cutOf(f.weight).group(f.weight, f.inputFirst, nil, []int{f.outputs(), 1})
		packed := applyOp(&value{}, packWeight, grouped.results[0], false)
		return []*node{grouped, packed, applyOp(root, packedLinear, x, packed.results[0], f.bias)}
	}
}

// canPack reports whether the product is large, and each rank has its part with nothing moved, as a packed weight needs.
func (f *affine) canPack(x *value) bool {
	w, byOutput := f.weight.spec, dist.Shard(0)
	if f.inputFirst {
		byOutput = dist.Shard(1)
	}
	for _, v := range []*value{x, f.weight, f.bias} {
		if v != nil && (v.spec == nil || v.spec.DType != tensor.Float32 || !v.spec.Mesh.Equal(w.Mesh)) {
			return false
		}
	}
	for dim, p := range x.spec.Placements {
		byRows := w.Placements[dim].IsReplicate() && !p.IsPartial() && p != dist.Shard(x.spec.NDim()-1)
		byColumns := w.Placements[dim] == byOutput && p.IsReplicate()
		if !byRows && !byColumns || f.bias != nil && f.bias.spec.Placements[dim] != w.Placements[dim] {
			return false
		}
	}
	return w.Shape.Size() >= largeWeight
}

var packedLinear = &autograd.Op{
	Name: "packed_linear", Params: []bridge.Param{required("x"), required("weight"), nullable("bias")},
	Define: func(d *autograd.Def) {
		x, weight := d.In(0).Shape, d.In(1).Shape
		last := len(x) - 1
		d.Out(tensor.Float32, x.With(last, weight[0]))
		labelled(d, [][]int{append(autograd.Sequence(last), dist.Whole), {last, dist.Whole, dist.Whole}, {last}}, autograd.Sequence(last+1))
		d.Work(x[:last].Size()*weight.Size()/16 + weight.Size())
		d.Kernel(func(l *dist.Local) { l.Out[0] = multiply(l.Stream, l.In[0], l.In[1], false, floats(l, 2), nil) })
	},
}
