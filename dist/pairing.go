package dist

import (
	"slices"

	"github.com/meshcast/meshcast/tensor"
)

// An extent is a block of a value, such as a box or the union of some.
type extent struct {
	corner []int
	shape  tensor.Shape
}

func wholeExtent(s *Spec) extent { return extent{make([]int, s.NDim()), slices.Clone(s.Shape)} }

// A chunking cuts an extent along one axis, as a mesh dim does. The zero chunking cuts nothing.
type chunking struct {
	corner, length      *int
	start, total, chunk int
}

func (e extent) chunking(s *Spec, dim int) chunking {
	p := s.Placements[dim]
	if !p.sharded {
		return chunking{}
	}
	n, ranks := e.shape[p.axis], s.Mesh.shape[dim]
	return chunking{&e.corner[p.axis], &e.shape[p.axis], e.corner[p.axis], n, (n + ranks - 1) / ranks}
}

// keep leaves in the extent the chunks from low to high.
func (c *chunking) keep(low, high int) {
	if c.corner != nil {
		first := min(low*c.chunk, c.total)
		*c.corner, *c.length = c.start+first, min(high*c.chunk, c.total)-first
	}
}

// A pick chooses a coordinate on one mesh dim: the giver's, the taker's, or one for both.
type pick struct {
	dim          int
	giver, taker bool
	// onlyFirst allows just coordinate 0.
	onlyFirst bool
}

// pairing finds the positions between which a piece has elements, by halving mesh dims. So its
// time follows the pairs that it finds, and not all that there are.
type pairing struct {
	*Piece
	to *Spec
	// Each side's picks are in mesh order. A dim that a side does not pick stays uncut, at coordinate 0.
	picks []pick
	// giver and taker are the blocks that the picks so far have left.
	giver, taker extent
	visit        func(giver, taker int) bool
	scratch      weave
}

func newPairing(p *Piece, to *Spec) *pairing {
	return &pairing{Piece: p, to: to, giver: wholeExtent(p.Source.Spec), taker: wholeExtent(to)}
}

// each calls visit for each pair, until that returns false. It reports whether it came to the end.
func (p *pairing) each(picks []pick, visit func(giver, taker int) bool) bool {
	p.picks, p.visit = picks, visit
	return p.count(true) == 0 || p.from(0, 0, 0)
}

func (p *pairing) from(next, giver, taker int) bool {
	if next == len(p.picks) {
		return p.visit(giver, taker)
	}
	h := halving{pairing: p, pick: p.picks[next], next: next + 1, giverAt: giver, takerAt: taker}
	var n int
	source := p.Source.Spec
	if h.pick.giver {
		h.gives = p.giver.chunking(source, h.pick.dim)
		h.giverStride = source.Mesh.stride(h.pick.dim)
		n = source.Mesh.shape[h.pick.dim]
	}
	if h.pick.taker {
		h.takes = p.taker.chunking(p.to, h.pick.dim)
		h.takerStride = p.to.Mesh.stride(h.pick.dim)
		n = p.to.Mesh.shape[h.pick.dim]
	}
	defer h.gives.keep(0, n)
	defer h.takes.keep(0, n)
	if h.pick.onlyFirst {
		return h.among(0, 1)
	}
	return h.among(0, n)
}

// halving is one pick under way.
type halving struct {
	*pairing
	pick                     pick
	next                     int
	gives, takes             chunking
	giverAt, takerAt         int
	giverStride, takerStride int
}

func (h *halving) among(low, high int) bool {
	h.gives.keep(low, high)
	h.takes.keep(low, high)
	switch middle := (low + high) / 2; {
	case (h.gives.corner != nil || h.takes.corner != nil) && h.count(true) == 0:
		return true
	case middle == low:
		return h.from(h.next, h.giverAt+low*h.giverStride, h.takerAt+low*h.takerStride)
	default:
		return h.among(low, middle) && h.among(middle, high)
	}
}

// count returns how many elements the giver's block has for the taker's. With some set, it stops at the first few.
func (p *pairing) count(some bool) (size int) {
	if !p.flat {
		size = 1
		for axis := range p.From {
			_, count := p.shared(axis, p.giver, p.taker)
			size *= count
		}
		return size
	}
	if p.giver.shape.Size() == 0 || p.taker.shape.Size() == 0 || p.To[0].Count == 0 {
		return 0
	}
	for s := range p.woven(&p.scratch, p.giver, p.taker, p.to.Shape).stripes() {
		size += s.shape.Size()
		if some {
			break
		}
	}
	return size
}
