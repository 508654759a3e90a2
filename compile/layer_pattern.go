package compile

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// matchedNorm is a layer norm or a root-mean-square norm over the last axis.
type matchedNorm struct{ node *node }

// of matches the norm of the input. Each time that it is used in a pattern, it must be the same op.
func (n *matchedNorm) of(input pattern) pattern {
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		if n.node != nil {
			return (producer(a) == n.node || m.fail("two operands that should be one tensor are not")) && rest()
		}
		return provided(either(isNode(&n.node, ref.LayerNorm, input), isNode(&n.node, ref.RMSNorm, input)),
			"a norm covers more than the last axis",
			func() bool { return len(n.node.attr("normalized_shape").Ints()) == 1 })(m, a, rest)
	}
}

func (n *matchedNorm) settings() fused.Norm[*value] {
	found := fused.Norm[*value]{Gain: origin(n.node.attr("weight"))}
	found.Norm = kernel.Norm{Centered: n.node.op == ref.LayerNorm, Eps: 0x1p-23}
	if eps := n.node.attr("eps"); !eps.IsNone() {
		found.Eps = eps.Scalar.Float()
	}
	if found.Centered {
		found.Bias = origin(n.node.attr("bias"))
	}
	return found
}

// once matches p the first time, and after that only the same tensor.
func once(p pattern) pattern {
	var seen *value
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		if seen != nil {
			return bind(&seen)(m, a, rest)
		}
		return bind(&seen)(m, a, func() bool { return p(m, a, rest) })
	}
}

// matchedLayer is what the pattern of one transformer layer binds.
type matchedLayer struct {
	input            *value
	preNorm          bool
	first, second    matchedNorm
	attention        attention
	output, up, down affine
	activation       *node
}

func (l *matchedLayer) pattern() pattern {
	x := bind(&l.input)
	feedForward := func(residual, input pattern) pattern {
		return l.down.plus(residual, either(
			isNode(&l.activation, ref.ReLU, l.up.of(input)),
			isNode(&l.activation, ref.GELU, l.up.of(input))))
	}
	attended := once(l.output.plus(x, l.attention.of(l.first.of(x))))
	normed := l.first.of(l.output.plus(x, l.attention.of(x)))
	return either(
		setting(&l.preNorm, true, feedForward(attended, l.second.of(attended))),
		l.second.of(feedForward(normed, normed)))
}

// problem says why a layer of the right form cannot be fused, if so.
func (l *matchedLayer) problem(root *value, m *match, known rearrangements) string {
	shape := l.input.spec.Shape
	for _, n := range m.covered {
		if n.results[0].spec.DType != tensor.Float32 || l.input.spec.DType != tensor.Float32 {
			return "only float32 layers are fused"
		}
		if n.op == ref.Add && n.results[0].spec.NDim() > max(len(shape), l.attention.query.split.result.spec.NDim()) {
			return "an addition broadcasts its operands"
		}
	}
	at := &l.attention
	weights := []*value{at.query.weight, at.key.weight, at.value.weight, l.output.weight, l.up.weight, l.down.weight}
	if !areOn(root.device, append(weights, l.input)...) {
		return "its input and its weights are not on one device"
	}
	if !root.spec.Shape.Equal(shape) || shape.Size() == 0 || l.up.outputs() == 0 {
		return "the layer changes the shape of its input"
	}
	width := shape[len(shape)-1]
	if l.output.outputs() != width || l.down.outputs() != width ||
		!l.output.hasRowBias() || !l.up.hasRowBias() || !l.down.hasRowBias() {
		return "a projection or a bias is broadcast"
	}
	if merged := l.attention.merge.result.spec.Shape; !merged[:len(merged)-1].Equal(shape[:len(shape)-1]) {
		return "the merged heads do not have the input's tokens"
	}
	return l.attention.problem(shape, known)
}

// transformerLayer replaces one layer, pre-norm or post-norm, with a fused transformer of one layer.
func transformerLayer(known rearrangements) rule {
	return func(root *value) (pattern, func() []*node) {
		l := &matchedLayer{}
		return func(m *match, a bridge.Arg, rest func() bool) bool {
			if last := root.node.op; last != ref.Add && last != ref.LayerNorm && last != ref.RMSNorm {
				return false
			}
			return l.pattern()(m, a, func() bool {
				if problem := l.problem(root, m, known); problem != "" {
					return m.refuse("%s", problem)
				}
				return rest()
			})
		}, func() []*node { return l.replacement(root) }
	}
}

func (l *matchedLayer) replacement(root *value) []*node {
	at := &l.attention
	settings, nodes := at.settings()
	emit := func(n *node) *value {
		nodes = append(nodes, n)
		return n.results[0]
	}
	heads, units := []int{at.shape.heads, at.shape.width}, []int{l.up.outputs(), 1}
	attentionCut := cutOf(at.query.weight, at.key.weight, at.value.weight, l.output.weight)
	feedForwardCut := cutOf(l.up.weight, l.down.weight)
	var weights, biases bridge.List
	for _, p := range []*projection{&at.query, &at.key, &at.value} {
		weights = append(weights, emit(attentionCut.group(p.weight, p.inputFirst, p.columns, heads)).arg())
		bias := p.bias
		if bias == nil {
			bias = emit(apply(&value{}, fused.ZeroBias, p.weight, p.outputs()))
		}
		column := emit(apply(&value{}, ref.Reshape, bias, []int{-1, 1}))
		biases = append(biases, emit(attentionCut.group(column, false, p.columns, heads)).arg())
	}
	pack := func(grouped *value, summed bool) *value {
		return emit(apply(&value{}, fused.PackWeight, grouped, summed))
	}
	whole := fused.Layer[*value]{
		PreNorm: l.preNorm, First: l.first.settings(), Second: l.second.settings(), Attention: settings,
		QKV:     pack(emit(apply(&value{}, ref.Concat, weights, 1)), false),
		QKVBias: emit(apply(&value{}, ref.Concat, biases, 1)),
		Output:  pack(emit(attentionCut.group(l.output.weight, !l.output.inputFirst, nil, heads)), true),
		Up:      pack(emit(feedForwardCut.group(l.up.weight, l.up.inputFirst, nil, units)), false),
		Down:    pack(emit(feedForwardCut.group(l.down.weight, !l.down.inputFirst, nil, units)), true),

		OutputBias: l.output.bias, UpBias: l.up.bias, DownBias: l.down.bias, Activation: activationOf(l.activation),
	}
	return append(nodes, fusedNode(root, l.input, []layer{{whole, at.cache()}}))
}

func activationOf(n *node) fused.Activation {
	switch {
	case n.op == ref.ReLU:
		return fused.ReLU
	case n.attr("approximate").Object == "tanh":
		return fused.GELUTanh
	default:
		return fused.GELU
	}
}
