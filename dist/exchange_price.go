package dist

import "slices"

// price returns the bytes of the exchange that an op makes, if any, when it is planned with these layouts.
// With direct set, the exchange takes the inputs as they arrive, and so they are never moved to those layouts.
type price = func(in, out []*Spec) (bytes int, direct bool)

// SetPrice tells the planner what an op's own exchange costs.
func (machinery) SetPrice(p *Problem, of price) { p.price = of }

// PriceOf returns the bytes of a plan's exchange, as a trace shows them, or 0 if it has none.
func (machinery) PriceOf(p *Plan) int { return p.exchanged }

// ExchangeBytes returns the most that one rank sends or receives in an Exchange.
// It reads only the sources' specs. Those must be on to's mesh, and be pending sums only where to is one.
func (machinery) ExchangeBytes(to *Spec, pieces []Piece) int { return trafficOf(to, pieces).Bytes }

// trafficOf describes an exchange on one mesh without pairing all the ranks. Bytes is 0 if nothing changes hands.
// A taker is served by the replica in line with it, so elements travel only along the dims that cut their source.
func trafficOf(to *Spec, pieces []Piece) Collective {
	traffic := Collective{Kind: AllToAll}
	if !to.IsDist() {
		return traffic
	}
	sent, received := make([]int, to.Mesh.Size()), make([]int, to.Mesh.Size())
	var along dims
	for i := range pieces {
		cutting := pieces[i].Source.Spec.cuttingDims()
		if cutting == 0 {
			continue
		}
		p := newPairing(&pieces[i], to)
		kept := p.given(0, func(giver, size int) { sent[giver], received[giver] = sent[giver]-size, received[giver]-size })
		given := p.given(cutting, func(giver, size int) { sent[giver] += size })
		p.taken(func(taker, size int) { received[taker] += size })
		if given != kept {
			along |= p.travelledDims(cutting, given)
		}
	}
	traffic.Bytes = max(slices.Max(sent), slices.Max(received)) * to.stored().Size()
	for dim, name := range to.Mesh.names {
		if along == 1<<dim {
			traffic.MeshDim = name
		}
	}
	return traffic
}

// dims is a set of mesh dims.
type dims uint

func (d dims) has(dim int) bool { return d&(1<<dim) != 0 }

func (s *Spec) cuttingDims() (cutting dims) {
	for dim, p := range s.Placements {
		if p.sharded && s.Mesh.shape[dim] > 1 {
			cutting |= 1 << dim
		}
	}
	return cutting
}

// travelledDims returns the one dim along which all of a piece's elements are given, or else all that cut its source.
func (p *pairing) travelledDims(cutting dims, given int) dims {
	for dim := range p.to.Placements {
		if only := dims(1 << dim); cutting.has(dim) && (cutting == only || p.given(only, func(int, int) {}) == given) {
			return only
		}
	}
	return cutting
}

// startsSum reports whether the piece becomes a pending sum on a dim, where it then goes to coordinate 0.
func (p *pairing) startsSum(dim int) bool {
	return p.to.Placements[dim].partial && !p.Source.Spec.Placements[dim].partial
}

// given tells how many elements each rank has for itself and those that differ from it only on the free dims.
func (p *pairing) given(free dims, tell func(giver, size int)) (total int) {
	var picks []pick
	var cutInside Placements
	copies := 1
	for dim, placement := range slices.Backward(p.to.Placements) {
		switch {
		case !free.has(dim):
			picks = append(picks, pick{dim: dim, giver: true, taker: true, onlyFirst: p.startsSum(dim)})
			cutInside = append(cutInside, placement)
			continue
		case placement.IsReplicate():
			copies *= p.to.Mesh.shape[dim]
		case placement.sharded && slices.Contains(cutInside, placement):
			// Otherwise the takers' boxes make one block, and can be counted together.
			picks = append(picks, pick{dim: dim, taker: true})
		}
		picks = append(picks, pick{dim: dim, giver: true})
	}
	slices.Reverse(picks)
	p.each(picks, func(giver, _ int) bool {
		size := copies * p.count(false)
		tell(giver, size)
		total += size
		return true
	})
	return total
}

// taken tells how many elements each rank gets, from itself or another.
func (p *pairing) taken(tell func(taker, size int)) {
	var picks []pick
	for dim := range p.to.Placements {
		picks = append(picks, pick{dim: dim, taker: true, onlyFirst: p.startsSum(dim)})
	}
	p.each(picks, func(_, taker int) bool {
		tell(taker, p.count(false))
		return true
	})
}

// trafficBetween describes the move of a whole value to another mesh, and reports whether anything changes hands.
func trafficBetween(from, to *Spec) (traffic Collective, moves bool) {
	traffic = Collective{Kind: SendRecv, Bytes: max(from.largestShardBytes(), to.largestShardBytes())}
	if from.Mesh.Size() == 1 && to.Mesh.Size() > 1 && to.distinctCount() == 1 {
		traffic.Kind = Broadcast
	}
	positions := from.Mesh.positionsByRank()
	for position, box := range to.Boxes() {
		held := 0
		if own, ok := positions[to.Mesh.ranks[position]]; ok {
			_, _, shape := from.Boxes()[own].overlap(box)
			held = shape.Size()
		}
		if held < box.Size() {
			return traffic, true
		}
	}
	return traffic, false
}
