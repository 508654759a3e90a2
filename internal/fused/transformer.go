package fused

import (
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
		d.Expand(func(c *autograd.Call) *autograd.Tensor { return (&transformer{Call: c}).run(c.Payload.(*Stack)) })
	},
}

// transformer is one run of the fused op. Each half of a layer is one kernel
// that ends in a pending sum, one all-reduce, and one pass for the bias, the residual and the next norm.
type transformer struct {
	*autograd.Call
	// steps owns the tensors of the current layer.
	steps *autograd.Scope
}

// operand returns a tensor, converted, or nil.
func (t *transformer) operand(v Operand) *autograd.Tensor {
	if v == 0 {
		return nil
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
	stream = t.steps.MoveLike(stream, t.streamLayout(stream.Spec(), layers))
	var normed *autograd.Tensor
	for i := range layers {
		l := &layers[i]
		if !l.PreNorm {
			attended, _ := t.addAndNorm(stream, t.attend(l, stream, stack.cache(i)), l.OutputBias, &l.First, false)
			stream, _ = t.addAndNorm(attended, t.feedForward(l, attended), l.DownBias, &l.Second, false)
			normed = nil
		} else {
			if normed == nil {
				normed, _ = t.addAndNorm(stream, nil, 0, &l.First, false)
			}
			normed, stream = t.addAndNorm(stream, t.attend(l, normed, stack.cache(i)), l.OutputBias, &l.Second, true)
			if product := t.feedForward(l, normed); i+1 < len(layers) && layers[i+1].PreNorm {
				normed, stream = t.addAndNorm(stream, product, l.DownBias, &layers[i+1].First, true)
			} else {
				stream, normed = t.addAndNorm(stream, product, l.DownBias, nil, false)
			}
		}
		done := t.steps
		t.steps = t.Inner(transformerName)
		stream, normed = t.steps.Alias(stream), t.steps.Alias(normed)
		done.Close()
	}
	return op.Reshape(t.Call, stream, shape)
}

// streamLayout keeps the batch sharded on the mesh dims that cut no weight, and replicates the rest.
func (t *transformer) streamLayout(x *dist.Spec, layers []Layer[Operand]) *dist.Spec {
	if !x.IsDist() {
		return x
	}
	placements := make(dist.Placements, len(x.Placements))
	for dim, p := range x.Placements {
		cuts := func(l Layer[Operand]) bool {
			return t.operand(l.QKV).Spec().Placements[dim].IsShard() || t.operand(l.Up).Spec().Placements[dim].IsShard()
		}
		if p == dist.Shard(0) && !slices.ContainsFunc(layers, cuts) {
			placements[dim] = p
		}
	}
	return x.On(x.Mesh, placements)
}

// byBatchAndHead returns the layout of a tensor whose first two axes are the batch and the heads, or are broadcast to them.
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

func (t *transformer) attend(l *Layer[Operand], x *autograd.Tensor, extend Extend) (product *autograd.Tensor) {
	qkv, at := t.operand(l.QKV), &l.Attention
	mask := func(v Operand) *autograd.Tensor {
		m := t.operand(v)
		if m == nil {
			return nil
		}
		shape := m.Spec().Shape
		m = op.Reshape(t.steps, m, append(slices.Repeat([]int{1}, 4-len(shape)), shape...))
		return t.steps.MoveLike(m, byBatchAndHead(m.Spec(), x.Spec(), qkv.Spec()))
	}
	run := func(keys, values *autograd.Tensor, slots *Slots) []*autograd.Tensor {
		results := t.apply(attentionHalf, x, qkv, t.operand(l.QKVBias), t.operand(l.Output),
			mask(at.Bias), mask(at.Allowed), keys, values, slots.First, slots, at.Scale, at.Causal, at.Fill, at.Blind,
			keys != nil && RunsPrograms(keys.Device()))
		product = results[0]
		return results[1:]
	}
	if extend == nil {
		run(nil, nil, &Slots{})
		return product
	}
	tokens, heads := x.Spec().Shape, qkv.Spec().Shape
	added := dist.DenseSpec(tensor.Float32, tensor.Shape{tokens[0], heads[0], tokens[1], heads[1] / 3})
	sources := []*autograd.Tensor{x, qkv, t.operand(l.QKVBias)}
	extend(t.steps, Addition{Keys: byBatchAndHead(added, x.Spec(), qkv.Spec()), Copies: 1, Sources: sources}, run)
	return product
}

func (t *transformer) feedForward(l *Layer[Operand], x *autograd.Tensor) *autograd.Tensor {
	up, bias := t.operand(l.Up), t.row(l.UpBias)
	if bias != nil {
		bias = t.steps.MoveLike(bias, bias.Spec().On(up.Spec().Mesh, up.Spec().Placements))
	}
	return t.apply(feedForwardHalf, x, up, bias, t.operand(l.Down), l.Activation)[0]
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
