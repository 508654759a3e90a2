package compile

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/kvcache"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// affine is a product with a weight, and perhaps a bias.
type affine struct {
	weight, bias *value
	// inputFirst says that the weight is (in, out), where linear has it (out, in).
	inputFirst bool
}

// product matches input times the weight, with a bias only if linear adds it.
func (f *affine) product(input pattern) pattern {
	return provided(either(
		is(ref.Linear, input, weight(&f.weight), optional(weight(&f.bias))),
		setting(&f.inputFirst, true, is(ref.MatMul, input, weight(&f.weight)))),
		"a weight is not a matrix", func() bool { return f.weight.spec != nil && f.weight.spec.NDim() == 2 })
}

// biased matches p plus the bias, which p must not have added yet.
func (f *affine) biased(p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		var bias *value
		sum := commutes(ref.Add, weight(&bias), func(m *match, a bridge.Arg, rest func() bool) bool {
			return p(m, a, func() bool { return f.bias == nil && assume(&f.bias, bias, rest) })
		})
		// A residual is an addition too, and failing inside it would hide the real reason.
		n := producer(a)
		return n != nil && slices.ContainsFunc(n.operands(), func(v *value) bool { return v.constant }) && sum(m, a, rest)
	}
}

func (f *affine) of(input pattern) pattern {
	return either(f.product(input), f.biased(f.product(input)))
}

// plus matches the residual connection around f, however its additions are grouped.
func (f *affine) plus(residual, input pattern) pattern {
	return either(commutes(ref.Add, f.of(input), residual), f.biased(commutes(ref.Add, f.product(input), residual)))
}

func (f *affine) outputs() int {
	if f.inputFirst {
		return f.weight.spec.Shape[1]
	}
	return f.weight.spec.Shape[0]
}

func (f *affine) hasRowBias() bool {
	if f.bias == nil {
		return true
	}
	shape := f.bias.spec.Shape
	return len(shape) > 0 && shape.Size() == f.outputs() && shape[len(shape)-1] == f.outputs()
}

// maskStep is one mask of spelled-out attention: an addend, or a condition and what replaces the scores.
type maskStep struct {
	mask *value
	// inverted says that an addend is subtracted, or that a true condition means masked.
	selects, inverted bool
	fill              float64
}

// projection is the queries, the keys or the values.
type projection struct {
	affine
	split   chain
	columns []int
}

// attention is what the pattern finds between the projections and the merge of the heads.
type attention struct {
	query, key, value projection
	merge             chain
	shape             headShape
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
	heads := func(p *projection, factor *float64) pattern { return rearranged(&p.split, factor, p.of(input)) }
	query, key, value := heads(&at.query, &at.factor), heads(&at.key, &at.factor), heads(&at.value, nil)
	scores := at.masked(scaledBy(&at.factor, isNode(&at.products, ref.MatMul, query, key)), 3)
	weights := provided(isNode(&at.softmax, ref.Softmax, scores), "softmax is not over the keys",
		func() bool { return alongLastAxis(at.softmax) })
	return rearranged(&at.merge, nil, either(
		is(ref.MatMul, weights, value),
		provided(isNode(&at.call, ref.ScaledDotProductAttention, query, key, value), "attention has dropout",
			func() bool { return at.call.effects()&autograd.Draws == 0 }),
		// Keys go into the cache as they are, so they must not be scaled.
		isNode(&at.call, kvcache.Attention, query, heads(&at.key, nil), value)))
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
func (at *attention) problem(input tensor.Shape, known rearrangements) string {
	queries := at.query.split.result.spec.Shape
	if len(queries) < 2 || len(input) < 2 || queries.Size() == 0 || queries[len(queries)-2] != input[len(input)-2] {
		return "the queries are not a matrix of tokens for each head"
	}
	lead, h := queries[:len(queries)-2], &at.shape
	h.batch, h.tokens, h.width = input[:len(input)-2].Size(), queries[len(queries)-2], queries[len(queries)-1]
	h.heads = lead.Size() / h.batch
	for _, p := range []*projection{&at.query, &at.key, &at.value} {
		want, transposed := slices.Clone(queries), p == &at.key && at.call == nil
		if transposed {
			slices.Reverse(want[len(lead):])
		}
		if !p.split.result.spec.Shape.Equal(want) || !p.hasRowBias() || h.size() != queries.Size() {
			return "the queries, keys and values differ in shape"
		}
		if p.columns = known.headColumns(p.split, *h, transposed); p.columns == nil {
			return "the split into heads mixes tokens"
		}
	}
	if !known.joinsHeads(at.merge, *h) {
		return "the heads are not merged side by side"
	}
	return at.maskProblem(lead)
}

func (at *attention) maskProblem(lead tensor.Shape) string {
	h := at.shape
	standard := lead.Equal(tensor.Shape{h.batch, h.heads}) || h.batch == 1 && lead.Equal(tensor.Shape{h.heads})
	if at.call != nil && at.call.op != kvcache.Attention {
		if mask := origin(at.call.attr("attn_mask")); mask != nil {
			at.masks = []maskStep{{mask: mask, selects: mask.spec.DType == tensor.Bool, fill: math.Inf(-1)}}
		}
	} else if at.call != nil && !at.call.attr("mask").IsNone() {
		return "the cache is given a mask"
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

// settings returns how the fused kernel attends, and the nodes that combine the masks for it.
func (at *attention) settings() (s fused.Attention[*value], nodes []*node) {
	s = fused.Attention[*value]{Scale: at.factor, Fill: math.Inf(-1), Blind: math.NaN()}
	if call := at.call; call != nil {
		s.Blind, s.Causal = 0, call.op == kvcache.Attention || call.attr("is_causal").Scalar.Bits() != 0
		if scale := call.attr("scale"); scale.IsNone() {
			s.Scale /= math.Sqrt(float64(at.shape.width))
		} else {
			s.Scale *= scale.Scalar.Float()
		}
	}
	emit := func(op *autograd.Op, args ...any) *value {
		nodes = append(nodes, apply(&value{}, op, args...))
		return nodes[len(nodes)-1].results[0]
	}
	for _, step := range slices.Backward(at.masks) {
		combined, invert, join, mask := &s.Bias, ref.Negative, ref.Add, step.mask
		if step.selects {
			combined, invert, join, s.Fill = &s.Allowed, ref.LogicalNot, ref.LogicalAnd, step.fill
		} else if mask.spec.DType != tensor.Float32 {
			mask = emit(ref.AsType, mask, tensor.Float32)
		}
		if step.inverted {
			mask = emit(invert, mask)
		}
		if *combined != nil {
			mask = emit(join, *combined, mask)
		}
		*combined = mask
	}
	return s, nodes
}
