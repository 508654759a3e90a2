package optim

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/tensor"
)

// packing is the layout of a flat tensor's rows: a segment for each rank along the mesh dim
// that has a part of its own, and in each segment every tensor's part at a fixed offset.
type packing struct {
	// axes has the axis along which each tensor is cut into those parts, or -1 if every segment has all of it.
	axes  []int
	ranks int
	// offsets has where each tensor starts in a segment, and last the segment's length.
	offsets []int
	// word is the dtype as which gathered tensors of several dtypes travel, each with its own bits.
	// It is 0 for the rest.
	word tensor.DType
}

func wordFor(specs []*dist.Spec) tensor.DType {
	if !slices.ContainsFunc(specs, func(spec *dist.Spec) bool { return spec.DType != specs[0].DType }) {
		return 0
	}
	narrowest := slices.MinFunc(specs, func(a, b *dist.Spec) int { return a.DType.Size() - b.DType.Size() })
	words := map[int]tensor.DType{1: tensor.Uint8, 2: tensor.Uint16, 4: tensor.Uint32, 8: tensor.Uint64}
	return words[narrowest.DType.Size()]
}

// length returns the room that some elements take in a row.
func (p packing) length(dtype tensor.DType, elements int) int {
	if p.word == 0 {
		return elements
	}
	return elements * dtype.Size() / p.word.Size()
}

// newPacking takes the tensors' layouts on either side of the collective.
func newPacking(specs []*dist.Spec, dim int, axes []int, gathers bool) packing {
	// Parts start on a cache line.
	const alignment = 16
	p := packing{axes: axes, ranks: specs[0].Mesh.Shape()[dim], offsets: []int{0}}
	if gathers {
		p.word = wordFor(specs)
	}
	for i, spec := range specs {
		if p.axes[i] >= 0 {
			spec = spec.On(spec.Mesh, spec.Placements.With(dim, dist.Shard(p.axes[i])))
		}
		// No part is larger than the first.
		length := p.length(spec.DType, values.FirstBox(spec).Size())
		p.offsets = append(p.offsets, p.offsets[i]+(length+alignment-1)/alignment*alignment)
	}
	return p
}

func (p packing) segmentLength() int { return p.offsets[len(p.offsets)-1] }

// place returns where tensor i lies in one segment of a rank's row.
func (p packing) place(s *tensor.Stream, row tensor.Dense, segment, i int, like *tensor.Geometry) tensor.Dense {
	stretch := row.Slice(1, segment*p.segmentLength()+p.offsets[i], p.length(like.DType(), like.Size()), 1)
	if p.word != 0 {
		stretch = tensors.AsWords(s, stretch, like.DType())
	}
	return s.Reshape(stretch, like.Shape())
}

// part returns what one rank along the mesh dim has of a shard that is whole there.
func (p packing) part(whole tensor.Dense, i, segment int) tensor.Dense {
	axis := p.axes[i]
	if axis < 0 {
		return whole
	}
	n := whole.Shape()[axis]
	chunk := (n + p.ranks - 1) / p.ranks
	start := min(segment*chunk, n)
	return whole.Slice(axis, start, min(chunk, n-start), 1)
}

var packingParams = []bridge.Param{{Name: "dim", Kind: bridge.KindInt}, {Name: "axes", Kind: bridge.KindInts}}

