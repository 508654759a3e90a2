package kvcache

import (
	"math/bits"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// storedAs returns the dtype in which a cache on a device keeps keys. The CPU's kernels compute in float32 at least.
func storedAs(dtype tensor.DType, device tensor.Device) tensor.DType {
	if fused.RunsPrograms(device) {
		return dtype
	}
	return dtype.Compute()
}

// capacityFor returns the room to make for some tokens. On a device, each capacity costs a compilation.
func capacityFor(tokens int, device tensor.Device) int {
	if fused.RunsPrograms(device) {
		return 1 << bits.Len(uint(max(tokens, 255)))
	}
	return max(tokens*3/2, 64)
}

// regrown returns a buffer on a device with the layout of added, the first tokens of old, and then zeros to spare.
func regrown(s *autograd.Scope, old *dist.Value, added *dist.Spec, device tensor.Device, tokens int) *dist.Value {
	capacity := capacityFor(tokens+added.Shape[2], device)
	if old != nil && old.Device() == device {
		capacity = max(capacity, old.Spec.Shape[2])
	}
	return copied(s, old, withTokens(added, capacity), device, tokens)
}

func withTokens(spec *dist.Spec, tokens int) *dist.Spec {
	return dist.DenseSpec(spec.DType, spec.Shape.With(2, tokens)).On(spec.Mesh, spec.Placements)
}

// copied returns a new buffer on a device that has the first tokens of old, if that is not nil, and then zeros.
func copied(s *autograd.Scope, old *dist.Value, spec *dist.Spec, device tensor.Device, tokens int) *dist.Value {
	c := s.Context("")
	defer c.Stream.Close()
	if old != nil {
		old = values.Transfer(c, old, device)
		defer old.Release()
		old = c.Reshard(old, old.Spec.On(spec.Mesh, spec.Placements))
		defer old.Release()
	}
	c.Stream.Device = device
	buffer := values.Build(&c.Stream, spec, func(position int, box dist.Box) tensor.Dense {
		grown := c.Stream.Zeros(box.DType(), box.Shape())
		switch {
		case old == nil:
		case device == tensor.CPU:
			c.Stream.Copy(grown.Slice(2, 0, tokens, 1), old.Shard(position).Slice(2, 0, tokens, 1))
		default:
			room := min(spec.Shape[2], old.Spec.Shape[2])
			kept := tensors.Node(&c.Stream, old.Shard(position).Slice(2, 0, room, 1))
			kept = prim.Where(prim.Positions(kept.Shape, 2).Lt(prim.Position(tokens)), kept, 0)
			c.Stream.Copy(grown.Slice(2, 0, room, 1), tensors.FromNode(&c.Stream, kept))
		}
		return grown
	})
	if old != nil {
		values.Inherit(buffer, old)
	}
	return buffer
}
