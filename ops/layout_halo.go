package ops

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// A window that slides along a sharded axis needs the edges of the neighbouring shards. Each rank gets just those.

// halo says which range of an operand's axis a rank needs for its range of the same axis of a guide.
type halo struct {
	axis  int
	needs func(first, count int) (start, stop int)
}

// of returns that range for a guide's box, and where it lies in what a rank is given, whose own box has some length.
// A rank that has the whole axis finds it in place, and any other at the start.
func (h halo) of(guide dist.Box, own, whole int) (start, count, at int) {
	start, stop := h.needs(guide.Corner[h.axis], guide.Shape()[h.axis])
	if own == whole {
		at = start
	}
	return start, max(stop-start, 0), at
}

// withHalo returns what a rank needs of an operand with a global shape, and where that starts on each halo's axis.
func withHalo(
	l *local, operand int, shape tensor.Shape, guide dist.Box, halos ...halo,
) (part tensor.Dense, starts []int) {
	part = l.In[operand]
	for _, h := range halos {
		start, count, at := h.of(guide, l.InBox(operand).Shape()[h.axis], shape[h.axis])
		part = part.Slice(h.axis, min(at, part.Shape()[h.axis]-count), count, 1)
		starts = append(starts, start)
	}
	return part, starts
}

// staging returns a layout in which each rank's box has room for what it needs of x, and the pieces that fill that.
func staging(x *dist.Value, guide *dist.Spec, halos []halo) (staged *dist.Spec, pieces []dist.Piece) {
	spec := x.Spec
	if !slices.ContainsFunc(halos, func(h halo) bool { return spec.IsSharded(h.axis) }) {
		return nil, nil
	}
	place := func(h halo, position int) (start, count, at int) {
		return h.of(guide.Boxes()[position], spec.Boxes()[position].Shape()[h.axis], spec.Shape[h.axis])
	}
	shape := slices.Clone(spec.Shape)
	for _, h := range halos {
		shape[h.axis] = 0
		for position := range spec.Boxes() {
			_, count, at := place(h, position)
			shape[h.axis] = max(shape[h.axis], at+count)
		}
		for dim, p := range spec.Placements {
			if p == dist.Shard(h.axis) {
				shape[h.axis] *= spec.Mesh.Shape()[dim]
			}
		}
	}
	staged = dist.DenseSpec(spec.DType, shape).On(spec.Mesh, spec.Placements)
	for position, box := range staged.Boxes() {
		piece := dist.Piece{Source: x, From: dist.Ranges(box.Shape())}
		for axis := range piece.From {
			piece.From[axis].Start = box.Corner[axis]
		}
		piece.To = slices.Clone(piece.From)
		for _, h := range halos {
			start, count, at := place(h, position)
			piece.From[h.axis] = span{start, count, 1}.asRange()
			piece.To[h.axis] = span{box.Corner[h.axis] + at, count, 1}.asRange()
		}
		if spec.IsOriginal(position) &&
			!slices.ContainsFunc(piece.To, func(r dist.Range) bool { return r.Count == 0 }) {
			pieces = append(pieces, piece)
		}
	}
	return staged, pieces
}

// theResult stands for the first result as a guide, where an operand could.
const theResult = -1

// exchangeHalos gives the first operands what withHalo needs of them.
func exchangeHalos(operands, guide int, halos ...halo) adaptation {
	guideAmong := func(in, out []*dist.Spec) *dist.Spec { return slices.Concat(out[:1], in)[guide+1] }
	return func(d *def) {
		tape.Price(d, func(in, out []*dist.Spec) (bytes int, direct bool) {
			for _, spec := range in[:operands] {
				if staged, pieces := staging(standIn(spec), guideAmong(in, out), halos); staged != nil {
					bytes += exchangeBytes(staged, pieces)
				}
			}
			return bytes, false
		})
		d.Planned(func(plan *dist.Plan) {
			if !slices.ContainsFunc(halos, func(h halo) bool { return plan.In[0].IsSharded(h.axis) }) {
				return
			}
			d.Exchange(func(r *dist.Runner) {
				r.Place(plan)
				for i := range operands {
					staged, pieces := staging(r.In[i], guideAmong(plan.In, plan.Out), halos)
					r.In[i] = r.Temporary(r.Exchange(staged, pieces, tensor.Scalar{}))
				}
			})
		})
	}
}

// keepGroupsWhole refuses plans that cut through a group of a convolution's channels.
// It takes the places of the images, the filters and the outputs among the two operands and the result.
func (g convolution) keepGroupsWhole(images, filters, outputs int) adaptation {
	return func(d *def) {
		d.Rule.Legal = func(in, out []*dist.Spec) bool {
			all := slices.Concat(in[:2], out)
			for position, box := range all[images].Boxes() {
				first, count := box.Corner[1], box.Shape()[1]
				others := all[filters].Boxes()[position]
				if first%g.Inputs != 0 || count%g.Inputs != 0 || others.Shape()[0] != count/g.Inputs*g.Outputs ||
					count > 0 && all[outputs].Boxes()[position].Corner[1] != first/g.Inputs*g.Outputs {
					return false
				}
			}
			return true
		}
	}
}