var packBucket = &autograd.Op{
	Name: "pack_bucket", Params: append([]bridge.Param{{Name: "parts", Kind: bridge.KindTensorList}}, packingParams...),
	Define: func(d *autograd.Def) {
		specs, dim := make([]*dist.Spec, d.Operands()), d.Int("dim")
		placements, rows := make(dist.Placements, d.Mesh.NDim()), 1
		for i := range specs {
			specs[i] = d.In(i)
		}
		for other, n := range d.Mesh.Shape() {
			differs := func(spec *dist.Spec) bool { return !spec.Placements[other].IsReplicate() }
			if other != dim && slices.ContainsFunc(specs, differs) {
				placements[other], rows = dist.Shard(0), rows*n
			}
		}
		gathers := specs[0].Placements[dim].IsShard()
		p, segments := newPacking(specs, dim, d.Attr("axes").Ints(), gathers), 1
		placements[dim] = dist.Partial()
		if gathers {
			placements[dim] = dist.Shard(1)
		}
		if slices.Max(p.axes) >= 0 {
			segments = p.ranks
		}
		dtype := p.word
		if dtype == 0 {
			dtype = d.Promote(autograd.Sequence(len(specs))...)
		}
		tape.TakesWideAddends(d)
		tape.FixLayouts(d,
			dist.DenseSpec(dtype, tensor.Shape{rows, segments * p.segmentLength()}).On(d.Mesh, placements))
		form.Portable(d, func(l *dist.Local) { p.pack(l, gathers) })
		tape.SetFLOPs(d, 0)
	},
}

func (p packing) pack(l *dist.Local, gathers bool) {
	var pieces []tensor.Dense
	zero := tensor.IntScalar(0).Dense(cmp.Or(p.word, l.In[0].DType()))
	for segment := 0; segment*p.segmentLength() < l.OutBox(0).Size(); segment++ {
		for i, source := range l.In {
			if !gathers {
				source = p.part(source, i, segment)
			} else if p.word != 0 {
				source = tensors.AsWords(l.Stream, source, p.word)
			}
			pieces = append(pieces, source, zero.Broadcast(tensor.Shape{p.offsets[i+1] - p.offsets[i] - source.Size()}))
		}
	}
	l.Out[0] = l.Reshape(form.EndToEnd(l.Stream, pieces, zero.DType()), l.OutBox(0).Shape())
}

var unpackBucket = &autograd.Op{
	Name: "unpack_bucket", Results: autograd.ListResult,
	Params: slices.Concat([]bridge.Param{{Name: "flat"}}, packingParams, []bridge.Param{
		{Name: "gathered", Kind: bridge.KindBool}, {Name: "shapes", Kind: bridge.KindIntPairs},
		{Name: "placements", Kind: bridge.KindPlacements},
		{Name: "dtypes", Kind: bridge.KindInts},
	}),
	Define: func(d *autograd.Def) {
		var specs []*dist.Spec
		layouts, dtypes, gathered := d.Attr("placements").Entries(), d.Attr("dtypes").Ints(), d.Bool("gathered")
		for i, given := range d.Attr("shapes").Entries() {
			shape, own := tensor.Shape(given.Ints()), bridge.Arg{Object: layouts[i*d.Mesh.NDim():][:d.Mesh.NDim()]}
			dtype := d.In(0).DType
			if gathered {
				dtype = tensor.DType(dtypes[i])
			}
			specs = append(specs, dist.DenseSpec(dtype, shape).On(d.Mesh, own.Placements(d.Mesh, shape)))
		}
		p := newPacking(specs, d.Int("dim"), d.Attr("axes").Ints(), gathered)
		tape.TakesWideAddends(d)
		tape.FixLayouts(d, specs...)
		form.Portable(d, func(l *dist.Local) { p.unpack(l, gathered) })
		if !gathered {
			tape.MakesViews(d)
		}
		tape.SetFLOPs(d, 0)
	},
}

func (p packing) unpack(l *dist.Local, gathered bool) {
	for i := range l.Out {
		if box := l.OutBox(i); !gathered && box.Size() > 0 {
			l.Out[i] = p.place(l.Stream, l.In[0], 0, i, box.Geometry)
			continue
		}
		whole := l.NewOut(i)
		for segment := 0; whole.Size() > 0 && segment < p.ranks; segment++ {
			if part := p.part(whole, i, segment); part.Size() > 0 {
				l.Copy(part, p.place(l.Stream, l.In[0], segment, i, part.Geometry))
			}
		}
	}
}
