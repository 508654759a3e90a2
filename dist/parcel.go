package dist

import (
	"slices"

	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// A parcel is what one box of a source gives to one box of a result, by index inside each.
type parcel struct {
	shape    tensor.Shape
	from, to []Range
	// In a flat piece, weave stands in for the ranges. If it has just one stripe, that is only.
	weave *weave
	only  *stripe
}

// between returns the part of p that goes from one block to another, which must not be empty.
func (p *Piece) between(from, to extent, result tensor.Shape) *parcel {
	if p.flat {
		return wovenParcel(p.woven(&weave{}, from, to, result))
	}
	n := len(p.From)
	part := &parcel{shape: make(tensor.Shape, n), from: make([]Range, n), to: make([]Range, n)}
	for axis := range n {
		a, b := p.From[axis], p.To[axis]
		first, count := p.shared(axis, from, to)
		part.shape[axis] = count
		part.from[axis] = Range{a.Start + first*a.Step - from.corner[axis], count, a.Step}
		part.to[axis] = Range{b.Start + first*b.Step - to.corner[axis], count, b.Step}
	}
	return part
}

func wovenParcel(w *weave) *parcel {
	part, size := &parcel{weave: w}, 0
	for s := range w.stripes() {
		part.only = nil
		if size == 0 {
			part.only = &stripe{
				s.from, s.to, slices.Clone(s.shape), slices.Clone(s.fromStrides), slices.Clone(s.toStrides),
			}
		}
		size += s.shape.Size()
	}
	part.shape = tensor.Shape{size}
	if part.only != nil {
		part.shape = part.only.shape
	}
	return part
}

// canStandFor reports whether what read returns may serve as the shard for a box, without a copy.
func (p *parcel) canStandFor(box Box) bool {
	if p.shape.Size() < box.Size() {
		return false
	}
	if p.weave != nil {
		return p.only != nil && len(p.shape) == 1
	}
	return !slices.ContainsFunc(p.to, func(r Range) bool { return r.Step < 0 })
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

// read returns the parcel's elements of a source shard, as a view where it can. A weave needs a contiguous shard.
func (p *parcel) read(s *tensor.Stream, shard tensor.Dense) tensor.Dense {
	switch {
	case p.weave == nil:
		return sliced(shard, p.from)
	case p.only != nil:
		return p.only.in(shard)
	case s.Device != tensor.CPU:
		places := p.indices(s, func(each *stripe) (int, []int) { return each.from, each.fromStrides })
		return tensors.FromNode(s, tensors.Node(s, flattened(s, shard)).Take(places))
	}
	packed := s.New(shard.DType(), p.shape)
	p.eachStripe(s, packed, func(each *stripe, part tensor.Dense) { s.Copy(part, each.in(shard)) })
	return packed
}

// place returns the view of out, which is contiguous, where the parcel belongs. Several stripes have none.
func (p *parcel) place(out tensor.Dense) (view tensor.Dense, ok bool) {
	switch {
	case p.weave == nil:
		return sliced(out, p.to), true
	case p.only != nil:
		return p.only.within(out), true
	default:
		return tensor.Dense{}, false
	}
}

// write puts what read returned in its place in out.
func (p *parcel) write(s *tensor.Stream, out, data tensor.Dense) {
	switch view, ok := p.place(out); {
	case ok:
		s.Copy(view, data)
	case s.Device != tensor.CPU:
		flat := flattened(s, out)
		places := p.indices(s, func(each *stripe) (int, []int) { return each.to, each.toStrides })
		s.Copy(flat, tensors.FromNode(s, tensors.Node(s, flat).Scatter(prim.Put, places, tensors.Node(s, data))))
	default:
		p.eachStripe(s, data, func(each *stripe, part tensor.Dense) { s.Copy(each.within(out), part) })
	}
}

// eachStripe visits the stripes with their parts of a vector in which they lie end to end.
func (p *parcel) eachStripe(s *tensor.Stream, packed tensor.Dense, visit func(each *stripe, part tensor.Dense)) {
	at := 0
	for each := range p.weave.stripes() {
		size := each.shape.Size()
		visit(each, s.Reshape(packed.Slice(0, at, size, 1), slices.Clone(each.shape)))
		at += size
	}
}

// indices lists, for a device, the elements of the stripes on one side.
func (p *parcel) indices(s *tensor.Stream, side func(*stripe) (start int, strides []int)) *prim.Node {
	var host tensor.Stream
	defer host.Close()
	all := host.New(tensor.Int64, p.shape)
	list := tensor.Data[int](all)[:0]
	for each := range p.weave.stripes() {
		start, strides := side(each)
		list = appendIndices(list, start, each.shape, strides)
	}
	return tensors.Node(s, all)
}

func appendIndices(list []int, start int, shape tensor.Shape, strides []int) []int {
	if len(shape) == 0 {
		return append(list, start)
	}
	for i := range shape[0] {
		list = appendIndices(list, start+i*strides[0], shape[1:], strides[1:])
	}
	return list
}
