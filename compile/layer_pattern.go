package compile

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// matchedNorm is a layer norm or a root-mean-square norm over the last axis.
type matchedNorm struct {
	node   *node
	result *value
}

// of matches the norm of the input. Each time that it is used in a pattern, it must be the same tensor.
func (n *matchedNorm) of(input pattern) pattern {
	norm := provided(cast(either(isNode(&n.node, ref.LayerNorm, cast(input)), isNode(&n.node, ref.RMSNorm, cast(input)))),
		"a norm covers more than the last axis",
		func() bool { return len(n.node.attr("normalized_shape").Ints()) == 1 })
	return onceAs(&n.result, norm)
}

func normSettings(n *node) fused.Norm[*value] {
	found := fused.Norm[*value]{Gain: origin(n.attr("weight"))}
	found.Norm = kernel.Norm{Centered: n.op == ref.LayerNorm, Eps: 0x1p-23}
	if n.results[0].spec.DType == tensor.Float64 {
		found.Eps = 0x1p-52
	}
	if eps := n.attr("eps"); !eps.IsNone() {
		found.Eps = eps.Scalar.Float()
	}
	if found.Centered {
		found.Bias = origin(n.attr("bias"))
	}
	return found
}

// onceAs matches p the first time, and after that only the same tensor.
func onceAs(seen **value, p pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		if *seen != nil {
			return bind(seen)(m, a, rest)
		}
		return bind(seen)(m, a, func() bool { return p(m, a, rest) })
	}
}

// matchedLayer is what the pattern of one transformer layer binds. Only a gated one has up.
type matchedLayer struct {
	input         *value
	preNorm       bool
	first, second matchedNorm
	attention     attention
	output, down  affine
	gate, up      projection
	activation    *node
}

func (l *matchedLayer) pattern() pattern {
	x := bind(&l.input)
	feedForward := func(residual, input pattern) pattern {
		gate := l.gate.of(input)
		activated := cast(either(
			isNode(&l.activation, ref.ReLU, gate), isNode(&l.activation, ref.GELU, gate),
			isNode(&l.activation, ref.SiLU, gate)))
		return l.down.plus(residual, either(activated, cast(commutes(ref.Multiply, activated, l.up.of(input)))))
	}
	attended := onceAs(new(*value), l.output.plus(x, l.attention.of(l.first.of(x))))
	normed := l.first.of(l.output.plus(x, l.attention.of(x)))
	return either(
		setting(&l.preNorm, true, feedForward(attended, l.second.of(attended))),
		l.second.of(feedForward(normed, normed)))
}

func (l *matchedLayer) halves() []*projection {
	if l.up.weight == nil {
		return []*projection{&l.gate}
	}
	return []*projection{&l.gate, &l.up}
}

// problem says why a layer of the right form cannot be fused, if so.
func (l *matchedLayer) problem(root *value, m *match, known splits) string {
	shape, at := l.input.spec.Shape, &l.attention
	if !m.computesIn(root.spec.DType) || l.input.spec.DType != root.spec.DType ||
		at.cache() != nil && at.call.results[0].spec.DType != root.spec.DType {
		return "the dtype changes within the layer"
	}
	for _, n := range m.covered {
		isMixed := slices.Contains(at.query.mixture.nodes, n) || slices.Contains(at.key.mixture.nodes, n)
		if n.op == ref.Add && !isMixed &&
			n.results[0].spec.NDim() > max(len(shape), at.query.mixture.result.spec.NDim()) {
			return "an addition broadcasts its operands"
		}
	}
	tensors := []*value{l.input, at.query.weight, at.key.weight, at.value.weight, l.output.weight, l.down.weight}
	for _, half := range l.halves() {
		tensors = append(tensors, half.weight)
	}
	if !areOn(root.device, tensors...) {
		return "its input and its weights are not on one device"
	}
	if !root.spec.Shape.Equal(shape) || shape.Size() == 0 || l.gate.mixture.result.spec.Shape.Size() == 0 {
		return "the layer changes the shape of its input"
	}
	width := shape[len(shape)-1]
	if l.output.outputs() != width || l.down.outputs() != width || !l.output.hasRowBias() || !l.down.hasRowBias() {
		return "a projection or a bias is broadcast"
	}
	if merged := at.merge.result.spec.Shape; len(merged) == 0 || !merged[:len(merged)-1].Equal(shape[:len(shape)-1]) {
		return "the merged heads do not have the input's tokens"
	}
	return cmp.Or(l.feedForwardProblem(known), at.problem(shape, known))
}

// feedForwardProblem finds the columns of each half, which may come from one projection.
func (l *matchedLayer) feedForwardProblem(known splits) string {
	tokens, hidden := l.input.spec.Shape[:l.input.spec.NDim()-1], l.gate.mixture.result.spec.Shape
	for _, half := range l.halves() {
		x := &half.mixture
		if !half.hasRowBias() || !x.result.spec.Shape.Equal(hidden) || !hidden[:len(hidden)-1].Equal(tokens) {
			return "a projection or a bias is broadcast"
		}
		half.split = &split{factor: 1}
		if len(x.nodes) > 0 {
			half.split = known.of(x, headShape{batch: 1, heads: 1, tokens: tokens.Size(), width: hidden[len(hidden)-1]})
		}
		if half.split == nil || !half.split.isPlain(x) {
			return "the hidden units are not columns of a projection"
		}
	}
	return ""
}

// transformerLayer replaces one layer, pre-norm or post-norm, with a fused transformer of one layer.
func transformerLayer(known splits, inputs []*value) rule {
	return func(root *value) (pattern, func() []*node) {
		l := &matchedLayer{}
		return func(m *match, a bridge.Arg, rest func() bool) bool {
			if last := root.node; last.op != ref.Add && !last.isNorm() {
				return false
			}
			return l.pattern()(m, a, func() bool {
				if problem := l.problem(root, m, known); problem != "" {
					return m.refuse("%s", problem)
				}
				if l.attention.cutsSequence(inputs) {
					return m.refuse("the sequence is sharded, and a fused layer would gather it")
				}
				return rest()
			})
		}, func() []*node { return l.replacement(root) }
	}
}
