package modelconfig

import (
	"cmp"
	"fmt"
	"slices"
)

// MaxHeadWidth limits a rotated head, for each pair of whose elements there is a frequency.
const MaxHeadWidth = 1 << 16

// The kinds of layer in layer_types.
const (
	fullAttention    = "full_attention"
	slidingAttention = "sliding_attention"
)

// llamaDefaults are those in which the types of the family differ. Zero is for one that follows from other settings,
// or that is Llama's.
type llamaDefaults struct {
	vocabulary, positions, hidden, keyHeads, headWidth int
	eps, rotaryBase                                    float64
}

var llama = modelType{
	name: "llama", class: "Llama",
	read: func(r *reader, s *Settings) {
		r.readLlama(s, llamaDefaults{vocabulary: 32000, positions: 2048, hidden: 11008})
		r.divisor("num_attention_heads", s.Heads, "the width", s.Width)
		s.HasAttentionBias = r.flag("attention_bias", false)
		s.HasOutBias = s.HasAttentionBias
		s.HasFeedForwardBias = r.flag("mlp_bias", false)
		// With this, transformers' cache forgets tokens that its attention still wants.
		r.unset("sliding_window")
		s.Windows = r.windows(s.Layers, 0, 0)
	},
	// The first only cuts products into parts, and nothing reads the second.
	harmless:   []string{"pretraining_tp", "is_llama_config"},
	harmlessAt: map[string]any{"rope_interleaved": false},
}

var mistral = modelType{
	name: "mistral", class: "Mistral",
	read: func(r *reader, s *Settings) {
		r.readLlama(s, llamaDefaults{vocabulary: 32000, positions: 131072, hidden: 14336, keyHeads: 8})
		s.Windows = r.windows(s.Layers, r.window(4096), 0)
	},
	harmless:   []string{"pretraining_tp"},
	harmlessAt: map[string]any{"attention_bias": false, "mlp_bias": false},
}

var mixtral = modelType{
	name: "mixtral", class: "Mixtral",
	aliases: map[string]string{"num_local_experts": "num_experts"},
	read: func(r *reader, s *Settings) {
		s.Experts = r.size("num_local_experts", 8)
		s.ExpertsPerToken = r.size("num_experts_per_tok", 2)
		if s.ExpertsPerToken > s.Experts {
			r.refuse("num_experts_per_tok", s.ExpertsPerToken,
				fmt.Sprintf("at most the number of experts, %d", s.Experts))
		}
		s.Jitter = r.rate("router_jitter_noise", 0)
		r.readLlama(s, llamaDefaults{
			vocabulary: 32000, positions: 131072, hidden: 14336, keyHeads: 8, eps: 1e-5, rotaryBase: 1e6,
		})
		gates := []string{"silu", "gelu", "gelu_tanh", "relu"}
		r.require(slices.Contains(gates, s.Activation), "hidden_act", "silu, relu or a kind of gelu, for experts")
		s.Windows = r.windows(s.Layers, r.window(0), 0)
	},
	// The model returns no loss, and returns the routers' logits if its call asks for them.
	harmless:   []string{"pretraining_tp", "output_router_logits", "router_aux_loss_coef"},
	harmlessAt: map[string]any{"attention_bias": false, "mlp_bias": false},
}

var qwen2 = modelType{
	name: "qwen2", class: "Qwen2",
	read: func(r *reader, s *Settings) {
		r.readLlama(s, llamaDefaults{vocabulary: 151936, positions: 32768, hidden: 22016, keyHeads: 32})
		s.HasAttentionBias = true
		s.Windows = r.qwenWindows(s.Layers)
	},
	harmlessAt: map[string]any{"attention_bias": true, "mlp_bias": false, "use_mrope": false},
}

var qwen3 = modelType{
	name: "qwen3", class: "Qwen3",
	read: func(r *reader, s *Settings) {
		r.readLlama(s, llamaDefaults{vocabulary: 151936, positions: 32768, hidden: 22016, keyHeads: 32, headWidth: 128})
		s.HasAttentionBias = r.flag("attention_bias", false)
		s.HasOutBias, s.HasHeadNorms = s.HasAttentionBias, true
		s.Windows = r.qwenWindows(s.Layers)
	},
	harmlessAt: map[string]any{"mlp_bias": false},
}

