package dist

import (
	"encoding/binary"
	"slices"
	"strconv"
)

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

// Up to so many ranks, it costs little to visit each.
const fewRanks = 16

// traffics spares a large mesh a visit to each rank for each layer of a model.
var traffics Cache[Collective]

// remembered returns what count gives, which depends only on the key.
func remembered(key func() *Key, to *Spec, count func() Collective) Collective {
	if !to.IsDist() || to.Mesh.Size() <= fewRanks {
		return count()
	}
	k := key()
	if known := traffics.Get(k); known != nil {
		return *known
	}
	found := count()
	traffics.Put(k, &found)
	return found
}

func trafficOf(to *Spec, pieces []Piece) Collective {
	return remembered(func() *Key {
		key := &Key{Specs: []*Spec{to}}
		for _, p := range pieces {
			key.Specs, key.Extra = append(key.Specs, p.Source.Spec), strconv.AppendBool(key.Extra, p.flat)
			for _, r := range slices.Concat(p.From, p.To) {
				for _, n := range [...]int{r.Start, r.Count, r.Step} {
					key.Extra = binary.AppendVarint(key.Extra, int64(n))
				}
			}
		}
		return key
	}, to, func() Collective { return countTraffic(firstRows(to, pieces)) })
}

// firstRows returns an exchange that has only the first rank's part of axis 0, if no element leaves its row and all the
// values cut the rows alike. The ranks with those rows have the most traffic.
func firstRows(to *Spec, pieces []Piece) (*Spec, []Piece) {
	if to.NDim() == 0 || !to.IsSharded(0) {
		return to, pieces
	}
	all, rows := Range{0, to.Shape[0], 1}, to.firstLength(0)
	for _, p := range pieces {
		from := p.Source.Spec
		isAlike := from.NDim() > 0 && from.Shape[0] == to.Shape[0] &&
			slices.EqualFunc(from.Placements, to.Placements, func(a, b Placement) bool {
				return (a == Shard(0)) == (b == Shard(0))
			})
		isWhole := p.flat && p.From[0] == p.To[0] && p.From[0] == Range{0, to.Shape.Size(), 1} &&
			from.Shape.Size() == to.Shape.Size()
		if !isAlike || !isWhole && (p.flat || p.From[0] != all || p.To[0] != all) {
			return to, pieces
		}
	}
	shape := to.Mesh.Shape()
	for dim, p := range to.Placements {
		if p == Shard(0) {
			shape[dim] = 1
		}
	}
	mesh := newMesh(shape, nil, to.Mesh.names, false)
	few := func(s *Spec) *Spec {
		return DenseSpec(s.DType, s.Shape.With(0, rows)).On(mesh, s.Placements)
	}
	to, pieces = few(to), slices.Clone(pieces)
	for i, p := range pieces {
		first := Range{0, rows, 1}
		if p.flat {
			first.Count = to.Shape.Size()
		}
		pieces[i].Source = &Value{Spec: few(p.Source.Spec)}
		pieces[i].From = slices.Concat([]Range{first}, p.From[1:])
		pieces[i].To = slices.Concat([]Range{first}, p.To[1:])
	}
	return to, pieces
}

// countTraffic describes an exchange on one mesh without pairing all the ranks. Bytes is 0 if nothing changes hands.
// A taker is served by the replica in line with it, so elements travel only along the dims that cut their source.
func countTraffic(to *Spec, pieces []Piece) Collective {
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
		kept := p.given(0, func(giver, size int) {
			sent[giver], received[giver] = sent[giver]-size, received[giver]-size
		})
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
	// Two stages of a pipeline have no rank in common.
	whole := from.Mesh.whole
	if whole != nil && whole.Equal(to.Mesh.whole) && from.Mesh.shape.Equal(to.Mesh.shape) &&
		from.Mesh.ranks[0] != to.Mesh.ranks[0] {
		return traffic, to.Shape.Size() > 0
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
