package compile

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/kvcache"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// maskStep is one mask of spelled-out attention: an addend, or a condition and what replaces the scores.
type maskStep struct {
	mask *value
	// inverted says that an addend is subtracted, or that a true condition means masked.
	selects, inverted bool
	fill              float64
}

// projection is the queries, the keys, the values, or one half of a gated pair.
type projection struct {
	affine
	mixture mixture
	split   *split
}

// of matches what is made from the projection of the input.
func (p *projection) of(input pattern) pattern {
	return mixtureOf(&p.mixture, true, p.affine.of(input))
}

// attention is what the pattern finds between the projections and the merge of the heads.
type attention struct {
	query, key, value projection
	merge             mixture
	shape             headShape
	// keyHeads counts those that are given to a cache, or else those that differ.
	keyHeads int
	// factor multiplies the scores. call is the op that attends, if it is one op.
	factor   float64
	call     *node
	products *node
	softmax  *node
	// masks are listed last first.
	masks []maskStep
}

// of matches the merged heads of attention over the input.
func (at *attention) of(input pattern) pattern {
	at.factor = 1
	query, key, value := at.query.of(input), at.key.of(input), at.value.of(input)
	product := cast(scaledBy(&at.factor, cast(isNode(&at.products, ref.MatMul, query, key))))
	weights := provided(isNode(&at.softmax, ref.Softmax, cast(at.masked(product, 3))), "softmax is not over the keys",
		func() bool { return alongLastAxis(at.softmax) })
	return rearranged(&at.merge, either(
		is(ref.MatMul, cast(weights), value),
		provided(isNode(&at.call, ref.ScaledDotProductAttention, query, key, value), "attention has dropout",
			func() bool { return at.call.effects()&autograd.Draws == 0 }),
		isNode(&at.call, kvcache.Attention, query, key, value)))
}

// masked matches p under some masks.
func (at *attention) masked(p pattern, most int) pattern {
	if most == 0 {
		return p
	}
	var step maskStep
	inner, mask, fill := at.masked(p, most-1), bind(&step.mask), number(&step.fill)
	anyMask := either(
		commutes(ref.Add, inner, mask),
		setting(&step.inverted, true, is(ref.Subtract, inner, mask)),
		setting(&step.selects, true, either(
			is(ref.Where, mask, inner, fill),
			setting(&step.inverted, true, is(ref.Where, mask, fill, inner)))))
	return either(p, func(m *match, a bridge.Arg, rest func() bool) bool {
		return anyMask(m, a, func() bool { return assume(&at.masks, append([]maskStep{step}, at.masks...), rest) })
	})
}

// problem works out the heads, given the layer's input, and says why they cannot be fused, if so.
func (at *attention) problem(input tensor.Shape, known splits) string {
	queries := at.query.mixture.result.spec.Shape
	if len(queries) < 2 || len(input) < 2 || queries.Size() == 0 || queries[len(queries)-2] != input[len(input)-2] {
		return "the queries are not a matrix of tokens for each head"
	}
	lead, h := queries[:len(queries)-2], &at.shape
	h.batch, h.tokens, h.width = input[:len(input)-2].Size(), queries[len(queries)-2], queries[len(queries)-1]
	h.heads, at.keyHeads = lead.Size()/h.batch, 0
	for _, p := range []*projection{&at.query, &at.key, &at.value} {
		own, shape := *h, slices.Clone(p.mixture.result.spec.Shape)
		own.transposed = p == &at.key && at.call == nil
		if own.transposed && len(shape) == len(queries) {
			slices.Reverse(shape[len(lead):])
		}
		own.heads = shape.Size() / (h.batch * h.tokens * h.width)
		if !servesInOrder(shape, queries) || !p.hasRowBias() || own.heads == 0 {
			return "the queries, keys and values differ in shape"
		}
		p.split = known.of(&p.mixture, own)
		if p.split == nil || h.heads%own.heads != 0 {
			return "the split into heads mixes tokens, or treats heads differently"
		}
		if at.cache() == nil {
			own.heads /= p.split.repeats(h.width)
		}
		if p != &at.query && at.keyHeads != 0 && at.keyHeads != own.heads {
			at.keyHeads = h.heads
		} else if p != &at.query {
			at.keyHeads = own.heads
		}
	}
	if !at.value.split.isPlain(&at.value.mixture) {
		return "the values are scaled, normalised or rotated"
	}
	if at.cache() != nil && at.key.split.factor != 1 {
		return "the keys are scaled before they go into the cache"
	}
	if !known.joinsHeads(&at.merge, *h) {
		return "the heads are not merged side by side"
	}
	return at.maskProblem(lead)
}

