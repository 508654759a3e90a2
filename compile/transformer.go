package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

const fusedName = "fused_multi_transformer"

// layer is one layer of a fused transformer. Its optional values are nil.
type layer struct {
	preNorm       bool
	first, second norm
	attention     attentionSettings
	// These four are packed.
	qkv, output, up, down                 *value
	qkvBias, outputBias, upBias, downBias *value
	activation                            string
}

type norm struct {
	kernel.Norm
	gain, bias *value
}

type attentionSettings struct {
	scale  float64
	causal bool
	// bias is added to the scores, and then fill replaces those that are not allowed.
	bias, allowed *value
	// blind is the weight that a query gives each key if all its scores are -Inf.
	fill, blind float64
	cache       *value
}

func (l *layer) operands() []*value {
	return []*value{
		l.qkv, l.output, l.up, l.down, l.qkvBias, l.outputBias, l.upBias, l.downBias,
		l.first.gain, l.first.bias, l.second.gain, l.second.bias, l.attention.bias, l.attention.allowed,
	}
}

// cacheList carries each layer's cache, or nil, to the fused op. The caller holds them.
type cacheList []*KVCache

func (cacheList) Retain()  {}
func (cacheList) Release() {}

func cacheListOf(a bridge.Arg) (caches cacheList) {
	for _, item := range a.Object.(bridge.List) {
		cache, _ := item.Object.(*KVCache)
		caches = append(caches, cache)
	}
	return caches
}

// fusedNode returns the node that runs the layers on the input. Its op is its own.
func fusedNode(result, input *value, layers []layer) *node {
	var weights, caches bridge.List
	position := map[*value]int{}
	for _, l := range layers {
		for _, v := range l.operands() {
			if v != nil && position[v] == 0 {
				weights, position[v] = append(weights, v.arg()), 1+len(weights)
			}
		}
		caches = append(caches, l.attention.cache.arg())
	}
	n := applyOp(result, &autograd.Op{
		Name:   fusedName,
		Params: []bridge.Param{{Name: "x"}, {Name: "weights", Kind: bridge.KindTensorList}, {Name: "caches", Kind: bridge.KindPayload}},
		Define: func(d *autograd.Def) {
			d.Expand(func(c *autograd.Call) *autograd.Tensor {
				return (&transformer{Call: c, position: position}).run(layers)
			})
		},
	}, input, weights, caches)
	n.layers = layers
	return n
}

// transformer is one run of the fused op. Each half of a layer is one kernel
// that ends in a pending sum, one all-reduce, and one pass for the bias, the residual and the next norm.
type transformer struct {
	*autograd.Call
	position map[*value]int
	// steps owns the tensors of the current layer.
	steps *autograd.Scope
}

// operand returns a value, converted, or nil.
func (t *transformer) operand(v *value) *autograd.Tensor {
	if v == nil {
		return nil
	}
	return t.Tensor(t.position[v])
}

func (t *transformer) apply(op *autograd.Op, args ...any) []*autograd.Tensor {
	return t.steps.Apply(nil, op, bridge.PackAll(args))
}

func (t *transformer) run(layers []layer) *autograd.Tensor {
	shape := t.Tensor(0).Spec().Shape
	t.steps = t.Inner(fusedName)
	defer func() { t.steps.Close() }()
	stream := t.steps.Op("reshape", t.In(0), []int{-1, shape[len(shape)-2], shape[len(shape)-1]})
	stream = t.steps.MoveLike(stream, t.streamLayout(stream.Spec(), layers))
	var normed *autograd.Tensor
	for i, l := range layers {
		if !l.preNorm {
			attended, _ := t.settle(stream, t.attend(&l, stream, t.Payload.(cacheList)[i]), l.outputBias, &l.first, false)
			stream, _ = t.settle(attended, t.feedForward(&l, attended), l.downBias, &l.second, false)
			normed = nil
		} else {
			if normed == nil {
				normed, _ = t.settle(stream, nil, nil, &l.first, false)
			}
			normed, stream = t.settle(stream, t.attend(&l, normed, t.Payload.(cacheList)[i]), l.outputBias, &l.second, true)
			if product := t.feedForward(&l, normed); i+1 < len(layers) && layers[i+1].preNorm {
				normed, stream = t.settle(stream, product, l.downBias, &layers[i+1].first, true)
			} else {
				stream, normed = t.settle(stream, product, l.downBias, nil, false)
			}
		}
		done := t.steps
		t.steps = t.Inner(fusedName)
		stream, normed = t.steps.Alias(stream), t.steps.Alias(normed)
		done.Close()
	}
	return t.Op("reshape", stream, shape)
}

