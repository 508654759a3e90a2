package models

import (
	"fmt"
	"math"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/internal/modelconfig"
	"github.com/meshcast/meshcast/internal/weight"
	"github.com/meshcast/meshcast/tokenizer"
)

// network is a transformer's settings, and its weights under the names that the Python models give them.
type network struct {
	modelconfig.Settings
	dtype     mc.DType
	weights   map[string]*mc.Tensor
	tokenizer *tokenizer.Tokenizer
}

func isQuantized(w *mc.Tensor) bool { return w.DType() == mc.Uint8 }

func (n *network) linear(layer string, x *mc.Tensor) *mc.Tensor {
	w, bias := n.weights[layer+".weight"], n.weights[layer+".bias"]
	if isQuantized(w) {
		return apply(weight.Linear, x, w, bias, x.Shape()[x.NDim()-1], n.dtype)
	}
	return x.Linear(w, mc.WithBias(bias))
}

func (n *network) lookUp(table string, ids *mc.Tensor) *mc.Tensor {
	w := n.weights[table+".weight"]
	if isQuantized(w) {
		return apply(weight.Embedding, ids, w, n.Width, n.dtype)
	}
	return ids.Embedding(w)
}

// norm is a layer norm if it has a bias, and otherwise by the root mean square.
func (n *network) norm(layer string, x *mc.Tensor) *mc.Tensor {
	gain, bias := n.weights[layer+".weight"], n.weights[layer+".bias"]
	if bias == nil {
		return x.RMSNorm(gain.Shape(), mc.WithWeight(gain), mc.WithEps(n.Eps))
	}
	return x.LayerNorm(gain.Shape(), mc.WithWeight(gain), mc.WithBias(bias), mc.WithEps(n.Eps))
}

var activations = map[string]func(*mc.Tensor) *mc.Tensor{
	"gelu":       func(x *mc.Tensor) *mc.Tensor { return x.GELU() },
	"gelu_tanh":  func(x *mc.Tensor) *mc.Tensor { return x.GELU(mc.WithApproximate("tanh")) },
	"quick_gelu": func(x *mc.Tensor) *mc.Tensor { return x.Mul(x.Mul(1.702).Sigmoid()) },
	"silu":       (*mc.Tensor).SiLU,
	"relu":       (*mc.Tensor).ReLU,
	"tanh":       (*mc.Tensor).Tanh,
	"sigmoid":    (*mc.Tensor).Sigmoid,
	"linear":     func(x *mc.Tensor) *mc.Tensor { return x },
}

// heads projects x, and returns (batch, heads, tokens, width). The norm of each head may be "".
func (n *network) heads(layer, norm string, x *mc.Tensor) *mc.Tensor {
	shape, width := x.Shape(), n.HeadWidth
	if width == 0 {
		width = n.Width / n.Heads
	}
	x = n.linear(layer, x).Reshape(shape[0], shape[1], -1, width)
	if norm != "" {
		x = n.norm(norm, x)
	}
	return x.SwapAxes(1, 2)
}

func mergeHeads(x *mc.Tensor) *mc.Tensor {
	return x.SwapAxes(1, 2).Reshape(x.Shape()[0], x.Shape()[2], -1)
}

// attention and feedForward are the halves of a layer of BERT or GPT-2.
func (n *network) attention(layer string, x *mc.Tensor, mix func(q, k, v *mc.Tensor) *mc.Tensor) *mc.Tensor {
	mixed := mix(n.heads(layer+"query", "", x), n.heads(layer+"key", "", x), n.heads(layer+"value", "", x))
	return n.linear(layer+"out", mergeHeads(mixed))
}

func (n *network) feedForward(layer string, x *mc.Tensor) *mc.Tensor {
	return n.linear(layer+"down", activations[n.Activation](n.linear(layer+"up", x)))
}

