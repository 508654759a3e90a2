package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/weight"
	"github.com/meshcast/meshcast/tensor"
)

// builder collects the nodes that prepare a fused op's operands.
type builder struct{ nodes []*node }

func (b *builder) emit(op *autograd.Op, args ...any) *value {
	b.nodes = append(b.nodes, apply(&value{}, op, args...))
	return b.nodes[len(b.nodes)-1].results[0]
}

// byOutput returns the weight with a row for each output.
func (b *builder) byOutput(f *affine) *value {
	if f.inputFirst {
		return b.emit(ref.MatrixTranspose, f.weight)
	}
	return f.weight
}

// half builds the weights of one half of a layer.
// They are in groups, which are sharded on each mesh dim that cuts any of the user's.
type half struct {
	*builder
	dtype  tensor.DType
	mesh   *dist.Mesh
	cuts   []int
	ranks  int
	groups int
}

func (b *builder) half(dtype tensor.DType, weights ...*value) *half {
	h := &half{builder: b, dtype: dtype, ranks: 1}
	for _, w := range weights {
		if w == nil || !w.spec.IsDist() {
			continue
		}
		h.mesh = w.spec.Mesh
		for dim, p := range w.spec.Placements {
			if p.IsShard() && !slices.Contains(h.cuts, dim) {
				h.cuts, h.ranks = append(h.cuts, dim), h.ranks*h.mesh.Shape()[dim]
			}
		}
	}
	return h
}

// matrix returns byOutput. Blocks that the kernels cannot take are dequantised.
func (h *half) matrix(f *affine, takesBlocks bool) *value {
	if f.quantized != nil && (!takesBlocks || h.dtype == tensor.Float64) {
		return h.emit(weight.Dequantize, f.weight, f.quantized.attr("width"), h.dtype.Compute())
	}
	return h.byOutput(f)
}

// first returns a projection from the stream, of the given columns or else of all.
func (h *half) first(f *affine, columns []int) (p fused.Projection[*value]) {
	p.Weight = h.emit(fused.Group, h.matrix(f, true), columns, 0, h.groups, h.mesh, h.cuts)
	if f.bias != nil {
		p.Bias = h.emit(fused.Group, h.emit(ref.Reshape, f.bias, []int{-1}), columns, 0, h.groups, h.mesh, h.cuts)
	}
	return p
}

// last returns the projection back to the stream, from some inputs.
func (h *half) last(f *affine, inputs int) fused.Projection[*value] {
	matrix := h.matrix(f, h.groups == 1 || inputs/h.groups%kernel.BlockWidth == 0)
	return fused.Projection[*value]{
		Weight: h.emit(fused.Group, matrix, []int{}, 1, h.groups, h.mesh, h.cuts), Bias: f.bias,
	}
}

func (h *half) heads(p *projection, count int, shape headShape) fused.Heads[*value] {
	s := p.split
	made := fused.Heads[*value]{Projection: h.first(&p.affine, s.columnsFor(count, shape.width)), Pairs: s.pairs}
	made.IsNormed = p.mixture.norm != nil
	if made.IsNormed {
		made.Norm = normSettings(p.mixture.norm)
	}
	if s.pairs != nil {
		made.Tables = h.emit(fused.RotaryTables, p.mixture.tables, s.first, s.byRow, s.byToken, s.signs,
			shape.batch, shape.tokens, h.dtype.Compute())
	}
	return made
}

func (l *matchedLayer) replacement(root *value) []*node {
	b, at, dtype := &builder{}, &l.attention, root.spec.DType
	whole := fused.Layer[*value]{
		DType: dtype, PreNorm: l.preNorm, First: normSettings(l.first.node), Second: normSettings(l.second.node),
		Attention: at.settings(b, dtype), Activation: activationOf(l.activation),
	}
	h := b.half(dtype, at.query.weight, at.key.weight, at.value.weight, l.output.weight)
	whole.Attention.Copies = fused.KeyCopies(at.shape.heads, at.keyHeads, h.ranks)
	h.groups = at.keyHeads * whole.Attention.Copies
	whole.Query, whole.Key = h.heads(&at.query, at.shape.heads, at.shape), h.heads(&at.key, h.groups, at.shape)
	whole.Value = h.heads(&at.value, h.groups, at.shape).Projection
	whole.Output = h.last(&l.output, at.shape.heads*at.shape.width)

	shape := l.gate.mixture.result.spec.Shape
	hidden := shape[len(shape)-1]
	h = b.half(dtype, l.gate.weight, l.up.weight, l.down.weight)
	switch {
	case h.ranks == 1:
		h.groups = 1
	case l.down.quantized != nil && hidden%kernel.BlockWidth == 0:
		h.groups = hidden / kernel.BlockWidth
	default:
		h.groups = hidden
	}
	whole.Gate = h.first(&l.gate.affine, l.gate.split.columns)
	if l.up.weight != nil {
		whole.Up = h.first(&l.up.affine, l.up.split.columns)
	}
	whole.Down = h.last(&l.down, hidden)
	return append(b.nodes, fusedNode(root, l.input, []layer{{whole, at.cache()}}))
}

func activationOf(n *node) fused.Activation {
	switch {
	case n.op == ref.ReLU:
		return fused.ReLU
	case n.op == ref.SiLU:
		return fused.SiLU
	case n.attr("approximate").Object == "tanh":
		return fused.GELUTanh
	default:
		return fused.GELU
	}
}
