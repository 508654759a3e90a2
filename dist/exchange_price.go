package dist

import "slices"

// price returns the bytes of the exchange that an op makes, if any, when it is planned with these layouts.
// With direct set, the exchange takes the inputs as they arrive, and so they are never moved to those layouts.
type price = func(in, out []*Spec) (bytes int, direct bool)

// SetPrice tells the planner what an op's own exchange costs.
func (machinery) SetPrice(p *Problem, of price) { p.price = of }

// PriceOf returns the bytes of a plan's exchange, as a trace shows them, or 0 if it has none.
func (machinery) PriceOf(p *Plan) int { return p.exchanged }

// ExchangeBytes returns the most that one rank sends or receives in an Exchange, without pairing all the ranks.
// It reads only the sources' specs. Those must be on to's mesh, and be pending sums just where to is one.
func (machinery) ExchangeBytes(to *Spec, pieces []Piece) int {
	boxes := to.Boxes()
	sent, received := make([]int, len(boxes)), make([]int, len(boxes))
	for _, p := range pieces {
		source := p.Source.Spec
		size := func(from, into Box) int { return p.between(from, into, to.Shape).shape.Size() }
		whole, takers := source.On(nil, nil).boxAt(0), takersFrom(source, to)
		for position, held := range source.Boxes() {
			kept := size(held, boxes[position])
			received[position] += size(whole, boxes[position]) - kept
			sent[position] -= kept
			for _, at := range takers.positions(position) {
				sent[position] += takers.copies * size(held, takers.merged.Boxes()[at])
			}
		}
	}
	return max(slices.Max(sent), slices.Max(received)) * to.stored().Size()
}

// takers describes the ranks that one rank serves: those in line with it along the mesh dims that cut the source.
type takers struct {
	// merged is the result without its cuts on those dims, so that one box is the union of many takers' boxes.
	merged *Spec
	// copies counts the takers of each element.
	copies int
	// apart lists the dims whose cuts must stay, because another dim cuts the same axis inside them.
	apart []int
}

func takersFrom(source, to *Spec) takers {
	t, placements := takers{copies: 1}, slices.Clone(to.Placements)
	for dim, p := range slices.Backward(to.Placements) {
		switch {
		case !source.Placements[dim].sharded:
		case !p.sharded:
			t.copies *= to.Mesh.shape[dim]
		case slices.Contains(placements[dim+1:], p):
			t.apart = append(t.apart, dim)
		default:
			placements[dim] = Replicate()
		}
	}
	t.merged = to.On(to.Mesh, placements)
	return t
}

// positions returns the boxes of merged that a giver serves.
func (t takers) positions(giver int) []int {
	all := []int{giver}
	for _, dim := range t.apart {
		var inLine []int
		for _, position := range all {
			for coordinate := range t.merged.Mesh.shape[dim] {
				inLine = append(inLine, t.merged.Mesh.neighbour(position, dim, coordinate))
			}
		}
		all = inLine
	}
	return all
}
