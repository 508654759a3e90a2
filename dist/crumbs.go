package dist

import (
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/tensor"
)

// When every rank has a crumb for every other, the copies grow with the square of the ranks, whatever the data.
// Ranks that share a process then put the whole together once, and each takes its part of that.

const (
	// Below crumbBytes, starting a copy costs more than making it twice.
	crumbBytes = pool.MinBytes
	// Up to fewPartners, a rank deals with each directly.
	fewPartners = 8
)

// findWhole sets the layout that a hop of crumbs passes through.
func (h *hop) findWhole() {
	ranks := h.to.Mesh.shape[h.dim]
	if ranks <= fewPartners || h.kind != ReduceScatter && h.kind != AllToAll {
		return
	}
	// A sum's one more copy is shared among all its addends, so it pays for larger parts too.
	limit := 16 * crumbBytes
	if h.kind == AllToAll {
		limit = ranks * crumbBytes
	}
	if h.to.largestShardBytes() < limit {
		h.whole = h.to.On(h.to.Mesh, h.to.Placements.With(h.dim, Replicate()))
	}
}

// takeThroughWhole is takeLocally for a hop of crumbs. The whole counts for no rank.
func (c *Context) takeThroughWhole(h *hop, v *Value) *Value {
	wholes := map[int]tensor.Dense{}
	return build(&c.Stream, h.to, func(position int, box Box) tensor.Dense {
		c.Stream.CheckInterrupt()
		if box.Size() == 0 {
			return c.Stream.Allocate(box.Geometry)
		}
		all := h.whole.Boxes()[position]
		if !wholes[all.original].Valid() {
			wholes[all.original] = c.collect(h, v, position, all)
		}
		inside, _, _ := all.overlap(box)
		return c.Stream.Clone(wholes[all.original].Region(inside, box.Shape()))
	})
}

// ReshardAsOne moves a runner's inputs, whose ranks share memory, each by itself,
// and announces one collective for them all. The caller holds the results.
func (machinery) ReshardAsOne(r *Runner, to []*Spec, all Collective) (moved []*Value) {
	expect(r.In[0].Spec, to[0], all.MeshDim, all.Bytes)
	r.announce(all)
	observer := r.Observer
	defer func() { r.Observer = observer }()
	r.Observer = nil
	for i, v := range r.In {
		moved = append(moved, r.Temporary(r.Reshard(v, to[i])))
	}
	for _, v := range moved {
		v.Retain()
	}
	return moved
}

// SharesMemory reports whether all ranks keep their shards in one memory, so that a collective is only copies.
func (machinery) SharesMemory(mesh *Mesh, device tensor.Device) bool {
	return mesh.reach == nil && device != tensor.Meta && unitCount(device) == 1
}

// joinCrumbs gives a piece that would travel in crumbs a source without cuts, which the stream holds.
func (c *Context) joinCrumbs(p *Piece, to *Spec) {
	source := p.Source.Spec
	if source.distinctCount() <= fewPartners || to.distinctCount() <= fewPartners || unitCount(c.Stream.Device) > 1 {
		return
	}
	left := max(fewPartners*max(source.Mesh.Size(), to.Mesh.Size()), source.heldBytes()/crumbBytes)
	if newPairing(p, to).eachPairOfBoxes(func(int, int) bool { left--; return left > 0 }) {
		return
	}
	placements := make(Placements, len(source.Placements))
	for dim, placement := range source.Placements {
		if placement.partial {
			placements[dim] = placement
		}
	}
	joined := newValue(source.On(source.Mesh, placements))
	for _, position := range joined.Spec.distinct {
		joined.shards[position] = c.Stream.New(source.stored(), source.Shape)
	}
	for position, holder := range joined.Spec.holders {
		joined.shards[position] = joined.shards[holder]
		if box := source.boxes[position]; box.original == position && box.Size() > 0 {
			c.Stream.Copy(joined.shards[holder].Region(box.Corner, box.Shape()), p.Source.shards[position])
		}
	}
	p.Source, p.joined = joined, true
}