// bert takes ids and their places in their texts, both (rows, tokens).
// A token sees those for which texts has the same number.
func (n *network) bert(ids, places, texts *mc.Tensor) *mc.Tensor {
	rows, tokens := ids.Shape()[0], ids.Shape()[1]
	seen := mc.WithAttnMask(texts.Reshape(rows, 1, tokens, 1).Equal(texts.Reshape(rows, 1, 1, tokens)))
	mix := func(q, k, v *mc.Tensor) *mc.Tensor { return q.ScaledDotProductAttention(k, v, seen) }
	x := n.norm("norm",
		n.lookUp("tokens", ids).Add(n.lookUp("token_types", ids.Mul(0))).Add(n.lookUp("positions", places)))
	for i := range n.Layers {
		layer := fmt.Sprintf("layers.%d.", i)
		x = n.norm(layer+"attention_norm", x.Add(n.attention(layer, x, mix)))
		x = n.norm(layer+"feed_forward_norm", x.Add(n.feedForward(layer, x)))
	}
	return x
}

// gpt2 and llama add ids to the caches, and return what the last layer gives.
func (n *network) gpt2(ids *mc.Tensor, caches []*mc.KVCache) *mc.Tensor {
	x := n.lookUp("tokens", ids).
		Add(n.lookUp("positions", caches[0].Positions(ids.Scope(), ids.Shape()[1], n.Positions)))
	for i, cache := range caches {
		layer := fmt.Sprintf("layers.%d.", i)
		x = x.Add(n.attention(layer, n.norm(layer+"attention_norm", x), cache.Attend))
		x = x.Add(n.feedForward(layer, n.norm(layer+"feed_forward_norm", x)))
	}
	return x
}

func (n *network) llama(ids, frequencies *mc.Tensor, caches []*mc.KVCache) *mc.Tensor {
	tokens := ids.Shape()[1]
	angles := caches[0].Positions(ids.Scope(), tokens, math.MaxInt).
		Reshape(1, 1, tokens, 1).AsType(mc.Float32).Mul(frequencies)
	cosines, sines := angles.Cos().Mul(n.RotaryGain).AsType(n.dtype), angles.Sin().Mul(n.RotaryGain).AsType(n.dtype)
	rotated := func(name string, x *mc.Tensor) *mc.Tensor {
		norm := ""
		if n.HasHeadNorms {
			norm = name + "_norm"
		}
		halves := n.heads(name+"_proj", norm, x).Split(2, mc.WithAxis(-1))
		first, second := halves[0], halves[1]
		return mc.Concat([]*mc.Tensor{
			first.Mul(cosines).Sub(second.Mul(sines)), second.Mul(cosines).Add(first.Mul(sines)),
		}, mc.WithAxis(-1))
	}
	x := n.lookUp("model.embed_tokens", ids)
	for i, cache := range caches {
		layer := fmt.Sprintf("model.layers.%d.", i)
		h := n.norm(layer+"input_layernorm", x)
		mixed := cache.Attend(rotated(layer+"self_attn.q", h), rotated(layer+"self_attn.k", h),
			n.heads(layer+"self_attn.v_proj", "", h))
		x = x.Add(n.linear(layer+"self_attn.o_proj", mergeHeads(mixed)))
		x = x.Add(n.gated(layer+"mlp.", n.norm(layer+"post_attention_layernorm", x)))
	}
	return x
}

func (n *network) gated(layer string, x *mc.Tensor) *mc.Tensor {
	if n.Experts == 0 {
		return n.linear(layer+"down_proj",
			activations[n.Activation](n.linear(layer+"gate_proj", x)).Mul(n.linear(layer+"up_proj", x)))
	}
	experts := &mc.Experts{
		GateUpProj: n.weights[layer+"experts.gate_up_proj"],
		DownProj:   n.weights[layer+"experts.down_proj"], Activation: n.Activation,
	}
	return (&mc.MoE{
		Gate: &mc.Linear{Weight: n.weights[layer+"gate.weight"]}, Experts: experts, TopK: n.ExpertsPerToken,
	}).Forward(x)
}

// logits takes what gpt2 or llama returns.
func (n *network) logits(x *mc.Tensor) *mc.Tensor {
	norm, table, head := "model.norm", "model.embed_tokens", "lm_head"
	if n.Type == "gpt2" {
		norm, table, head = "norm", "tokens", "head"
	}
	if n.IsTied {
		head = table
	}
	return n.linear(head, n.norm(norm, x))
}