func (r *reader) readLlama(s *Settings, usual llamaDefaults) {
	r.only("is_causal", true)
	r.unset("attention_chunk_size")
	s.Vocabulary = r.size("vocab_size", usual.vocabulary)
	s.Positions = r.size("max_position_embeddings", usual.positions)
	s.Layers = r.count("num_hidden_layers", 32, MaxLayers)
	s.Width = r.size("hidden_size", 4096)
	s.Heads = r.count("num_attention_heads", 32, MaxSize/MaxHeadWidth)
	s.KeyHeads = s.Heads
	if key, value := r.find("num_key_value_heads"); value != nil || !r.has(key) && usual.keyHeads > 0 {
		s.KeyHeads = r.divisor(key, max(usual.keyHeads, 1), "the number of heads", s.Heads)
	}
	s.HeadWidth = r.headWidth(usual.headWidth, s.Width/s.Heads)
	s.Hidden = r.size("intermediate_size", usual.hidden)
	s.Activation = r.activation("hidden_act", "silu")
	s.Eps = r.number("rms_norm_eps", cmp.Or(usual.eps, 1e-6))
	s.Padding = r.row("pad_token_id", nil, s.Vocabulary)
	s.IsTied = r.flag("tie_word_embeddings", false)
	if key, value := r.find("attention_dropout"); value != nil {
		s.AttentionDropout = r.rate(key, 0)
	}
	r.readRotary(s, cmp.Or(usual.rotaryBase, 10000))
	perLayer := 2*float64(s.Heads+s.KeyHeads)*float64(s.HeadWidth) + 3*float64(s.Hidden)*float64(max(s.Experts, 1))
	s.Parameters = float64(s.Width) * (float64(s.Vocabulary) + float64(s.Layers)*perLayer)
}

func (r *reader) headWidth(usual, shareOfWidth int) int {
	if usual == 0 {
		usual = shareOfWidth
	}
	width := r.sizeOrNull("head_dim", usual)
	if width == 0 || width%2 != 0 || width > MaxHeadWidth {
		r.refuse("head_dim", width,
			fmt.Sprintf("an even number from 2 to %d; if absent, it is hidden_size over num_attention_heads",
				MaxHeadWidth))
		return 2
	}
	return width
}

// window returns 0 for none.
func (r *reader) window(usual int) int {
	const key = "sliding_window"
	if _, value := r.find(key); value == nil && (r.has(key) || usual == 0) {
		return 0
	}
	return r.size(key, usual)
}

func (r *reader) qwenWindows(layers int) []int {
	firstSliding := get(r, "max_window_layers", 28, "an integer", asInteger)
	r.find("sliding_window")
	if !r.flag("use_sliding_window", false) {
		return r.windows(layers, 0, 0)
	}
	return r.windows(layers, r.window(4096), firstSliding)
}

// windows gives the window to each layer from firstSliding on, unless layer_types says which have it.
func (r *reader) windows(layers, window, firstSliding int) []int {
	key, value := r.find("layer_types")
	kinds, _ := value.([]any)
	known := []any{fullAttention, slidingAttention}
	expected := fmt.Sprintf("a list with %q or %q for each of the %d layers", fullAttention, slidingAttention, layers)
	if window == 0 {
		known = known[:1]
		expected = fmt.Sprintf("a list with %q for each of the %d layers, since there is no window",
			fullAttention, layers)
	}
	isUnknown := func(kind any) bool { return !slices.Contains(known, kind) }
	r.require(value == nil || len(kinds) == layers && !slices.ContainsFunc(kinds, isUnknown), key, expected)
	windows := make([]int, layers)
	for i := range windows {
		if value == nil && i >= firstSliding || i < len(kinds) && kinds[i] == slidingAttention {
			windows[i] = window
		}
	}
	return windows
}
