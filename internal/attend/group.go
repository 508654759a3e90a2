package attend

import (
	"math"

	"github.com/meshcast/meshcast/internal/kernel"
)

// Stored is the keys or the values in a cache, end to end: either Floats, or Bits with their conversions.
type Stored[T kernel.Float] struct {
	Floats []T
	Bits   []uint16
	Widen  func(out []T, a []uint16)
	Narrow func(out []uint16, a []T)
}

// From returns the elements from one on.
func (s Stored[T]) From(element int) Stored[T] {
	if s.Widen == nil {
		s.Floats = s.Floats[element:]
	} else {
		s.Bits = s.Bits[element:]
	}
	return s
}

// Put stores a row from an element on.
func (s *Stored[T]) Put(element int, row []T) {
	if s.Widen == nil {
		copy(s.Floats[element:], row)
	} else {
		s.Narrow(s.Bits[element:][:len(row)], row)
	}
}

// Rows returns some rows of a width as a matrix: where they lie, or widened into the scratch.
func (s *Stored[T]) Rows(first, count, width int, scratch []T) kernel.Matrix[T] {
	if s.Widen == nil {
		return kernel.MatrixOf(s.Floats[first*width:], width, 1)
	}
	s.Widen(scratch[:count*width], s.Bits[first*width:][:count*width])
	return kernel.MatrixOf(scratch, width, 1)
}

// Group is the attention of one token's query heads that share a key head, as in decoding. They see all the Keys.
// It takes a panel of keys or values at a time, so each is read from memory once.
type Group[T kernel.Float] struct {
	Queries, Keys, Width int
	// Query is (Queries, Width), with contiguous rows.
	Query      kernel.Matrix[T]
	Key, Value Stored[T]
	Scale      T
}

// Scratch returns how many elements of working memory Forward needs.
func (g *Group[T]) Scratch() int { return g.Queries*(padded(g.Keys)+g.Width) + panelKeys*g.Width }

// Forward sets the rows of out, which are contiguous.
func (g *Group[T]) Forward(out kernel.Matrix[T], scratch []T) {
	rows, matrices, stride := kernel.Rows[T](), kernel.Matrices[T](), padded(g.Keys)
	scores, queries := kernel.MatrixOf(scratch, stride, 1), kernel.MatrixOf(scratch[g.Queries*stride:], g.Width, 1)
	panel := scratch[g.Queries*(stride+g.Width):]
	for i := range g.Queries {
		rows.Affine(row(queries, i, g.Width), row(g.Query, i, g.Width), 0, g.Scale, 0)
	}
	for j := 0; j < g.Keys; j += panelKeys {
		count := min(panelKeys, g.Keys-j)
		keys := g.Key.Rows(j, count, g.Width, panel).Transposed()
		p := matrices.Product(g.Queries, count, g.Width, queries, keys, scores.From(0, j))
		p.Run(false)
	}
	for i := range g.Queries {
		weights := row(scores, i, g.Keys)
		if peak := rows.Max(weights); peak == T(math.Inf(-1)) {
			clear(weights)
		} else {
			rows.Softmax(weights, weights, peak)
		}
	}
	for j := 0; j < g.Keys; j += panelKeys {
		count := min(panelKeys, g.Keys-j)
		p := matrices.Product(g.Queries, g.Width, count, scores.From(0, j), g.Value.Rows(j, count, g.Width, panel), out)
		p.Run(j > 0)
	}
}
