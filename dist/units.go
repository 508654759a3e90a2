package dist

import (
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// A device may have several units, such as GPUs, to which a process deals its ranks in turn.

func unitCount(device tensor.Device) int {
	if device <= tensor.Meta {
		return 1
	}
	return tensors.Queue(device).Count
}

// isJoined reports whether a device's own collectives reach other processes, each of which then has one rank.
func isJoined(device tensor.Device) bool { return device > tensor.Meta && tensors.Queue(device).Joined }

// unit returns the one, among so many, that serves a local position.
func (m *Mesh) unit(position, count int) int {
	if m == nil {
		return 0
	}
	return m.ranks[position] % job.Here.RanksPerProcess % count
}

// homes returns, at each of Distinct, the units of all the local ranks that share its data. A dense value has none.
func (s *Spec) homes(count int) []prim.Units {
	homes := make([]prim.Units, len(s.Boxes()))
	if s.IsDist() {
		for _, position := range s.Mesh.local {
			homes[s.holders[position]] |= prim.Unit(s.Mesh.unit(position, count))
		}
	}
	return homes
}

// pin has each new shard on a device computed by its ranks' units.
func (v *Value) pin() {
	var homes []prim.Units
	for _, position := range v.Spec.distinct {
		if array := tensors.Array(v.shards[position]); array != nil && array.Queue.Count > 1 {
			if homes == nil {
				homes = v.Spec.homes(array.Queue.Count)
			}
			array.Pin(homes[position])
		}
	}
}

// ownCopy returns a contiguous copy of a shard, which on several units is on those of its ranks alone.
func (v *Value) ownCopy(s *tensor.Stream, position int, homes []prim.Units) tensor.Dense {
	if homes == nil || homes[position] == 0 {
		return s.Clone(v.shards[position])
	}
	return tensors.FromNode(s, tensors.Node(s, v.shards[position]).On(homes[position]))
}

// severalHomes is homes on a device with several units, and otherwise nil.
func (s *Spec) severalHomes(device tensor.Device) []prim.Units {
	if count := unitCount(device); count > 1 && s.IsDist() {
		return s.homes(count)
	}
	return nil
}

// sendAmongUnits cuts out on their own units the parcels that others need, and has those take them.
// The cutting comes first, so that each unit's work is interrupted once.
func (c *Context) sendAmongUnits(copies []transfer, parcels []tensor.Dense, to *Spec, pieces []Piece) {
	takers := to.severalHomes(c.Stream.Device)
	if takers == nil {
		return
	}
	sent, givers := make([]*prim.Node, len(copies)), make([][]prim.Units, len(pieces))
	for i, t := range copies {
		source := pieces[t.piece].Source.Spec
		if givers[t.piece] == nil {
			givers[t.piece] = source.homes(unitCount(c.Stream.Device))
		}
		if from := givers[t.piece][source.holders[t.from]]; from != 0 && takers[t.to]&^from != 0 {
			sent[i] = tensors.Node(&c.Stream, parcels[i]).On(from)
		}
	}
	for i, t := range copies {
		if sent[i] != nil {
			parcels[i] = tensors.FromNode(&c.Stream, sent[i].On(takers[t.to]))
		}
	}
}
