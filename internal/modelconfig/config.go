// Package modelconfig reads a Hugging Face config.json.
//
// No setting is ignored in silence. Each key is read, refused, or known to be harmless, and any other gets a warning.
// A setting that is absent has the default that the transformers library gives it.
package modelconfig

import (
	"fmt"
	"maps"
	"path/filepath"
	"slices"
	"strings"
)

// Settings describe a transformer. A family leaves what it lacks at zero.
type Settings struct {
	// Type is the config's model_type.
	Type       string `name:"type"`
	Vocabulary int    `name:"vocabulary"`
	Positions  int    `name:"positions"`
	TokenTypes int    `name:"token_types"`
	Layers     int    `name:"layers"`
	Width      int    `name:"width"`
	Heads      int    `name:"heads"`
	// KeyHeads is the number of key heads and of value heads, each of which serves a group of query heads.
	KeyHeads  int `name:"key_heads"`
	HeadWidth int `name:"head_width"`
	// HasHeadNorms says that each query and key head goes through a norm before it is rotated.
	HasHeadNorms bool `name:"has_head_norms"`
	// Frequencies has the radians by which each pair of a head's elements turns from one position to the next.
	Frequencies []float32 `name:"frequencies"`
	// RotaryGain multiplies the cosines and the sines.
	RotaryGain float64 `name:"rotary_gain"`
	// Windows has, for each layer, the number of tokens that a query sees, itself included, or 0 for all.
	Windows []int `name:"windows"`
	// HasAttentionBias is for the queries, keys and values, and HasOutBias for the projection after attention.
	HasAttentionBias   bool `name:"has_attention_bias"`
	HasOutBias         bool `name:"has_out_bias"`
	HasFeedForwardBias bool `name:"has_feed_forward_bias"`
	// Hidden is the width inside a feed-forward pair.
	Hidden int `name:"hidden"`
	// Experts, unless it is 0, is the number of pairs in a layer, of which a token goes through ExpertsPerToken.
	Experts         int `name:"experts"`
	ExpertsPerToken int `name:"experts_per_token"`
	// Jitter is the most by which training scales the experts' input up or down, at random.
	Jitter float64 `name:"jitter"`
	// Activation is one of the values of activations.
	Activation string `name:"activation"`
	// Eps is that of the norms.
	Eps float64 `name:"eps"`
	// Padding is the row of the token table that gets no gradient, or nil.
	Padding *int `name:"padding"`
	// IsTied says that the head is the token table.
	IsTied           bool    `name:"is_tied"`
	Dropout          float64 `name:"dropout"`
	EmbeddingDropout float64 `name:"embedding_dropout"`
	AttentionDropout float64 `name:"attention_dropout"`
	// Deviation is that of the first weights, and ResidualDeviation of those whose results join the residual.
	Deviation         float64 `name:"deviation"`
	ResidualDeviation float64 `name:"residual_deviation"`
	// Parameters is no more than the model has, and is for refusing one that cannot fit.
	Parameters float64 `name:"parameters"`
	// WeightsFile, if not empty, is the file or the index in the model's folder that has the weights.
	WeightsFile string `name:"weights_file"`
}

// Refusal is the error for a setting that is invalid, or that describes a model which is not built here.
type Refusal struct {
	Key string
	// Value is in JSON, and may be cut short.
	Value    string
	Expected string
}

func (r *Refusal) Error() string {
	return fmt.Sprintf("the config's %s is %s, which is not supported; it must be %s", r.Key, r.Value, r.Expected)
}

// modelType is what one model_type makes of a config.
type modelType struct {
	name string
	// class begins the names of its classes in transformers.
	class string
	// aliases gives other names for keys. As in transformers, the other name wins.
	aliases map[string]string
	read    func(r *reader, s *Settings)
	// harmless lists the keys, besides those of every family, that change nothing that is computed here.
	harmless []string
	// harmlessAt has keys that transformers does not read, with the value that says what it does anyway.
	harmlessAt map[string]any
}

// families lists the types that each model is built from. The first is for a config that names none.
var families = map[string][]modelType{"bert": {bert}, "gpt2": {gpt2}, "llama": {llama, mistral, mixtral, qwen2, qwen3}}

// Read returns the settings of a config for a family, and warnings of what they leave out.
// The error is a *Refusal if the text is a JSON object within the limits.
func Read(family string, text []byte) (s Settings, warnings []string, err error) {
	types, known := families[family]
	if !known {
		return Settings{}, nil,
			fmt.Errorf("the family must be one of %q, got %.40q", slices.Sorted(maps.Keys(families)), family)
	}
	members, err := parse(text)
	if err != nil {
		return Settings{}, nil, fmt.Errorf("the config %w", err)
	}
	r := &reader{members: members, seen: map[string]bool{}, verdict: &verdict{}}
	t := r.readType(types)
	r.aliases, s.Type = t.aliases, t.name
	r.readCommon(&s)
	t.read(r, &s)
	if r.refusal != nil {
		return Settings{}, nil, r.refusal
	}
	r.warnOfTheRest(t)
	return s, r.warnings, nil
}

// FamilyOf returns the candidate that has a config's model_type, or else the first.
func FamilyOf(text []byte, candidates []string) string {
	members, _ := parse(text)
	has := func(family string) bool {
		return slices.ContainsFunc(families[family], func(t modelType) bool { return members["model_type"] == t.name })
	}
	return candidates[max(slices.IndexFunc(candidates, has), 0)]
}

func (r *reader) readType(types []modelType) modelType {
	if !r.has("model_type") {
		r.warnOfAnotherClass(types[0])
	}
	var names []string
	for _, t := range types {
		names = append(names, spelled(t.name))
	}
	return get(r, "model_type", types[0], strings.Join(names, " or "), func(value any) (modelType, bool) {
		i := slices.IndexFunc(types, func(t modelType) bool { return value == t.name })
		return types[max(i, 0)], i >= 0
	})
}

func (r *reader) readCommon(s *Settings) {
	r.only("add_cross_attention", false)
	for _, key := range []string{"pruned_heads", "quantization_config", "per_layer_config", "configuration_files"} {
		r.unset(key)
	}
	s.Deviation = r.number("initializer_range", 0.02)
	s.ResidualDeviation = s.Deviation
	if key, value := r.find("transformers_weights"); value != nil {
		s.WeightsFile, _ = value.(string)
		isRead := strings.HasSuffix(strings.TrimSuffix(s.WeightsFile, ".index.json"), ".safetensors")
		isLocal := filepath.IsLocal(s.WeightsFile) && !strings.ContainsRune(s.WeightsFile, 0)
		r.require(isRead && isLocal, key, "a safetensors file or index in the model's folder")
	}
}

func (r *reader) warnOfAnotherClass(t modelType) {
	classes, _ := r.members["architectures"].([]any)
	isOurs := func(value any) bool {
		name, _ := value.(string)
		return strings.HasPrefix(name, t.class)
	}
	if len(classes) > 0 && !slices.ContainsFunc(classes, isOurs) {
		r.warn("the config has no model_type, and is read as %s though its architectures are %s",
			t.name, spelled(classes))
	}
}

// usualParameters counts the token and position tables, and the matrices of each layer.
func (s *Settings) usualParameters() float64 {
	perLayer := 4*float64(s.Width) + 2*float64(s.Hidden)
	return float64(s.Width) * (float64(s.Vocabulary+s.Positions+s.TokenTypes) + float64(s.Layers)*perLayer)
}
