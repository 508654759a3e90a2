package dist

import (
	"fmt"

	"github.com/meshcast/meshcast/internal/prim"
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
}

// FlatPiece maps count elements in row-major order, from index from of the
// source to index to of the result. The two may have any shapes.
func FlatPiece(source *Value, from, to, count int) Piece {
	return Piece{source, []Range{{from, count, 1}}, []Range{{to, count, 1}}, true}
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
	ok := p.Source.Spec.DType == to.DType && len(p.From) == len(source) && len(p.To) == len(result) && len(source) == len(result)
	for axis := 0; ok && axis < len(source); axis++ {
		from, into := p.From[axis], p.To[axis]
		ok = from.Count == into.Count && from.fits(source[axis]) && into.fits(result[axis]) && (into.Step != 0 || into.Count < 2)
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

// A parcel is what one box of a source gives to one box of a result, by index inside each.
type parcel struct {
	shape    tensor.Shape
	from, to []Range
	// runs stands in for the ranges, in a flat piece.
	runs []run
}

type run struct{ from, to, count int }

// between returns the part of p that goes from one box to another. It may be empty.
func (p Piece) between(from, to Box, result tensor.Shape) parcel {
	if p.flat {
		return p.flatBetween(from, to, result)
	}
	n := len(p.From)
	part := parcel{shape: make(tensor.Shape, n), from: make([]Range, n), to: make([]Range, n)}
	for axis := range n {
		a, b := p.From[axis], p.To[axis]
		firstA, lastA := a.within(from.Corner[axis], from.Corner[axis]+from.Shape()[axis])
		firstB, lastB := b.within(to.Corner[axis], to.Corner[axis]+to.Shape()[axis])
		first := max(firstA, firstB)
		count := max(min(lastA, lastB)-first, 0)
		part.shape[axis] = count
		part.from[axis] = Range{a.Start + first*a.Step - from.Corner[axis], count, a.Step}
		part.to[axis] = Range{b.Start + first*b.Step - to.Corner[axis], count, b.Step}
	}
	return part
}

func (p Piece) flatBetween(from, to Box, result tensor.Shape) parcel {
	var part parcel
	size, count := 0, p.To[0].Count
	a, b := rowsOf(from, p.Source.Spec.Shape), rowsOf(to, result)
	for i, j := 0, 0; i < a.count && j < b.count; {
		// These count from the start of the piece.
		startA, startB := a.start(i)-p.From[0].Start, b.start(j)-p.To[0].Start
		if first, last := max(startA, startB, 0), min(startA+a.length, startB+b.length, count); first < last {
			part.runs = append(part.runs, run{i*a.length + first - startA, j*b.length + first - startB, last - first})
			size += last - first
		}
		if startA+a.length < startB+b.length {
			i++
		} else {
			j++
		}
	}
	part.shape = tensor.Shape{size}
	return part
}

// rows cuts a box into the longest stretches that are unbroken in the global row-major order.
type rows struct {
	box                 Box
	global              tensor.Shape
	axis, length, count int
}

func rowsOf(box Box, global tensor.Shape) rows {
	r := rows{box: box, global: global, axis: max(len(global)-1, 0)}
	for r.axis > 0 && box.Shape()[r.axis] == global[r.axis] {
		r.axis--
	}
	if r.length = box.Shape()[r.axis:].Size(); r.length > 0 {
		r.count = box.Size() / r.length
	}
	return r
}

// start returns the global row-major index of a row's first element.
func (r rows) start(row int) int {
	index, stride := 0, 1
	for axis := len(r.global) - 1; axis >= 0; axis-- {
		at := r.box.Corner[axis]
		if n := r.box.Shape()[axis]; axis < r.axis {
			at, row = at+row%n, row/n
		}
		index, stride = index+at*stride, stride*r.global[axis]
	}
	return index
}

func sliced(d tensor.Dense, ranges []Range) tensor.Dense {
	for axis, r := range ranges {
		if r != (Range{0, d.Shape()[axis], 1}) {
			d = d.Slice(axis, r.Start, r.Count, r.Step)
		}
	}
	return d
}

func flattened(s *tensor.Stream, d tensor.Dense) tensor.Dense {
	return s.Reshape(s.Contiguous(d), tensor.Shape{d.Size()})
}

// read returns the parcel's elements of a source shard, as a view where it can.
func (p *parcel) read(s *tensor.Stream, shard tensor.Dense) tensor.Dense {
	if p.runs == nil {
		return sliced(shard, p.from)
	}
	flat := flattened(s, shard)
	if len(p.runs) == 1 {
		return flat.Slice(0, p.runs[0].from, p.runs[0].count, 1)
	}
	if s.Device != tensor.CPU {
		return tensors.FromNode(s, tensors.Node(s, flat).Take(p.indices(s, func(r run) int { return r.from })))
	}
	packed := s.New(shard.DType(), p.shape)
	size, from, to := shard.DType().Size(), bytesOf(flat), bytesOf(packed)
	for _, r := range p.runs {
		to = to[copy(to, from[r.from*size:(r.from+r.count)*size]):]
	}
	return packed
}

// place returns the view of out, which is contiguous, where the parcel belongs. Scattered runs have none.
func (p *parcel) place(s *tensor.Stream, out tensor.Dense) (view tensor.Dense, ok bool) {
	switch len(p.runs) {
	case 0:
		return sliced(out, p.to), true
	case 1:
		return flattened(s, out).Slice(0, p.runs[0].to, p.runs[0].count, 1), true
	default:
		return tensor.Dense{}, false
	}
}

// write puts what read returned in its place in out.
func (p *parcel) write(s *tensor.Stream, out, data tensor.Dense) {
	if view, ok := p.place(s, out); ok {
		s.Copy(view, data)
		return
	}
	if s.Device != tensor.CPU {
		flat, places := flattened(s, out), p.indices(s, func(r run) int { return r.to })
		s.Copy(flat, tensors.FromNode(s, tensors.Node(s, flat).Scatter(prim.Put, places, tensors.Node(s, data))))
		return
	}
	size, from, to := out.DType().Size(), bytesOf(data), bytesOf(out)
	for _, r := range p.runs {
		from = from[copy(to[r.to*size:(r.to+r.count)*size], from):]
	}
}

// indices lists, for a device, the elements of the runs on one side.
func (p *parcel) indices(s *tensor.Stream, start func(run) int) *prim.Node {
	var host tensor.Stream
	defer host.Close()
	all := host.New(tensor.Int64, p.shape)
	list := tensor.Data[int](all)[:0]
	for _, r := range p.runs {
		for i := range r.count {
			list = append(list, start(r)+i)
		}
	}
	return tensors.Node(s, all)
}
