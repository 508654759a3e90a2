package optim

import (
	"slices"
	"strconv"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/grid"
	"github.com/meshcast/meshcast/tensor"
)

// move is a value, which it holds, and the layout that the value is headed for.
type move struct {
	value *dist.Value
	to    *dist.Spec
}

func releaseMoves(moves []move) {
	for _, m := range moves {
		m.value.Release()
	}
}

// fused is one collective along a mesh dim for many values of one dtype: all pending
// sums there, or all shards. It travels as a flat tensor with a segment for each rank
// that has a part of its own, and in each segment every value's part at a fixed offset.
// The flat tensor has a row for each group of ranks that hold different data.
type fused struct {
	context   *dist.Context
	dim       int
	meshShape []int
	from, to  []*dist.Spec
	// offsets has where each value starts in a segment, and last the segment's length.
	offsets []int
	transit *dist.Transit
}

// Parts start on a cache line.
const alignment = 16

// startFused starts the moves, each of which changes only the placement on dim. The caller may release them at once.
func startFused(c *dist.Context, dim int, moves []move) *fused {
	f := &fused{context: c, dim: dim, meshShape: moves[0].to.Mesh.Shape(), offsets: []int{0}}
	if len(moves) == 1 {
		f.start(moves[0].value, moves[0].to)
		return f
	}
	for i, m := range moves {
		f.from, f.to = append(f.from, m.value.Spec), append(f.to, m.to)
		// No part is larger than the first.
		largest := min(m.value.Spec.Boxes()[0].Size(), m.to.Boxes()[0].Size())
		f.offsets = append(f.offsets, f.offsets[i]+(largest+alignment-1)/alignment*alignment)
	}
	from, to := f.flatSpecs()
	stream := c.Stream.Fork()
	defer stream.Close()
	flat := dist.NewValue(from, func(position int, box dist.Box) tensor.Dense { return f.pack(stream, moves, position, box) })
	defer flat.Release()
	for _, m := range moves {
		flat.DerivedFrom("a bucket", m.value)
	}
	f.start(flat, to)
	return f
}

func (f *fused) start(v *dist.Value, to *dist.Spec) {
	defer f.context.Stream.Close()
	f.transit = f.context.StartReshard(v, to)
}

func (f *fused) gathers() bool { return f.from[0].Placements[f.dim].IsShard() }

// segments is 1 for an all-reduce.
func (f *fused) segments() int {
	if f.gathers() || slices.ContainsFunc(f.to, func(to *dist.Spec) bool { return to.Placements[f.dim].IsShard() }) {
		return f.meshShape[f.dim]
	}
	return 1
}

func (f *fused) segmentLength() int { return f.offsets[len(f.offsets)-1] }

func (f *fused) flatSpecs() (from, to *dist.Spec) {
	placements, rows := make(dist.Placements, len(f.meshShape)), 1
	for dim, n := range f.meshShape {
		if dim != f.dim && slices.ContainsFunc(f.from, func(spec *dist.Spec) bool { return !spec.Placements[dim].IsReplicate() }) {
			placements[dim], rows = dist.Shard(0), rows*n
		}
	}
	flat := dist.DenseSpec(f.from[0].DType, tensor.Shape{rows, f.segments() * f.segmentLength()})
	placed := func(p dist.Placement) *dist.Spec { return flat.On(f.to[0].Mesh, placements.With(f.dim, p)) }
	switch {
	case f.gathers():
		return placed(dist.Shard(1)), placed(dist.Replicate())
	case f.segments() > 1:
		return placed(dist.Partial()), placed(dist.Shard(1))
	default:
		return placed(dist.Partial()), placed(dist.Replicate())
	}
}

// part returns value i's place in one segment of a rank's flat buffer.
func (f *fused) part(s *tensor.Stream, flat tensor.Dense, segment, i int, shape tensor.Shape) tensor.Dense {
	return s.Reshape(flat.Slice(1, segment*f.segmentLength()+f.offsets[i], shape.Size(), 1), shape)
}

// within returns the part of whole, which is the block outer, that is the block inner.
func within(whole tensor.Dense, outer, inner dist.Box) tensor.Dense {
	corner := slices.Clone(inner.Corner)
	for axis := range corner {
		corner[axis] -= outer.Corner[axis]
	}
	return whole.Region(corner, inner.Shape())
}

func (f *fused) pack(s *tensor.Stream, moves []move, position int, box dist.Box) tensor.Dense {
	flat, zero := s.Allocate(box.Geometry), tensor.IntScalar(0).Dense(box.DType())
	segments := f.segments()
	if f.gathers() {
		segments = 1
	}
	for segment := range segments {
		for i, m := range moves {
			source := m.value.Shard(position)
			if !f.gathers() {
				source = within(source, f.from[i].Boxes()[position], f.to[i].Boxes()[grid.Neighbour(f.meshShape, position, f.dim, segment)])
			}
			if source.Size() > 0 {
				s.Copy(f.part(s, flat, segment, i, source.Shape()), source)
			}
			if used := f.offsets[i] + source.Size(); used < f.offsets[i+1] {
				s.Copy(flat.Slice(1, segment*f.segmentLength()+used, f.offsets[i+1]-used, 1), zero)
			}
		}
	}
	return flat
}

// wait returns the moved values, which the caller holds. Sums stay views of the flat result.
func (f *fused) wait() []*dist.Value {
	defer f.context.Stream.Close()
	flat := f.context.Wait(f.transit)
	if f.to == nil {
		return []*dist.Value{flat}
	}
	defer flat.Release()
	s := f.context.Stream.Fork()
	defer s.Close()
	moved := make([]*dist.Value, len(f.to))
	for i, to := range f.to {
		moved[i] = dist.NewValue(to, func(position int, box dist.Box) tensor.Dense {
			if !f.gathers() && box.Size() > 0 {
				return f.part(s, flat.Shard(position), 0, i, box.Shape())
			}
			whole := s.Allocate(box.Geometry)
			for segment := 0; segment < f.segments() && box.Size() > 0; segment++ {
				if piece := f.from[i].Boxes()[grid.Neighbour(f.meshShape, position, f.dim, segment)]; piece.Size() > 0 {
					s.Copy(within(whole, box, piece), f.part(s, flat.Shard(position), segment, i, piece.Shape()))
				}
			}
			return whole
		})
		moved[i].DerivedFrom("part "+strconv.Itoa(i)+" of a bucket", flat)
	}
	return moved
}
