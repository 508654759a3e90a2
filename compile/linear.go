package compile

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/tensor"
)

// largeWeight is a size that no longer stays in a core's cache.
const largeWeight = 1 << 20

// largeProduct gives the fused layers' kernel to a product that none of them took, such as a language model's head.
func largeProduct(root *value) (pattern, func() []*node) {
	var f affine
	var x *value
	found := provided(f.product(bind(&x)), "the product cannot be packed", func() bool {
		return f.canPack(x) && areOn(root.device, f.weight)
	})
	return found, func() []*node {
		var b builder
		matrix := b.byOutput(&f)
		return append(b.nodes, apply(root, fused.Linear, x, matrix, f.bias))
	}
}

// canPack reports whether the product is large, and each rank has its part with nothing moved.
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
