package ops

import (
	"slices"
	"sync"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/tensor"
)

// Where an op moves elements along a sharded axis, its result stays sharded, and ranks exchange what changes hands.

var exchangeBytes = dist.Internal(friend.Key{}).ExchangeBytes

// standIn is a source for a piece that is only priced.
func standIn(spec *dist.Spec) *dist.Value { return &dist.Value{Spec: spec} }

func (s span) asRange() dist.Range { return dist.Range{Start: s.start, Count: s.count, Step: s.step} }

// mapShards returns placements in which each Shard is replaced by what to gives for its axis.
func mapShards(placements dist.Placements, to func(axis int) dist.Placement) dist.Placements {
	placements = slices.Clone(placements)
	for dim, p := range placements {
		if p.IsShard() {
			placements[dim] = to(p.Axis())
		}
	}
	return placements
}

// cuts reports whether the selection takes part of an axis on which x is sharded.
func (s *selection) cuts(x *dist.Spec) bool {
	return slices.ContainsFunc(x.Placements, func(p dist.Placement) bool { return p.IsShard() && !s.isWhole(p.Axis()) })
}

// ranges returns what one call takes from each axis, and how many elements that is.
func (s *selection) ranges(constants []tensor.Dense) (ranges []dist.Range, counts tensor.Shape) {
	for axis := range s.picks {
		taken := s.spanAt(axis, constants)
		ranges = append(ranges, taken.asRange())
		counts = append(counts, taken.count)
	}
	return ranges, counts
}

// typicalRanges is ranges with each integer taken as 0. Another changes which rank sends, but not how much.
func (s *selection) typicalRanges() (ranges []dist.Range, counts tensor.Shape) {
	for _, p := range s.picks {
		ranges = append(ranges, p.asRange())
		counts = append(counts, p.count)
	}
	return ranges, counts
}

// taken returns the layout of what is selected from x, while it still has all the axes of x.
func (s *selection) taken(x *dist.Spec, counts tensor.Shape) *dist.Spec {
	return dist.DenseSpec(x.DType, counts).On(x.Mesh, mapShards(x.Placements, func(axis int) dist.Placement {
		if s.picks[axis].to < 0 {
			return dist.Replicate()
		}
		return dist.Shard(axis)
	}))
}

// readAcross lets a selection read a sharded axis. A slice of it stays sharded, and one position is replicated.
func (s *selection) readAcross(d *def) {
	for axis, p := range s.picks {
		if p.to < 0 {
			allow(d, dist.Replicate(), dist.Shard(axis))
		} else if !s.isWhole(axis) {
			allow(d, dist.Shard(p.to), dist.Shard(axis))
		}
	}
	typical, counts := s.typicalRanges()
	tape.Price(d, func(in, _ []*dist.Spec) (int, bool) {
		if !s.cuts(in[0]) {
			return 0, false
		}
		piece := dist.Piece{Source: standIn(in[0]), From: typical, To: dist.Ranges(counts)}
		return exchangeBytes(s.taken(in[0], counts), []dist.Piece{piece}), false
	})
	d.Planned(func(plan *dist.Plan) {
		x, out := plan.In[0], plan.Out[0]
		if !s.cuts(x) {
			return
		}
		kept := s.taken(x, counts)
		d.Exchange(func(r *dist.Runner) {
			ranges, counts := s.ranges(r.Constants)
			if out.NDim() == 0 {
				at := 0
				for axis, taken := range ranges {
					at = at*s.from[axis] + taken.Start
				}
				r.Out = append(r.Out, r.Exchange(out, []dist.Piece{dist.FlatPiece(r.In[0], at, 0, 1)}, tensor.Scalar{}))
				return
			}
			piece := dist.Piece{Source: r.In[0], From: ranges, To: dist.Ranges(counts)}
			taken := r.Exchange(kept, []dist.Piece{piece}, tensor.Scalar{})
			r.Out = append(r.Out, r.Relabel(r.Temporary(taken), out))
		})
	})
}