// cutsSequence reports whether the user has sharded the tokens of a call that would keep them so. Ops also spread
// a sharded batch of one row along its tokens, which does not count.
func (at *attention) cutsSequence(inputs []*value) bool {
	if at.call == nil || at.cache() != nil {
		return false
	}
	result := at.call.results[0].spec
	for dim, p := range result.Placements {
		cutsOneRow := func(v *value) bool {
			return v.spec != nil && v.spec.Mesh.Equal(result.Mesh) &&
				v.spec.Placements[dim] == dist.Shard(0) && v.spec.Shape[0] == 1
		}
		if p == dist.Shard(result.NDim()-2) && result.Mesh.Shape()[dim] > 1 &&
			!slices.ContainsFunc(inputs, cutsOneRow) {
			return true
		}
	}
	return false
}

// servesInOrder reports whether each matrix of keys serves some neighbouring matrices of queries.
func servesInOrder(keys, queries tensor.Shape) bool {
	last := len(queries) - 2
	if len(keys) != len(queries) || !keys[last:].Equal(queries[last:]) {
		return false
	}
	for axis := range last {
		if keys[axis] != queries[axis] {
			return keys[axis] > 0 && queries[axis]%keys[axis] == 0 && keys[axis+1:last].Size() == 1
		}
	}
	return true
}

func (at *attention) maskProblem(lead tensor.Shape) string {
	h := at.shape
	standard := lead.Equal(tensor.Shape{h.batch, h.heads}) || h.batch == 1 && lead.Equal(tensor.Shape{h.heads})
	if at.call != nil && at.call.op != kvcache.Attention {
		if mask := origin(at.call.attr("attn_mask")); mask != nil {
			at.masks = []maskStep{{mask: mask, selects: mask.spec.DType == tensor.Bool, fill: math.Inf(-1)}}
		}
	} else if at.call != nil && !lead.Equal(tensor.Shape{h.batch, h.heads}) {
		return "the cache is not laid out by batch and head"
	} else if at.call == nil && !at.softmax.results[0].spec.Shape.Equal(at.products.results[0].spec.Shape) {
		return "a mask has more axes than the scores"
	}
	var selected *maskStep
	for i := range slices.Backward(at.masks) {
		switch step := &at.masks[i]; {
		case !standard && step.mask.spec.NDim() > 2:
			return "a mask is not laid out by batch and head"
		case selected != nil && (step.selects && step.fill != selected.fill ||
			!step.selects && !math.IsInf(selected.fill, -1)):
			return "its masks cannot be combined"
		case step.selects:
			selected = step
		}
	}
	return ""
}

// cache returns the one that the keys and values go into, or nil.
func (at *attention) cache() *value {
	if at.call == nil || at.call.op != kvcache.Attention {
		return nil
	}
	return valueOf(at.call.attr("cache"))
}

// settings returns how the fused kernel attends. It emits the nodes that combine the masks for it.
func (at *attention) settings(b *builder, dtype tensor.DType) fused.Attention[*value] {
	s := fused.Attention[*value]{
		Scale: at.factor * at.query.split.factor * at.key.split.factor, Fill: math.Inf(-1), Blind: math.NaN(),
	}
	if at.cache() != nil {
		s.Padding = valueOf(at.call.attr("mask"))
		if !at.call.attr("window").IsNone() {
			s.Window = at.call.attr("window").Scalar.Int()
		}
	}
	if call := at.call; call != nil {
		s.Blind, s.Causal = 0, call.op == kvcache.Attention || call.attr("is_causal").Scalar.Bits() != 0
		if scale := call.attr("scale"); scale.IsNone() {
			s.Scale /= math.Sqrt(float64(at.shape.width))
		} else {
			s.Scale *= scale.Scalar.Float()
		}
	}
	for _, step := range slices.Backward(at.masks) {
		combined, invert, join, mask := &s.Bias, ref.Negative, ref.Add, step.mask
		if step.selects {
			combined, invert, join, s.Fill = &s.Allowed, ref.LogicalNot, ref.LogicalAnd, step.fill
		} else if mask.spec.DType != dtype.Compute() {
			mask = b.emit(ref.AsType, mask, dtype.Compute())
		}
		if step.inverted {
			mask = b.emit(invert, mask)
		}
		if *combined != nil {
			mask = b.emit(join, *combined, mask)
		}
		*combined = mask
	}
	return s
}
