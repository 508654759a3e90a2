package fused

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Addition describes keys and values that are about to join a cache.
type Addition struct {
	// Keys is (batch, heads, tokens, width), and has each of the model's key heads Copies times over.
	Keys   *dist.Spec
	Copies int
	// Window, unless it is 0, is how many tokens these queries see at most.
	Window int
	// Real is nil, or comes from ReadMask.
	Real []bool
	// Sources are what they are made from. They are on the device of the first.
	Sources []*autograd.Tensor
}

// Extend makes room in a cache, and calls write. Only then do the new tokens count.
type Extend func(s *autograd.Scope, added Addition, write Write)

// Write puts new keys and values into a cache's buffers.
// On a device that RunsPrograms, it returns the buffers that replace them.
type Write func(keys, values *autograd.Tensor, slots *Slots) []*autograd.Tensor

// Padding is the slot of a token that a cache does not store.
const Padding = -1

// Slots says where new tokens go in a cache's buffers. Each row's real tokens lie there end to end,
// so a query sees the slots up to its own, or with a Window, only that many of them.
type Slots struct {
	// Each has the slots of Tokens tokens for each row. If it is nil, every row's run from First on.
	First, Tokens int
	Each          []int
	Window        int
}

// Step is the payload of an op that attends. Only a fused layer's has the layer.
type Step struct {
	*Slots
	layer *Layer[Operand]
	// first, if set, has the slots' First on the device.
	first *dist.Value
}

var stepParam = attribute("step", bridge.KindPayload)

// Retain does nothing.
func (*Step) Retain() {}

// Release does nothing.
func (*Step) Release() {}

// slotsOf returns those of the rows that a rank has of its first operand.
func slotsOf(l *dist.Local) Slots {
	slots, rows := *l.Payload.(*Step).Slots, l.InBox(0)
	if slots.Each != nil {
		slots.Each = slots.Each[rows.Corner[0]*slots.Tokens:][:rows.Shape()[0]*slots.Tokens]
	}
	return slots
}

func (s *Slots) of(row, token int) int {
	if s.Each == nil {
		return s.First + token
	}
	return s.Each[row*s.Tokens+token]
}

func (s *Slots) last() int {
	if s.Each == nil {
		return s.First + s.Tokens - 1
	}
	return slices.Max(s.Each)
}

func (s *Slots) firstSeen(slot int) int {
	if s.Window == 0 {
		return 0
	}
	return max(slot+1-s.Window, 0)
}

// ReadMask returns which tokens of a padding mask are real, or nil for no mask. On meta, all are.
func ReadMask(s *autograd.Scope, mask *autograd.Tensor) []bool {
	if mask == nil {
		return nil
	}
	isReal := slices.Repeat([]bool{true}, mask.Spec().Shape.Size())
	if mask.Device() == tensor.Meta {
		return isReal
	}
	read := s.Read("cached_attention", mask)
	defer read.Release()
	for i, x := range tensor.ToSlice[float64](read) {
		// A mask that is meant to be added to the scores has 0 for a real token.
		isReal[i] = x != 0
		if x != 0 && x != 1 {
			fault.Raise(fault.Value, "mask must have only 1 for a token and 0 for padding, got %v", x)
		}
	}
	return isReal
}

// KeyCopies returns how many times to repeat each key head, so that ranks beyond the key heads have work too. Ranks
// get whole copies with their query heads, and the fewest copies win that leave the busiest rank the least to project.
func KeyCopies(heads, keyHeads, ranks int) int {
	if keyHeads == 0 {
		return 1
	}
	group, best := heads/keyHeads, 1
	load := func(copies int) int { return (keyHeads*copies + ranks - 1) / ranks * (group/copies + 1) }
	for copies := 2; copies <= group; copies++ {
		if group%copies == 0 && load(copies) < load(best) {
			best = copies
		}
	}
	return best
}

// RanksAlong returns the number of pieces into which placements cut an axis.
func RanksAlong(mesh *dist.Mesh, placements dist.Placements, axis int) int {
	ranks := 1
	for dim, p := range placements {
		if p == dist.Shard(axis) {
			ranks *= mesh.Shape()[dim]
		}
	}
	return ranks
}
