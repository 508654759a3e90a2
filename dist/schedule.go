package dist

import "slices"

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
						s.bytes = max(s.bytes, max(sent[giver], received[taker])*to.stored().Size())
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
