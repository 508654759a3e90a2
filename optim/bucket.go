package optim

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

func apply(s *autograd.Scope, record *autograd.Op, args ...any) []*autograd.Tensor {
	return s.Apply(nil, record, bridge.PackAll(args))
}

// move is a tensor, and the layout that it is headed for.
type move struct {
	tensor *autograd.Tensor
	to     *dist.Spec
}

// journey is one collective along a mesh dim for many tensors on one device: all pending sums there, stored in one
// dtype, or all shards. They travel as one flat tensor, with a row for each group of ranks that hold different data.
type journey struct {
	ticket *autograd.Tensor
	// unpacking has the arguments of unpackBucket after the flat tensor. It is nil for a tensor that travels alone.
	unpacking []any
	dtypes    []tensor.DType
	// arrived has the results if the journey ended at its start, with no ticket.
	arrived []*autograd.Tensor
}

// startJourney starts the moves, each of which changes only the placement on dim.
// The caller must finish the journey, or abandon it.
func startJourney(s *autograd.Scope, dim int, moves []move) *journey {
	s = s.Inner("")
	defer s.Close()
	j, traveller, to := &journey{}, moves[0].tensor, moves[0].to
	if to.Mesh.Shape()[dim] == 1 {
		// Nothing travels, so packing would only copy.
		for _, m := range moves {
			j.arrived = append(j.arrived, s.MoveLike(m.tensor, m.to).Retain())
		}
		return j
	}
	if len(moves) > 1 {
		var parts []*autograd.Tensor
		var axes, dtypes []int
		var shapes []tensor.Shape
		var layouts []dist.Placements
		for _, m := range moves {
			parts = append(parts, m.tensor)
			axes = append(axes, cutAxis(m.tensor.Spec().Placements[dim], m.to.Placements[dim]))
			shapes = append(shapes, m.to.Shape)
			layouts = append(layouts, m.to.Placements)
			j.dtypes, dtypes = append(j.dtypes, m.to.DType), append(dtypes, int(m.to.DType))
		}
		gathers, arrived := parts[0].Spec().Placements[dim].IsShard(), dist.Replicate()
		if !gathers && slices.Max(axes) >= 0 {
			arrived = dist.Shard(1)
		}
		if arrived.IsShard() && packsCrumbs(parts, dim, axes) {
			j.arrived = apply(s, scatterApart, parts, dim, axes)
			for _, t := range j.arrived {
				t.Retain()
			}
			return j
		}
		traveller = apply(s, packBucket, parts, dim, axes)[0]
		to = traveller.Spec().On(to.Mesh, traveller.Spec().Placements.With(dim, arrived))
		j.unpacking = []any{dim, axes, gathers, shapes, slices.Concat(layouts...), dtypes}
	}
	j.ticket = apply(s, startReshard, traveller, to.Mesh, to.Placements)[0].Retain()
	return j
}

// cutAxis returns the axis that either placement cuts, or -1.
func cutAxis(from, to dist.Placement) int {
	for _, p := range []dist.Placement{from, to} {
		if p.IsShard() {
			return p.Axis()
		}
	}
	return -1
}

// finish returns the moved tensors, which the caller holds. Sums stay views of the flat result.
func (j *journey) finish(s *autograd.Scope) []*autograd.Tensor {
	if j.ticket == nil {
		return j.arrived
	}
	defer j.ticket.Release()
	s = s.Nest()
	arrived := apply(s, finishReshard, j.ticket)
	if j.unpacking == nil {
		return arrived
	}
	defer arrived[0].Release()
	parts := apply(s, unpackBucket, append([]any{arrived[0]}, j.unpacking...)...)
	for i, part := range parts {
		// A 16-bit sum that travelled with float32 ones arrives as one.
		if part.Spec().DType != j.dtypes[i] {
			parts[i] = op.CastGradient(s, part, j.dtypes[i])
			part.Release()
		}
	}
	return parts
}

func (j *journey) abandon() {
	j.ticket.Release()
	autograd.ReleaseAll(j.arrived)
}

// packsCrumbs reports whether each of many ranks would pack a tiny segment for every other, which
// grows with the square of their number, although they share memory and so gain nothing by it.
func packsCrumbs(parts []*autograd.Tensor, dim int, axes []int) bool {
	const fewRanks, crumbElements = 16, 1024
	mesh := parts[0].Spec().Mesh
	if mesh.Shape()[dim] <= fewRanks || !values.SharesMemory(mesh, parts[0].Device()) {
		return false
	}
	specs := make([]*dist.Spec, len(parts))
	for i, t := range parts {
		specs[i] = t.Spec()
	}
	return newPacking(specs, dim, axes, false).segmentLength() < crumbElements*len(parts)
}

// scatterApart is a bucket's reduce-scatter without the packing. A trace shows the same collective.
var scatterApart = &autograd.Op{
	Name: "scatter_bucket", Results: autograd.ListResult,
	Params: append([]bridge.Param{{Name: "parts", Kind: bridge.KindTensorList}}, packingParams...),
	Define: func(d *autograd.Def) {
		dim, axes := d.Int("dim"), d.Attr("axes").Ints()
		to := make([]*dist.Spec, len(axes))
		for i, axis := range axes {
			placement := dist.Replicate()
			if axis >= 0 {
				placement = dist.Shard(axis)
			}
			to[i] = d.In(i).On(d.Mesh, d.In(i).Placements.With(dim, placement))
		}
		p := newPacking(to, dim, axes, false)
		bytes := p.ranks * p.segmentLength() * values.FirstBox(d.In(0)).DType().Size()
		all := dist.Collective{Kind: dist.ReduceScatter, MeshDim: d.Mesh.DimNames()[dim], Bytes: bytes}
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, values.ReshardAsOne(r, to, all)...) })
	},
}

// startReshard returns a ticket for finishReshard. Between processes, the data moves meanwhile.
var startReshard = &autograd.Op{
	Name: "start_reshard",
	Params: []bridge.Param{
		{Name: "x"}, {Name: "mesh", Kind: bridge.KindMesh}, {Name: "placements", Kind: bridge.KindPlacements},
	},
	Define: func(d *autograd.Def) {
		mesh := d.Attr("mesh").Object.(*dist.Mesh)
		to := d.In(0).On(mesh, d.Attr("placements").Placements(mesh, d.In(0).Shape))
		d.Exchange(func(r *dist.Runner) {
			r.Out = append(r.Out, values.Ticket(r.StartReshard(r.In[0], to), to, r.In[0].Device()))
		})
	},
}

var finishReshard = &autograd.Op{
	Name: "finish_reshard", Params: []bridge.Param{{Name: "ticket"}},
	Define: func(d *autograd.Def) {
		d.Work(tensor.MaxElements)
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, values.Redeem(&r.Context, r.In[0])) })
	},
}
