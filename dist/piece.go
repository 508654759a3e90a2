package dist

import (
	"fmt"

	"github.com/meshcast/meshcast/tensor"
)

// Range is Count indices along an axis, from Start, Step apart. Step may be negative.
type Range struct{ Start, Count, Step int }

// Ranges returns the ranges that cover a shape.
func Ranges(shape tensor.Shape) []Range {
	ranges := make([]Range, len(shape))
	for axis, n := range shape {
		ranges[axis] = Range{0, n, 1}
	}
	return ranges
}

// Piece maps elements of a source to elements of a result, both by global index.
type Piece struct {
	Source *Value
	// From and To have a range for each axis, with equal counts. A Step of 0 in From repeats an element.
	From, To []Range
	flat     bool
	// joined marks a source of which the result must keep no view, such as one that is larger than any rank's share.
	joined bool
}

// FlatPiece maps count elements in row-major order, from index from of the
// source to index to of the result. The two may have any shapes.
func FlatPiece(source *Value, from, to, count int) Piece {
	return Piece{Source: source, From: []Range{{from, count, 1}}, To: []Range{{to, count, 1}}, flat: true}
}

func allOf(v *Value) Piece {
	all := Ranges(v.Spec.Shape)
	return Piece{Source: v, From: all, To: all}
}

// check panics if the op that made p has a bug.
func (p Piece) check(to *Spec) {
	source, result := p.Source.Spec.Shape, to.Shape
	if p.flat {
		source, result = tensor.Shape{source.Size()}, tensor.Shape{result.Size()}
	}
	ok := p.Source.Spec.DType == to.DType && len(p.From) == len(source) &&
		len(p.To) == len(result) && len(source) == len(result)
	for axis := 0; ok && axis < len(source); axis++ {
		from, into := p.From[axis], p.To[axis]
		ok = from.Count == into.Count && from.fits(source[axis]) &&
			into.fits(result[axis]) && (into.Step != 0 || into.Count < 2)
	}
	if !ok {
		panic(fmt.Sprintf("dist: cannot map %v of %v to %v of %v", p.From, p.Source.Spec, p.To, to))
	}
}

func (r Range) fits(length int) bool {
	first, last := r.within(0, length)
	return r.Count >= 0 && last-first == r.Count
}

// within returns the interval of i for which Start + i*Step lies in [low, high).
func (r Range) within(low, high int) (first, last int) {
	switch {
	case r.Step < 0:
		return Range{-r.Start, r.Count, -r.Step}.within(1-high, 1-low)
	case r.Step == 0 && low <= r.Start && r.Start < high:
		return 0, r.Count
	case r.Step == 0:
		return 0, 0
	}
	reach := func(bound int) int {
		if bound <= r.Start {
			return 0
		}
		return min((bound-r.Start-1)/r.Step+1, r.Count)
	}
	return reach(low), reach(high)
}

// shared returns the interval of the piece's indices along an axis that lies in both blocks.
func (p *Piece) shared(axis int, from, to extent) (first, count int) {
	firstA, lastA := p.From[axis].within(from.corner[axis], from.corner[axis]+from.shape[axis])
	firstB, lastB := p.To[axis].within(to.corner[axis], to.corner[axis]+to.shape[axis])
	first = max(firstA, firstB)
	return first, max(min(lastA, lastB)-first, 0)
}

// woven sets w to what a flat piece takes from one block to another, and returns it.
func (p *Piece) woven(w *weave, from, to extent, result tensor.Shape) *weave {
	w.source, w.result = bandsOf(w.source, from, p.Source.Spec.Shape), bandsOf(w.result, to, result)
	w.from, w.to, w.count = p.From[0].Start, p.To[0].Start, p.To[0].Count
	return w
}
