package modelconfig

import (
	"fmt"
	"regexp"
	"slices"
)

// Start is what a weight holds in a new model.
type Start int32

// The starts. The first two are normal, with the Deviation and the ResidualDeviation.
const (
	Drawn Start = iota
	DrawnForResidual
	Ones
	Zeros
)

// Weight is a tensor of a checkpoint, and the parameters that it makes.
type Weight struct {
	// Key is its name as transformers saves it, and Shape is how it is stored.
	Key   string
	Shape []int
	// Parameters lie side by side on the last axis. If IsTransposed, each is the transpose of its part.
	Parameters   []string
	IsTransposed bool
	Start        Start
	// expertParts, for a stack of experts, names the matrices that published checkpoints have for each,
	// one above another.
	expertParts []string
}

// ParameterShape is that of each of the Parameters.
func (w *Weight) ParameterShape() []int {
	shape := slices.Clone(w.Shape)
	shape[len(shape)-1] /= len(w.Parameters)
	if w.IsTransposed {
		slices.Reverse(shape)
	}
	return shape
}

// naming is how a family's checkpoints name their weights.
type naming struct {
	// prefix is what a task's model puts before the names, and landmark a name that every checkpoint has.
	prefix, landmark string
	// layers comes before a layer's number.
	layers string
	// ours matches the names that would change the model if they were left out, apart from the spare ones.
	ours, spare *regexp.Regexp
	list        func(l *lister)
}

const headKey = "lm_head.weight"

var (
	bertNaming = naming{
		"bert.", "embeddings.word_embeddings.weight", "encoder.layer.",
		regexp.MustCompile(`^encoder\.`), nil, (*lister).bert,
	}
	// Old checkpoints hold each layer's causal mask, or its rotary frequencies.
	gpt2Naming = naming{
		"transformer.", "wpe.weight", "h.", regexp.MustCompile(`^(lm_head|h)\.`),
		regexp.MustCompile(`^h\.\d+\.attn\.(masked_)?bias$`), (*lister).gpt2,
	}
	llamaNaming = naming{
		"model.", "layers.0.input_layernorm.weight", "layers.", regexp.MustCompile(`^(lm_head|layers|norm)\.`),
		regexp.MustCompile(`\.rotary_emb\.inv_freq$`), (*lister).llama,
	}
)

func (s *Settings) naming() *naming {
	switch s.Type {
	case bert.name:
		return &bertNaming
	case gpt2.name:
		return &gpt2Naming
	default:
		return &llamaNaming
	}
}

// Weights lists what the model is made of. If the head is tied, the first is the table that it shares.
func (s *Settings) Weights() []Weight {
	l := &lister{Settings: s}
	s.naming().list(l)
	return l.weights
}

type lister struct {
	*Settings
	weights []Weight
}

func (l *lister) add(key, parameter string, start Start, shape ...int) {
	l.weights = append(l.weights, Weight{Key: key, Shape: shape, Parameters: []string{parameter}, Start: start})
}

func (l *lister) linear(key, layer string, inputs, outputs int, hasBias bool) {
	l.add(key+".weight", layer+".weight", Drawn, outputs, inputs)
	if hasBias {
		l.add(key+".bias", layer+".bias", Zeros, outputs)
	}
}

func (l *lister) stack(name string, inputs, outputs int, parts ...string) {
	l.add(name, name, Drawn, l.Experts, len(parts)*outputs, inputs)
	l.weights[len(l.weights)-1].expertParts = parts
}

func (l *lister) layerNorm(key, layer string) {
	l.add(key+".weight", layer+".weight", Ones, l.Width)
	l.add(key+".bias", layer+".bias", Zeros, l.Width)
}

func (l *lister) bert() {
	l.add("embeddings.word_embeddings.weight", "tokens.weight", Drawn, l.Vocabulary, l.Width)
	l.add("embeddings.position_embeddings.weight", "positions.weight", Drawn, l.Positions, l.Width)
	l.add("embeddings.token_type_embeddings.weight", "token_types.weight", Drawn, l.TokenTypes, l.Width)
	l.layerNorm("embeddings.LayerNorm", "norm")
	for i := range l.Layers {
		key, layer := fmt.Sprintf("encoder.layer.%d.", i), fmt.Sprintf("layers.%d.", i)
		for _, name := range []string{"query", "key", "value"} {
			l.linear(key+"attention.self."+name, layer+name, l.Width, l.Width, true)
		}
		l.linear(key+"attention.output.dense", layer+"out", l.Width, l.Width, true)
		l.layerNorm(key+"attention.output.LayerNorm", layer+"attention_norm")
		l.linear(key+"intermediate.dense", layer+"up", l.Width, l.Hidden, true)
		l.linear(key+"output.dense", layer+"down", l.Hidden, l.Width, true)
		l.layerNorm(key+"output.LayerNorm", layer+"feed_forward_norm")
	}
}

