package dist

import "slices"

// A transfer takes a parcel of one piece from a position of its source to a position of the result.
type transfer struct {
	*parcel
	piece, from, to int
}

// schedule is this process's part of an exchange, worked out from layouts alone.
type schedule struct {
	// bytes is the most that one rank sends or receives.
	bytes int
	// Sends are in the order in which their receivers list them.
	copies, sends, receives []transfer
	// filled counts the elements that each box gets from pieces, at its first position.
	filled []int
}

func newSchedule(to *Spec, pieces []Piece, bytes int) *schedule {
	s := &schedule{bytes: bytes, filled: make([]int, len(to.Boxes()))}
	takers, sources := newReplicas(to), map[*Spec]*replicas{}
	for i := range pieces {
		source := pieces[i].Source.Spec
		if sources[source] == nil {
			sources[source] = newReplicas(source)
		}
		givers, p := sources[source], newPairing(&pieces[i], to)
		p.eachPairOfBoxes(func(from, into int) bool {
			part := p.between(p.giver, p.taker, to.Shape)
			s.filled[into] += part.shape.Size()
			// Replicas in one process share a buffer.
			for _, taker := range takers.onePerProcess(into) {
				s.add(transfer{part, i, givers.nearest(from, to, taker), taker}, givers, to)
			}
			return true
		})
	}
	return s
}

// eachPairOfBoxes visits the first positions of the boxes between which the piece has elements.
// It keeps addends apart: each stays at its coordinate, and what is no addend goes to coordinate 0.
func (p *pairing) eachPairOfBoxes(visit func(giver, taker int) bool) bool {
	var picks []pick
	for dim, placement := range p.Source.Spec.Placements {
		if !placement.IsReplicate() {
			picks = append(picks, pick{dim: dim, giver: true, taker: placement.partial})
		}
	}
	for dim, placement := range p.to.Placements {
		if placement.sharded {
			picks = append(picks, pick{dim: dim, taker: true})
		}
	}
	return p.each(picks, visit)
}

// add files a transfer under what this process has to do about it.
func (s *schedule) add(t transfer, source *replicas, to *Spec) {
	receiver := to.process(t.to)
	switch atHand := source.isIn(t.from, receiver); {
	case receiver == ProcessIndex() && atHand:
		s.copies = append(s.copies, t)
	case receiver == ProcessIndex():
		s.receives = append(s.receives, t)
	case !atHand && source.process(t.from) == ProcessIndex():
		s.sends = append(s.sends, t)
	}
}

func (s *Spec) process(position int) int {
	if s.Mesh == nil {
		return ProcessIndex()
	}
	return s.Mesh.process(position)
}

// replicas says where the copies of each of a spec's boxes are. It works out only what is asked.
type replicas struct {
	*Spec
	// These have an entry at each box's first position: all its positions, and the first in each process.
	all, firsts [][]int
	byRank      map[int]int
}

func newReplicas(spec *Spec) *replicas {
	spec.Boxes()
	return &replicas{Spec: spec}
}

func (r *replicas) positions(original int) []int {
	if r.all == nil {
		r.all = make([][]int, len(r.boxes))
		for position, box := range r.boxes {
			r.all[box.original] = append(r.all[box.original], position)
		}
	}
	return r.all[original]
}

func (r *replicas) onePerProcess(original int) []int {
	if r.Mesh == nil || r.Mesh.reach == nil {
		return []int{original}
	}
	if r.firsts == nil {
		r.firsts = make([][]int, len(r.boxes))
		seen := map[[2]int]bool{}
		for position, box := range r.boxes {
			if key := [2]int{box.original, r.process(position)}; !seen[key] {
				seen[key] = true
				r.firsts[box.original] = append(r.firsts[box.original], position)
			}
		}
	}
	return r.firsts[original]
}

// isIn reports whether a process has the data at a position.
func (r *replicas) isIn(position, process int) bool {
	if process == ProcessIndex() && (r.Mesh == nil || len(r.Mesh.local) > 0) {
		return r.holders[position] != elsewhere
	}
	holders := r.onePerProcess(r.boxes[position].original)
	return slices.ContainsFunc(holders, func(holder int) bool { return r.process(holder) == process })
}

// nearest chooses the replica that serves a taker: on one mesh, the one in line
// with it; across meshes, its own rank, or else each replica in turn.
func (r *replicas) nearest(original int, to *Spec, taker int) int {
	if r.Mesh.Equal(to.Mesh) {
		giver := original
		for dim, p := range r.Placements {
			if p.IsReplicate() {
				giver = r.Mesh.neighbour(giver, dim, to.Mesh.coordinate(taker, dim))
			}
		}
		return giver
	}
	if r.byRank == nil {
		r.byRank = r.Mesh.positionsByRank()
	}
	if own, ok := r.byRank[to.Mesh.ranks[taker]]; ok && r.boxes[own].original == original {
		return own
	}
	givers := r.positions(original)
	return givers[taker%len(givers)]
}

// distinctCount returns the number of boxes that are not replicas of others, in all processes.
func (s *Spec) distinctCount() int {
	count := 1
	for dim, p := range s.Placements {
		if !p.IsReplicate() {
			count *= s.Mesh.shape[dim]
		}
	}
	return count
}
