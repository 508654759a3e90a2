package fused

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/tensor"
)

const transformerName = "fused_multi_transformer"

// Transformer runs a Stack of layers on x.
var Transformer = &autograd.Op{
	Name: transformerName,
	Params: []bridge.Param{
		required("x"), attribute("weights", bridge.KindTensorList), attribute("stack", bridge.KindPayload),
	},
	Effects: func(argument func(string) bridge.Arg) autograd.Effects {
		// In a program, a stack with caches is not made until it runs.
		if stack, made := argument("stack").Object.(*Stack); made && stack.Caches == nil {
			return 0
		}
		return autograd.WritesState | autograd.MayRaise
	},
	Define: func(d *autograd.Def) {
		d.Expand(func(c *autograd.Call) *autograd.Tensor {
			return (&transformer{Call: c, isReal: map[Operand][]bool{}}).run(c.Payload.(*Stack))
		})
	},
}

// transformer is one run of the fused op. Each half of a layer is one kernel
// that ends in a pending sum, one all-reduce, and one pass for the bias, the residual and the next norm.
type transformer struct {
	*autograd.Call
	// steps owns the tensors of the current layer.
	steps *autograd.Scope
	// isReal has each padding mask that has been read.
	isReal map[Operand][]bool
	// standIns replace operands while a layer is repeated.
	standIns map[Operand]*autograd.Tensor
}

// operand returns a tensor, converted, or nil.
func (t *transformer) operand(v Operand) *autograd.Tensor {
	if v == 0 {
		return nil
	}
	if t.standIns != nil {
		return t.standIns[v]
	}
	return t.Tensor(int(v))
}

func (t *transformer) apply(kernel *autograd.Op, args ...any) []*autograd.Tensor {
	return t.steps.Apply(nil, kernel, bridge.PackAll(args))
}

func (t *transformer) run(stack *Stack) *autograd.Tensor {
	layers, shape := stack.Layers, t.Tensor(0).Spec().Shape
	t.steps = t.Inner(transformerName)
	defer func() { t.steps.Close() }()
	stream := op.Reshape(t.steps, t.Tensor(0), []int{-1, shape[len(shape)-2], shape[len(shape)-1]})
	stream = t.inDType(t.steps.MoveLike(stream, t.streamLayout(stream.Spec(), layers)), layers[0].DType.Compute())
	state := hidden{stream: stream}
	for i := range layers {
		if l := &layers[i]; l.PreNorm && state.normed == nil {
			state.normed, _ = t.addAndNorm(state.stream, nil, 0, &l.First, false)
		}
		state = t.layerWithCache(stack, i, state)
		done := t.steps
		t.steps = t.Inner(transformerName)
		state = hidden{t.steps.Alias(state.stream), t.steps.Alias(state.normed)}
		done.Close()
	}
	return op.Reshape(t.Call, t.inDType(state.stream, layers[0].DType), shape)
}

// hidden is what passes from layer to layer. Before a layer that starts with a norm, normed has the result of that.
type hidden struct{ stream, normed *autograd.Tensor }

// cached is a layer's view of its cache. Without one, it has no buffers.
type cached struct {
	keys, values *autograd.Tensor
	step         *Step
}

// layer returns the next state, and on a device that RunsPrograms, the new buffers of any cache.
func (t *transformer) layer(layers []Layer[Operand], in hidden, cache cached) (out hidden, buffers []*autograd.Tensor) {
	l := &layers[0]
	results := t.attend(l, cmp.Or(in.normed, in.stream), cache)
	if !l.PreNorm {
		attended, _ := t.addAndNorm(in.stream, results[0], l.Output.Bias, &l.First, false)
		out.stream, _ = t.addAndNorm(attended, t.feedForward(l, attended), l.Down.Bias, &l.Second, false)
		return out, results[1:]
	}
	normed, stream := t.addAndNorm(in.stream, results[0], l.Output.Bias, &l.Second, true)
	product := t.feedForward(l, normed)
	if len(layers) > 1 && layers[1].PreNorm {
		out.normed, out.stream = t.addAndNorm(stream, product, l.Down.Bias, &layers[1].First, true)
	} else {
		out.stream, _ = t.addAndNorm(stream, product, l.Down.Bias, nil, false)
	}
	return out, results[1:]
}

func (t *transformer) layerWithCache(stack *Stack, i int, in hidden) (out hidden) {
	l, x := &stack.Layers[i], cmp.Or(in.normed, in.stream)
	if stack.cache(i) == nil {
		out, _ = t.layer(stack.Layers[i:], in, cached{step: &Step{Slots: &Slots{}, layer: l}})
		return out
	}
	at, weight, tokens := &l.Attention, t.operand(l.Key.Weight).Spec(), x.Spec().Shape
	added := dist.DenseSpec(l.DType, tensor.Shape{tokens[0], weight.Shape[0], tokens[1], weight.Shape[1]})
	stack.cache(i)(t.steps, Addition{
		Keys: byBatchAndHead(added, x.Spec(), weight), Copies: at.Copies,
		Window: at.Window, Real: t.realTokens(at.Padding),
		Sources: []*autograd.Tensor{x, t.operand(l.Key.Weight), t.operand(l.Value.Weight)},
	}, func(keys, values *autograd.Tensor, slots *Slots) (buffers []*autograd.Tensor) {
		if cache := (cached{keys, values, &Step{Slots: slots, layer: l}}); slots.Each == nil &&
			RunsPrograms(keys.Device()) {
			out, buffers = t.repeatLayer(stack, i, in, cache)
		} else {
			out, buffers = t.layer(stack.Layers[i:], in, cache)
		}
		return buffers
	})
	return out
}

