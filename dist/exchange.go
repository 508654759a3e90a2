package dist

import (
	"slices"

	kernels "github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// Exchange returns a value laid out as to, which the caller holds. It is made of
// the pieces, which must not overlap in it, with fill everywhere else; the zero
// Scalar fills with zeros. The sources have to's dtype, and are dense or on its mesh.
//
// Only what changes hands moves, in one all-to-all, and there is none if nothing
// does. A pending sum stays pending on the mesh dims where to is one, and is
// reduced first on the others. A shard may share storage with a source.
func (c *Context) Exchange(to *Spec, pieces []Piece, fill tensor.Scalar) *Value {
	pieces = slices.Clone(pieces)
	for i, p := range pieces {
		p.check(to)
		pieces[i].Source = c.move(p.Source, readyFor(p.Source.Spec, to))
		defer pieces[i].Source.Release()
	}
	if to.NDim() == 0 && to.IsDist() && len(pieces) > 0 {
		// Every process must have a 0-d value, so it is worked out as a vector and then read.
		vector := DenseSpec(to.DType, tensor.Shape{1}).On(to.Mesh, to.Placements)
		for i, p := range pieces {
			if !p.flat {
				pieces[i] = FlatPiece(p.Source, 0, 0, 1)
			}
		}
		one := c.exchange(AllToAll, vector, pieces, fill)
		defer one.Release()
		element := FromDense(c.Stream.Reshape(c.Gather(one), nil))
		defer element.Release()
		return c.Reshard(element, to)
	}
	result := c.exchange(AllToAll, to, pieces, fill)
	c.settle(result)
	return result
}

// readyFor returns the layout that a source must have before it gives pieces to a result.
func readyFor(source, to *Spec) *Spec {
	switch {
	case !to.IsDist():
		return source.On(nil, nil)
	case !source.IsDist() || source.NDim() == 0:
		return source.ReplicatedOn(to.Mesh)
	case !source.Mesh.Equal(to.Mesh):
		panic("dist: Exchange needs its sources on the result's mesh")
	}
	for dim, p := range source.Placements {
		if p.partial && !to.Placements[dim].partial {
			source = source.On(source.Mesh, source.Placements.With(dim, Replicate()))
		}
	}
	return source
}

// A transfer takes a parcel of one piece from a position of its source to a position of the result.
type transfer struct {
	*parcel
	piece, from, to int
}

// schedule is an exchange, worked out from layouts alone.
type schedule struct {
	// moves says whether any rank needs what another holds.
	moves bool
	// dim is the only mesh dim along which anything moves, or -1.
	dim int
	// bytes is the most that one rank sends or receives.
	bytes int
	// Sends are in the order in which their receivers list them.
	copies, sends, receives []transfer
	// filled counts the elements that each position gets from pieces.
	filled []int
}

func newSchedule(to *Spec, pieces []Piece) *schedule {
	boxes := to.Boxes()
	s := &schedule{dim: -1, filled: make([]int, len(boxes))}
	sent, received := map[int]int{}, make([]int, len(boxes))
	takers, first := replicaGroups(to), true
	for i, p := range pieces {
		source := p.Source.Spec
		for _, givers := range replicaGroups(source) {
			for _, group := range takers {
				if !contributes(source, givers[0], to, group[0]) {
					continue
				}
				part := p.between(source.boxes[givers[0]], boxes[group[0]], to.Shape)
				size := part.shape.Size()
				if size == 0 {
					continue
				}
				for at, taker := range group {
					s.filled[taker] += size
					giver := nearest(source, givers, to, taker)
					if source.rank(giver) != to.rank(taker) {
						sent[giver] += size
						received[taker] += size
						s.bytes = max(s.bytes, sent[giver]*to.DType.Size(), received[taker]*to.DType.Size())
						if dim := onlyDimBetween(source.Mesh, giver, to.Mesh, taker); first || dim == s.dim {
							s.dim = dim
						} else {
							s.dim = -1
						}
						s.moves, first = true, false
					}
					// Replicas in one process share a buffer.
					if !to.anyIn(group[:at], to.process(taker)) {
						s.add(transfer{&part, i, giver, taker}, source, givers, to)
					}
				}
			}
		}
	}
	return s
}

// add files a transfer under what this process has to do about it.
func (s *schedule) add(t transfer, source *Spec, givers []int, to *Spec) {
	receiver := to.process(t.to)
	switch atHand := source.anyIn(givers, receiver); {
	case receiver == ProcessIndex() && atHand:
		s.copies = append(s.copies, t)
	case receiver == ProcessIndex():
		s.receives = append(s.receives, t)
	case !atHand && source.process(t.from) == ProcessIndex():
		s.sends = append(s.sends, t)
	}
}

func (s *Spec) rank(position int) int {
	if s.Mesh == nil {
		return 0
	}
	return s.Mesh.ranks[position]
}

func (s *Spec) process(position int) int {
	if s.Mesh == nil {
		return ProcessIndex()
	}
	return s.Mesh.process(position)
}

func (s *Spec) anyIn(positions []int, process int) bool {
	return slices.ContainsFunc(positions, func(position int) bool { return s.process(position) == process })
}

// replicaGroups lists the positions that hold the same data, in every process.
func replicaGroups(spec *Spec) (groups [][]int) {
	groupOf := make([]int, len(spec.Boxes()))
	for position, box := range spec.boxes {
		if box.original == position {
			groupOf[position], groups = len(groups), append(groups, nil)
		}
		groups[groupOf[box.original]] = append(groups[groupOf[box.original]], position)
	}
	return groups
}

// contributes keeps addends apart: each stays at its coordinate, and what is no addend goes to coordinate 0.
func contributes(source *Spec, giver int, to *Spec, taker int) bool {
	for dim, p := range to.Placements {
		if !p.partial {
			continue
		}
		want := 0
		if source.Placements[dim].partial {
			want = source.Mesh.coordinate(giver, dim)
		}
		if to.Mesh.coordinate(taker, dim) != want {
			return false
		}
	}
	return true
}

// nearest chooses the replica that serves a taker: on one mesh, the one in line
// with it; across meshes, its own rank, or else each replica in turn.
func nearest(source *Spec, givers []int, to *Spec, taker int) int {
	if source.Mesh.Equal(to.Mesh) {
		giver := givers[0]
		for dim, p := range source.Placements {
			if p.IsReplicate() {
				giver = source.Mesh.neighbour(giver, dim, to.Mesh.coordinate(taker, dim))
			}
		}
		return giver
	}
	if own := slices.IndexFunc(givers, func(giver int) bool { return source.rank(giver) == to.rank(taker) }); own >= 0 {
		return givers[own]
	}
	return givers[taker%len(givers)]
}

// onlyDimBetween returns the mesh dim along which two positions lie, or -1.
func onlyDimBetween(mesh *Mesh, a int, other *Mesh, b int) int {
	if mesh.Equal(other) {
		for dim := range mesh.shape {
			if mesh.neighbour(a, dim, mesh.coordinate(b, dim)) == b {
				return dim
			}
		}
	}
	return -1
}

// exchange serves sources that are ready, on to's mesh or, if nothing is a pending sum, on another.
func (c *Context) exchange(kind CollectiveKind, to *Spec, pieces []Piece, fill tensor.Scalar) *Value {
	s := newSchedule(to, pieces)
	collective := Collective{Kind: kind, Bytes: s.bytes}
	if kind == SendRecv {
		collective.Bytes = max(pieces[0].Source.Spec.largestShardBytes(), to.largestShardBytes())
	} else if s.dim >= 0 {
		collective.MeshDim = to.Mesh.names[s.dim]
	}
	if s.moves {
		c.announce(collective)
	}
	return c.deliver(s, to, pieces, fill)
}

// deliver does this process's part of a schedule.
func (c *Context) deliver(s *schedule, to *Spec, pieces []Piece, fill tensor.Scalar) *Value {
	v := newValue(to)
	read := func(t transfer) tensor.Dense { return t.read(&c.Stream, pieces[t.piece].Source.shards[t.from]) }
	var partial []transfer
	for _, t := range s.copies {
		if box := to.boxes[t.to]; t.shape.Size() < box.Size() {
			partial = append(partial, t)
		} else if t.runs != nil {
			v.shards[t.to] = c.Stream.Reshape(read(t), box.Shape())
		} else if slices.ContainsFunc(t.parcel.to, func(r Range) bool { return r.Step < 0 }) {
			partial = append(partial, t)
		} else {
			v.shards[t.to] = read(t)
		}
	}
	for _, position := range to.distinct {
		if !v.shards[position].Valid() {
			v.shards[position] = c.blank(to, position, s.filled[position], fill)
		}
	}
	for _, t := range partial {
		t.write(&c.Stream, v.shards[t.to], read(t))
	}
	return v.seal()
}

// blank returns a buffer for a shard, with fill wherever the pieces will not reach.
func (c *Context) blank(to *Spec, position, filled int, fill tensor.Scalar) tensor.Dense {
	box := to.boxes[position]
	if filled == box.Size() {
		return c.Stream.Allocate(box.Geometry)
	}
	for dim, p := range to.Placements {
		if p.partial && to.Mesh.coordinate(position, dim) > 0 {
			fill = tensor.Scalar{}
		}
	}
	if fill.DType() == 0 {
		fill = tensor.IntScalar(0)
	}
	return c.Stream.Full(to.DType, box.Shape(), fill)
}

// bytesOf returns the memory of a contiguous tensor.
func bytesOf(d tensor.Dense) []byte { return kernels.Slice[byte](d.Pointer(), d.Bytes()) }