// valueAxis returns the axis of a value that runs along an axis of x, or -1 if the value is repeated there.
func (s *selection) valueAxis(value tensor.Shape, axis int) int {
	p := s.picks[axis]
	if own := p.to - len(s.shape) + len(value); p.to >= 0 && own >= 0 && value[own] == p.count {
		return own
	}
	return -1
}

// writeAcross lets a value that is sharded be written to a slice of a sharded axis.
func (s *selection) writeAcross(d *def, ontoZeros bool) {
	// The value is given the axes of x, so that pieces of it can be mapped to x.
	shape, axisOf := slices.Repeat(tensor.Shape{1}, len(s.from)), map[int]int{}
	for axis, p := range s.picks {
		if own := s.valueAxis(d.In(1).Shape, axis); own >= 0 {
			shape[axis], axisOf[own] = p.count, axis
			if !s.isWhole(axis) {
				allow(d, dist.Shard(axis), dist.Shard(axis), dist.Shard(own))
			}
		}
	}
	// alignedIfCut returns nil if every rank can write what it has of the value.
	alignedIfCut := func(value, out *dist.Spec) *dist.Spec {
		if value == nil {
			return nil
		}
		placements := mapShards(value.Placements, func(own int) dist.Placement { return dist.Shard(axisOf[own]) })
		if aligned := dist.DenseSpec(out.DType, shape).On(out.Mesh, placements); s.cuts(aligned) {
			return aligned
		}
		return nil
	}
	tape.Price(d, func(in, out []*dist.Spec) (int, bool) {
		aligned := alignedIfCut(in[1], out[0])
		if aligned == nil {
			return 0, false
		}
		ranges, _ := s.typicalRanges()
		return exchangeBytes(out[0], []dist.Piece{pieceOf(standIn(aligned), make([]int, len(ranges)), ranges)}), false
	})
	d.Planned(func(plan *dist.Plan) {
		out, aligned := plan.Out[0], alignedIfCut(plan.In[1], plan.Out[0])
		if aligned == nil {
			return
		}
		d.Exchange(func(r *dist.Runner) {
			ranges, _ := s.ranges(r.Constants)
			r.Place(plan)
			value := r.Temporary(r.Relabel(r.In[1], aligned))
			if ontoZeros {
				r.Out = append(r.Out,
					r.Exchange(out, []dist.Piece{pieceOf(value, make([]int, len(ranges)), ranges)}, tensor.Scalar{}))
			} else {
				r.In[1] = r.Temporary(s.stage(r, value, out))
			}
		})
		form.Portable(d, func(l *local) {
			view, box, staged := writableOut(l), l.OutBox(0), l.In[1]
			for axis := range s.picks {
				part, _ := s.spanAt(axis, l.In).within(box.Corner[axis], box.Shape()[axis])
				view, staged = part.of(view, axis), wholeSpan(part.count).of(staged, axis)
			}
			l.Copy(view, staged)
		})
	})
}

// pieceOf maps the elements of a value from a corner on, repeated along its axes of length 1, to the given ranges.
func pieceOf(value *dist.Value, corner []int, to []dist.Range) dist.Piece {
	from := make([]dist.Range, len(to))
	for axis, n := range value.Spec.Shape {
		from[axis].Count = to[axis].Count
		if n > 1 {
			from[axis].Start, from[axis].Step = corner[axis], 1
		}
	}
	return dist.Piece{Source: value, From: from, To: to}
}

// stage brings each rank the part of a value that belongs in its box of x, in
// the corner of a box that is as long as the longest such part.
func (s *selection) stage(r *dist.Runner, value *dist.Value, x *dist.Spec) *dist.Value {
	shape := make(tensor.Shape, len(s.picks))
	for _, box := range x.Boxes() {
		for axis := range shape {
			part, _ := s.spanAt(axis, r.Constants).within(box.Corner[axis], box.Shape()[axis])
			shape[axis] = max(shape[axis], part.count)
		}
	}
	for dim, p := range x.Placements {
		if p.IsShard() {
			shape[p.Axis()] *= x.Mesh.Shape()[dim]
		}
	}
	staged := dist.DenseSpec(x.DType, shape).On(x.Mesh, x.Placements)
	var pieces []dist.Piece
	for position, box := range x.Boxes() {
		corner, to := make([]int, len(shape)), make([]dist.Range, len(shape))
		for axis := range shape {
			part, skipped := s.spanAt(axis, r.Constants).within(box.Corner[axis], box.Shape()[axis])
			corner[axis], to[axis] = skipped, span{staged.Boxes()[position].Corner[axis], part.count, 1}.asRange()
		}
		if x.IsOriginal(position) && !slices.ContainsFunc(to, func(r dist.Range) bool { return r.Count == 0 }) {
			pieces = append(pieces, pieceOf(value, corner, to))
		}
	}
	return r.Exchange(staged, pieces, tensor.Scalar{})
}