func (t *transformer) inDType(x *autograd.Tensor, dtype tensor.DType) *autograd.Tensor {
	if x.Spec().DType == dtype {
		return x
	}
	return op.AsType(t.steps, x, dtype)
}

// streamLayout keeps the batch sharded on the mesh dims that cut no weight, and replicates the rest.
func (t *transformer) streamLayout(x *dist.Spec, layers []Layer[Operand]) *dist.Spec {
	if !x.IsDist() {
		return x
	}
	placements := make(dist.Placements, len(x.Placements))
	for dim, p := range x.Placements {
		cuts := func(l Layer[Operand]) bool {
			return t.operand(l.Query.Weight).Spec().Placements[dim].IsShard() ||
				t.operand(l.Gate.Weight).Spec().Placements[dim].IsShard()
		}
		if p == dist.Shard(0) && !slices.ContainsFunc(layers, cuts) {
			placements[dim] = p
		}
	}
	return x.On(x.Mesh, placements)
}

// byBatchAndHead returns the layout of a tensor whose first two axes are the batch and the groups,
// or are broadcast to them.
func byBatchAndHead(spec, stream, weight *dist.Spec) *dist.Spec {
	if !stream.IsDist() {
		return spec
	}
	placements := make(dist.Placements, len(stream.Placements))
	for dim := range placements {
		if stream.Placements[dim].IsShard() && spec.Shape[0] == stream.Shape[0] {
			placements[dim] = dist.Shard(0)
		} else if weight.Placements[dim].IsShard() && spec.Shape[1] == weight.Shape[0] {
			placements[dim] = dist.Shard(1)
		}
	}
	return spec.On(stream.Mesh, placements)
}

// attend returns the product, and then any new buffers of the cache.
func (t *transformer) attend(l *Layer[Operand], x *autograd.Tensor, cache cached) []*autograd.Tensor {
	at, weight := &l.Attention, t.operand(l.Key.Weight).Spec()
	groups := weight.Shape[0]
	mask := func(v Operand) *autograd.Tensor {
		m := t.operand(v)
		if m == nil {
			return nil
		}
		shape := append(slices.Repeat([]int{1}, 4-m.Spec().NDim()), m.Spec().Shape...)
		cut := min(groups, shape[1])
		m = op.Reshape(t.steps, m, []int{shape[0], cut, shape[1] / cut, shape[2], shape[3]})
		return t.steps.MoveLike(m, byBatchAndHead(m.Spec(), x.Spec(), weight))
	}
	tables := func(v Operand) *autograd.Tensor {
		m := t.operand(v)
		if m == nil || !m.Spec().IsDist() {
			return m
		}
		return t.steps.MoveLike(m, byBatchAndHead(m.Spec(), x.Spec(), weight.ReplicatedOn(weight.Mesh)))
	}
	args := []any{x}
	for _, h := range []*Heads[Operand]{&l.Query, &l.Key} {
		args = append(args, t.operand(h.Weight), t.operand(h.Bias),
			t.row(h.Norm.Gain), t.row(h.Norm.Bias), tables(h.Tables))
	}
	args = append(args, t.operand(l.Value.Weight), t.operand(l.Value.Bias),
		t.operand(l.Output.Weight), mask(at.Bias), mask(at.Allowed))
	returnsBuffers := cache.keys != nil && RunsPrograms(cache.keys.Device())
	return t.apply(attentionHalf,
		append(args, cache.keys, cache.values, cache.step.First, cache.step, returnsBuffers)...)
}

func (t *transformer) realTokens(mask Operand) []bool {
	if mask != 0 && t.isReal[mask] == nil {
		t.isReal[mask] = ReadMask(t.steps, t.operand(mask))
	}
	return t.isReal[mask]
}

func (t *transformer) feedForward(l *Layer[Operand], x *autograd.Tensor) *autograd.Tensor {
	return t.apply(feedForwardHalf, x, t.operand(l.Gate.Weight), t.operand(l.Gate.Bias), t.operand(l.Up.Weight),
		t.operand(l.Up.Bias), t.operand(l.Down.Weight), l.Activation, l.DType)[0]
}

// row returns a bias or a gain as a vector, or nil.
func (t *transformer) row(v Operand) *autograd.Tensor {
	row := t.operand(v)
	if row != nil && row.Spec().NDim() != 1 {
		row = op.Reshape(t.steps, row, []int{-1})
	}
	return row
}

// addAndNorm returns the norm, if there is one, of stream + product + bias. With keepSum, it also returns that sum.
func (t *transformer) addAndNorm(
	stream, product *autograd.Tensor, bias Operand, n *Norm[Operand], keepSum bool,
) (result, sum *autograd.Tensor) {
	if product != nil {
		product = t.steps.MoveLike(product, stream.Spec())
	}
	applied := n != nil
	if !applied {
		n = &Norm[Operand]{}
	}
	results := t.apply(addAndNorm, stream, product, t.row(bias), t.row(n.Gain), t.row(n.Bias),
		applied, n.Centered, n.Eps, keepSum)
	if keepSum {
		sum = results[1]
	}
	return results[0], sum
}
