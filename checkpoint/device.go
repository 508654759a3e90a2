package checkpoint

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

// Values on a device pass through the host's memory one shard at a time. The host does all the
// cutting and joining, so the device has nothing to compile.

var devices = dist.Internal(friend.Key{})

// valueToSave returns t's value, which the caller holds, or raises the reason why it has no elements.
func valueToSave(c *dist.Context, t *autograd.Tensor) *dist.Value {
	v := t.Value()
	defer v.Release()
	if v.Device() == tensor.Meta {
		return devices.Transfer(c, v, tensor.CPU)
	}
	devices.RaiseIfSpoiled(v)
	return v.Retain()
}

// download returns a shard in the host's memory. It is good until the context's stream closes.
func download(c *dist.Context, v *dist.Value, position int) region.Part {
	shard := devices.Piece(v, position)
	defer shard.Release()
	copied := devices.Transfer(c, shard, tensor.CPU)
	defer copied.Release()
	return region.Part{Box: boxOf(v.Spec.Boxes()[position]), Data: c.Stream.Hold(copied.Shard(0))}
}

// shardFinder returns a function that gives the local shard which has a box. The box must not be empty.
func shardFinder(spec *dist.Spec) func(region.Box) (position int) {
	held, boxes := spec.Distinct(), spec.Boxes()
	tree := region.NewTree(len(held), func(i int) region.Box { return boxOf(boxes[held[i]]) })
	return func(box region.Box) int { return held[tree.Meeting(box)[0]] }
}

// readValue returns a value on a device, which the caller holds. from gives the reads that fill some parts.
// The reads for the CPU are only appended to later, so that those of all tensors run together.
func readValue(c *dist.Context, spec *dist.Spec, device tensor.Device, from source, later *[]incoming) *dist.Value {
	if device == tensor.CPU {
		v := allocate(spec)
		*later = append(*later, from(localParts(v))...)
		return v
	}
	s := tensor.Stream{Device: device}
	defer s.Close()
	return devices.Build(&s, spec, func(position int, box dist.Box) tensor.Dense {
		defer c.Stream.Close()
		return devices.UploadShard(c, &s, spec, position, from.read(&c.Stream, box))
	})
}

// source gives the reads that fill parts of a stored tensor.
type source func(parts []region.Part) []incoming

func (from source) read(s *tensor.Stream, box dist.Box) tensor.Dense {
	data := s.Allocate(box.Geometry)
	fill(s, from([]region.Part{{Box: boxOf(box), Data: data}}))
	return data
}
