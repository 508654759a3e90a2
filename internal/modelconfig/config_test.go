package modelconfig

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

func read(t *testing.T, modelType, text string) Settings {
	s, warnings, err := Read(modelType, []byte(text))
	require.NoError(t, err)
	require.Empty(t, warnings)
	return s
}

func TestAnEmptyConfigHasTheDefaultsOfTransformers(t *testing.T) {
	require.Equal(t, Settings{
		Type: "bert", Vocabulary: 30522, Positions: 512, TokenTypes: 2, Layers: 12, Width: 768, Heads: 12, Hidden: 3072,
		Activation: "gelu", Eps: 1e-12, Padding: new(0), Dropout: 0.1, EmbeddingDropout: 0.1, AttentionDropout: 0.1,
		Deviation: 0.02, ResidualDeviation: 0.02, Parameters: 108770304,
	}, read(t, "bert", "{}"))
	s := read(t, "gpt2", `{"n_layer": 8}`)
	require.Equal(t, 0.005, s.ResidualDeviation)
	require.Equal(t, []int{50257, 1024, 768, 12, 3072}, []int{s.Vocabulary, s.Positions, s.Width, s.Heads, s.Hidden})
}

func TestAnAliasWinsInEitherOrder(t *testing.T) {
	for _, text := range []string{`{"n_head": 2, "num_attention_heads": 4}`, `{"num_attention_heads": 4, "n_head": 2}`} {
		require.Equal(t, 4, read(t, "gpt2", text).Heads)
	}
	_, _, err := Read("gpt2", []byte(`{"n_embd": 24, "hidden_size": 0}`))
	require.ErrorContains(t, err, "hidden_size is 0")
}

func TestTextIsReadAsPythonReadsIt(t *testing.T) {
	text := "\ufeff" + `{"n_layer": 1, "n_layer": 2, "prefix": "\"NaN [", "id2label": [NaN, -Infinity, -1]}`
	require.Equal(t, 2, read(t, "gpt2", text).Layers)
}

var refused = map[string]string{
	`{"n_layer": 1000000000}`:                        "n_layer",
	`{"n_layer": 2.0}`:                               "n_layer",
	`{"n_embd": 9223372036854775807}`:                "n_embd",
	`{"n_embd": 32}`:                                 "n_head is 12",
	`{"layer_norm_epsilon": NaN}`:                    "layer_norm_epsilon",
	`{"initializer_range": 1e999}`:                   "initializer_range",
	`{"is_causal": null}`:                            "is_causal",
	`{"is_causal": [true]}`:                          "is_causal",
	`{"model_type": {}}`:                             "model_type",
	`{"transformers_weights": "../a.safetensors"}`:   "transformers_weights",
	`{"transformers_weights": "adapter_model.bin"}`:  "transformers_weights",
	`{"a": ` + strings.Repeat("[", MaxDepth+1) + `}`: "deep",
	`{} {}`: "one JSON object",
	`null`:  "one JSON object",
	`{"a`:   "JSON",
}

func TestABadConfigIsRefusedByName(t *testing.T) {
	for text, words := range refused {
		_, _, err := Read("gpt2", []byte(text))
		require.ErrorContains(t, err, words, text)
	}
	_, _, err := Read("gpt2", make([]byte, MaxBytes+1))
	require.ErrorContains(t, err, "limit")
	_, _, err = Read("t5", []byte("{}"))
	require.ErrorContains(t, err, "t5")
}

// FuzzRead requires that whatever is accepted describes a model, and reads the same once it is written out again.
func FuzzRead(f *testing.F) {
	for text := range refused {
		f.Add([]byte(text))
	}
	f.Add([]byte(`{"model_type":"gpt2","hidden_size":8,"n_head":2,"n_inner":null,"activation_function":"silu","attn_pdrop":1}`))
	f.Add([]byte(`{"vocab_size":5,"pad_token_id":-5,"position_embedding_type":null,"architectures":["X"],"num_beams":2}`))
	f.Add([]byte(`{"transformers_weights":"a.safetensors.index.json","pruned_heads":{},"x":[NaN,-Infinity,"\\"]}`))
	for text := range refusedOfLlama {
		f.Add([]byte(text))
	}
	f.Add([]byte(`{"model_type":"qwen3","use_sliding_window":true,"rope_scaling":{"type":"yarn","factor":4,"mscale":1}}`))
	f.Add([]byte(`{"rope_parameters":{"rope_type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4}}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		for modelType := range families {
			s, warnings, err := Read(modelType, text)
			if refusal, ok := errors.AsType[*Refusal](err); ok {
				require.Less(t, len(refusal.Error()), 1000)
			}
			if err != nil {
				continue
			}
			requireSound(t, s)
			members, _ := parse(text)
			written, err := json.Marshal(members)
			require.NoError(t, err)
			again, warningsAgain, err := Read(modelType, written)
			require.NoError(t, err)
			require.Equal(t, s, again)
			require.Equal(t, warnings, warningsAgain)
		}
	})
}

func requireSound(t *testing.T, s Settings) {
	require.Positive(t, min(s.Vocabulary, s.Positions, s.Layers, s.Width, s.Heads, s.Hidden))
	require.LessOrEqual(t, s.Layers, MaxLayers)
	if s.KeyHeads == 0 {
		require.Zero(t, s.Width%s.Heads)
	} else {
		require.Zero(t, s.Heads%s.KeyHeads)
		require.Equal(t, []int{s.HeadWidth, s.Layers}, []int{2 * len(s.Frequencies), len(s.Windows)})
	}
	require.NotEmpty(t, s.Activation)
	require.GreaterOrEqual(t, min(s.Eps, s.Deviation, s.Dropout, s.EmbeddingDropout, s.AttentionDropout), 0.0)
	require.LessOrEqual(t, max(s.Dropout, s.EmbeddingDropout, s.AttentionDropout), 1.0)
	require.True(t, s.Padding == nil || 0 <= *s.Padding && *s.Padding < s.Vocabulary)
	_, err := json.Marshal(s)
	require.NoError(t, err, "a number is not finite")
}