// joinAcross lets stretches be joined along a sharded axis.
func joinAcross(d *def, axis int, stretches []stretch) {
	allow(d, dist.Shard(axis), slices.Repeat(dist.Placements{dist.Shard(axis)}, d.Operands())...)
	piecesOf := func(out *dist.Spec, source func(operand int) *dist.Value) []dist.Piece {
		pieces, at := make([]dist.Piece, len(stretches)), 0
		for i, s := range stretches {
			pieces[i] = dist.Piece{Source: source(s.operand), From: dist.Ranges(out.Shape), To: dist.Ranges(out.Shape)}
			pieces[i].From[axis] = span{s.start, s.count, 1}.asRange()
			pieces[i].To[axis] = span{at, s.count, 1}.asRange()
			at += s.count
		}
		return pieces
	}
	arriving := make([]*dist.Spec, d.Operands())
	for i := range arriving {
		arriving[i] = tape.Arriving(d, i)
	}
	direct := !slices.ContainsFunc(arriving, (*dist.Spec).IsPartial)
	tape.Price(d, func(in, out []*dist.Spec) (int, bool) {
		if !out[0].IsSharded(axis) {
			return 0, false
		}
		if direct {
			in = arriving
		}
		return exchangeBytes(out[0], piecesOf(out[0], func(i int) *dist.Value { return standIn(in[i]) })), direct
	})
	d.Planned(func(plan *dist.Plan) {
		out := plan.Out[0]
		if !out.IsSharded(axis) {
			return
		}
		d.Exchange(func(r *dist.Runner) {
			if !direct {
				r.Place(plan)
			}
			pieces := piecesOf(out, func(i int) *dist.Value {
				spec := r.In[i].Spec
				if spec.DType == out.DType {
					return r.In[i]
				}
				return r.Temporary(r.Relabel(r.In[i],
					dist.DenseSpec(out.DType, spec.Shape).On(spec.Mesh, spec.Placements)))
			})
			r.Out = append(r.Out, r.Exchange(out, pieces, tensor.Scalar{}))
		})
	})
}

// across serves a reshape whose shards do not line up with the new shape.
// Each goes to the axis in which the first step along its old axis falls.
func (s *reshaping) across(d *def) {
	x, shape := d.In(0), s.shape
	s.x = x
	s.keepCuts(d)
	placements := mapShards(x.Placements, func(from int) dist.Placement {
		for to := range shape {
			if shape[:to+1].Size() > x.Shape[:from].Size() {
				return dist.Shard(to)
			}
		}
		return dist.Replicate()
	})
	out := dist.DenseSpec(x.DType, shape).On(x.Mesh, placements)
	whole := func(source *dist.Value) []dist.Piece { return []dist.Piece{dist.FlatPiece(source, 0, 0, shape.Size())} }
	exchanges := func(planned *dist.Spec) bool { return !planned.SameLayout(x) && shape.Size() > 0 }
	bytes := sync.OnceValue(func() int { return exchangeBytes(out, whole(standIn(x))) })
	tape.Price(d, func(in, _ []*dist.Spec) (int, bool) {
		if !exchanges(in[0]) {
			return 0, false
		}
		return bytes(), true
	})
	d.Planned(func(plan *dist.Plan) {
		if exchanges(plan.In[0]) {
			s.needCopy()
			d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, r.Exchange(out, whole(r.In[0]), tensor.Scalar{})) })
		}
	})
}