// streamLayout keeps the batch sharded on the mesh dims that cut no weight, and replicates the rest.
func (t *transformer) streamLayout(x *dist.Spec, layers []layer) *dist.Spec {
	if !x.IsDist() {
		return x
	}
	placements := make(dist.Placements, len(x.Placements))
	for dim, p := range x.Placements {
		cuts := func(l layer) bool {
			return t.operand(l.qkv).Spec().Placements[dim].IsShard() || t.operand(l.up).Spec().Placements[dim].IsShard()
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

func (t *transformer) attend(l *layer, x *autograd.Tensor, cache *KVCache) (product *autograd.Tensor) {
	qkv, at := t.operand(l.qkv), &l.attention
	mask := func(v *value) *autograd.Tensor {
		m := t.operand(v)
		if m == nil {
			return nil
		}
		shape := m.Spec().Shape
		m = t.steps.Op("reshape", m, append(slices.Repeat([]int{1}, 4-len(shape)), shape...))
		return t.steps.MoveLike(m, byBatchAndHead(m.Spec(), x.Spec(), qkv.Spec()))
	}
	run := func(keys, values *autograd.Tensor, position int) {
		product = t.apply(attentionHalf, x, qkv, t.operand(l.qkvBias), t.operand(l.output), mask(at.bias), mask(at.allowed),
			keys, values, position, at.scale, at.causal, at.fill, at.blind)[0]
	}
	if cache == nil {
		run(nil, nil, 0)
		return product
	}
	tokens, heads := x.Spec().Shape, qkv.Spec().Shape
	added := dist.DenseSpec(tensor.Float32, tensor.Shape{tokens[0], heads[0], tokens[1], heads[1] / 3})
	cache.extend(t.steps, byBatchAndHead(added, x.Spec(), qkv.Spec()), run)
	return product
}

func (t *transformer) feedForward(l *layer, x *autograd.Tensor) *autograd.Tensor {
	up, bias := t.operand(l.up), t.row(l.upBias)
	if bias != nil {
		bias = t.steps.MoveLike(bias, bias.Spec().On(up.Spec().Mesh, up.Spec().Placements))
	}
	return t.apply(feedForwardHalf, x, up, bias, t.operand(l.down), l.activation)[0]
}

// row returns a bias or a gain as a vector, or nil.
func (t *transformer) row(v *value) *autograd.Tensor {
	row := t.operand(v)
	if row != nil && row.Spec().NDim() != 1 {
		row = t.steps.Op("reshape", row, -1)
	}
	return row
}

// settle returns the norm, if there is one, of stream + product + bias. With keepSum, it also returns that sum.
func (t *transformer) settle(stream, product *autograd.Tensor, bias *value, n *norm, keepSum bool) (result, sum *autograd.Tensor) {
	if product != nil {
		product = t.steps.MoveLike(product, stream.Spec())
	}
	applied := n != nil
	if !applied {
		n = &norm{}
	}
	results := t.apply(addAndNorm, stream, product, t.row(bias), t.row(n.gain), t.row(n.bias), applied, n.Centered, n.Eps, keepSum)
	if keepSum {
		sum = results[1]
	}
	return results[0], sum
}
