package kvcache

import (
	"math/bits"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// storedAs returns the dtype in which to keep keys on a device. The CPU's kernels compute in float32 at least.
func (c *Cache) storedAs(dtype tensor.DType, device tensor.Device) tensor.DType {
	switch {
	case c.settings.DType != 0:
		return c.settings.DType
	case fused.RunsPrograms(device) && (c.keys == nil || c.keys.Spec.DType == dtype):
		return dtype
	default:
		return dtype.Compute()
	}
}

// capacityFor returns the room to make for some tokens. On a device, each capacity costs a compilation.
func capacityFor(tokens int, device tensor.Device) int {
	if fused.RunsPrograms(device) {
		return 1 << bits.Len(uint(max(tokens, 255)))
	}
	return max(tokens*3/2, 64)
}

// makeRoom gives the cache buffers on a device that can take the added keys.
func (c *Cache) makeRoom(s *autograd.Scope, added fused.Addition, device tensor.Device) {
	want, window := added.Keys, c.settings.Window
	dtype, tokens, stored := c.storedAs(want.DType, device), want.Shape[2], c.rows.mostStored()
	needed, slides := stored+tokens, window > 0 && c.rows.longest() > window
	if slides {
		// What may be dropped does not depend on when it is, which differs from device to device.
		c.oldest = c.length
		c.rows.forgetPaddingBefore(c.oldest)
		c.history.dropBefore(c.oldest)
		needed = window + window/4 + tokens
	}
	capacity := capacityFor(needed, device)
	if c.keys != nil && c.keys.Device() == device {
		have := c.keys.Spec
		isOversized := slides && have.Shape[2] > 4*capacity
		if have.Shape[2] >= stored+tokens && !isOversized && have.SameLayout(want) && have.DType == dtype &&
			c.copies == added.Copies && (!c.stale || !fused.RunsPrograms(device)) {
			return
		}
		if !isOversized {
			capacity = max(capacity, have.Shape[2])
		}
	}
	spec := dist.DenseSpec(dtype, want.Shape.With(2, capacity)).On(want.Mesh, want.Placements)
	kept := c.rows.spans(window)
	remade := func(old *dist.Value) *dist.Value {
		if old != nil && c.copies != added.Copies {
			old = recopied(s, old, c.copies, added.Copies)
			defer old.Release()
		}
		return copied(s, old, spec, device, kept)
	}
	keys := remade(c.keys)
	defer keys.Release()
	c.replace(keys, remade(c.values))
	keys.Retain()
	c.rows.drop(kept)
	c.copies, c.stale = added.Copies, false
}

// replace takes over the holds on new buffers.
func (c *Cache) replace(keys, values *dist.Value) {
	c.keys.Release()
	c.values.Release()
	c.keys, c.values = keys, values
}

// recopied returns a buffer with another number of copies of each key head.
func recopied(s *autograd.Scope, old *dist.Value, have, want int) *dist.Value {
	steps := s.Inner("")
	defer steps.Close()
	heads := make([]int, old.Spec.Shape[1]/have*want)
	for i := range heads {
		heads[i] = i / want * have
	}
	return op.Take(steps, steps.Wrap(old.Retain()), fused.Ints(steps, heads, len(heads)), op.WithAxis(1)).Value()
}

func withTokens(spec *dist.Spec, tokens int) *dist.Spec {
	return dist.DenseSpec(spec.DType, spec.Shape.With(2, tokens)).On(spec.Mesh, spec.Placements)
}

// spans has a run of slots for each row of a buffer.
type spans struct{ first, count []int }

// copied returns a new buffer on a device. Each row has its span of old, if that is not nil, and then zeros.
func copied(s *autograd.Scope, old *dist.Value, spec *dist.Spec, device tensor.Device, kept spans) *dist.Value {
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
		grown, rows := c.Stream.Zeros(box.DType(), box.Shape()), box.Shape()[0]
		own := spans{kept.first[box.Corner[0]:][:rows], kept.count[box.Corner[0]:][:rows]}
		switch {
		case old == nil || grown.Size() == 0 || old.Spec.Shape[2] == 0:
		case device == tensor.CPU:
			for row, count := range own.count {
				from := old.Shard(position).Slice(0, row, 1, 1).Slice(2, own.first[row], count, 1)
				c.Stream.Copy(grown.Slice(0, row, 1, 1).Slice(2, 0, count, 1), from)
			}
		default:
			room := min(spec.Shape[2], old.Spec.Shape[2])
			moved := own.of(&c.Stream, tensors.Node(&c.Stream, old.Shard(position)), room)
			c.Stream.Copy(grown.Slice(2, 0, room, 1), tensors.FromNode(&c.Stream, moved))
		}
		return grown
	})
	if old != nil {
		values.Inherit(buffer, old)
	}
	return buffer
}

// of returns, in primitives, some room for each row that has its span of a buffer and then zeros.
func (kept spans) of(s *tensor.Stream, buffer *prim.Node, room int) *prim.Node {
	batch, heads, capacity, width := buffer.Shape[0], buffer.Shape[1], buffer.Shape[2], buffer.Shape[3]
	shape, slot := []int{batch, heads, room, width}, prim.Positions([]int{1, 1, room, 1}, 2)
	byRow := func(ints []int) *prim.Node { return fused.HostInts(s, ints).Reshape(batch, 1, 1, 1) }
	if slices.Max(kept.first) == 0 {
		buffer = buffer.Region(make([]int, 4), shape)
	} else {
		starts := prim.Positions([]int{batch * heads}, 0).Mul(capacity).Reshape(batch, heads, 1, 1)
		indices := starts.Add(byRow(kept.first)).Add(slot)
		buffer = buffer.Reshape(batch*heads*capacity, width).Take(indices.Reshape(indices.Size())).Reshape(shape...)
	}
	return prim.Where(slot.Lt(byRow(kept.count)).BroadcastTo(shape), buffer, 0)
}