func (l *lister) gpt2() {
	l.add("transformer.wte.weight", "tokens.weight", Drawn, l.Vocabulary, l.Width)
	l.add("transformer.wpe.weight", "positions.weight", Drawn, l.Positions, l.Width)
	for i := range l.Layers {
		key, layer := fmt.Sprintf("transformer.h.%d.", i), fmt.Sprintf("layers.%d.", i)
		joint := func(name string, start Start, inputs, outputs int, parts ...string) {
			weight := Weight{
				Key: key + name + ".weight", Shape: []int{inputs, len(parts) * outputs},
				IsTransposed: true, Start: start,
			}
			bias := Weight{Key: key + name + ".bias", Shape: weight.Shape[1:], Start: Zeros}
			for _, part := range parts {
				weight.Parameters = append(weight.Parameters, layer+part+".weight")
				bias.Parameters = append(bias.Parameters, layer+part+".bias")
			}
			l.weights = append(l.weights, weight, bias)
		}
		l.layerNorm(key+"ln_1", layer+"attention_norm")
		joint("attn.c_attn", Drawn, l.Width, l.Width, "query", "key", "value")
		joint("attn.c_proj", DrawnForResidual, l.Width, l.Width, "out")
		l.layerNorm(key+"ln_2", layer+"feed_forward_norm")
		joint("mlp.c_fc", Drawn, l.Width, l.Hidden, "up")
		joint("mlp.c_proj", DrawnForResidual, l.Hidden, l.Width, "down")
	}
	l.layerNorm("transformer.ln_f", "norm")
	if !l.IsTied {
		l.add(headKey, "head.weight", Drawn, l.Vocabulary, l.Width)
	}
}

func (l *lister) llama() {
	linear := func(name string, inputs, outputs int, hasBias bool) { l.linear(name, name, inputs, outputs, hasBias) }
	norm := func(name string, width int) { l.add(name+".weight", name+".weight", Ones, width) }
	linear("model.embed_tokens", l.Width, l.Vocabulary, false)
	for i := range l.Layers {
		layer := fmt.Sprintf("model.layers.%d.", i)
		linear(layer+"self_attn.q_proj", l.Width, l.Heads*l.HeadWidth, l.HasAttentionBias)
		linear(layer+"self_attn.k_proj", l.Width, l.KeyHeads*l.HeadWidth, l.HasAttentionBias)
		linear(layer+"self_attn.v_proj", l.Width, l.KeyHeads*l.HeadWidth, l.HasAttentionBias)
		linear(layer+"self_attn.o_proj", l.Heads*l.HeadWidth, l.Width, l.HasOutBias)
		if l.HasHeadNorms {
			norm(layer+"self_attn.q_norm", l.HeadWidth)
			norm(layer+"self_attn.k_norm", l.HeadWidth)
		}
		if l.Experts > 0 {
			linear(layer+"mlp.gate", l.Width, l.Experts, false)
			l.stack(layer+"mlp.experts.gate_up_proj", l.Width, l.Hidden, "w1", "w3")
			l.stack(layer+"mlp.experts.down_proj", l.Hidden, l.Width, "w2")
		} else {
			linear(layer+"mlp.gate_proj", l.Width, l.Hidden, l.HasFeedForwardBias)
			linear(layer+"mlp.up_proj", l.Width, l.Hidden, l.HasFeedForwardBias)
			linear(layer+"mlp.down_proj", l.Hidden, l.Width, l.HasFeedForwardBias)
		}
		norm(layer+"input_layernorm", l.Width)
		norm(layer+"post_attention_layernorm", l.Width)
	}
	norm("model.norm", l.Width)
	if !l.IsTied {
		linear("lm_head", l.Width, l.Vocabulary, false)
	}
}
