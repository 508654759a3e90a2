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
	Vocabulary int `name:"vocabulary"`
	Positions  int `name:"positions"`
	TokenTypes int `name:"token_types"`
	Layers     int `name:"layers"`
	Width      int `name:"width"`
	Heads      int `name:"heads"`
	// Hidden is the width inside a feed-forward pair.
	Hidden int `name:"hidden"`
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

// family is what one model_type makes of a config.
type family struct {
	// class begins the names of its classes in transformers.
	class string
	// aliases gives other names for keys. As in transformers, the other name wins.
	aliases map[string]string
	read    func(r *reader, s *Settings)
	// harmless lists the keys, besides those of every family, that change nothing that is computed here.
	harmless []string
}

var families = map[string]family{"bert": bert, "gpt2": gpt2}

// Read returns the settings of a config for a model_type, and warnings of what they leave out.
// The error is a *Refusal if the text is a JSON object within the limits.
func Read(modelType string, text []byte) (s Settings, warnings []string, err error) {
	f, known := families[modelType]
	if !known {
		return Settings{}, nil, fmt.Errorf("the model type must be one of %q, got %.40q", slices.Sorted(maps.Keys(families)), modelType)
	}
	members, err := parse(text)
	if err != nil {
		return Settings{}, nil, fmt.Errorf("the config %w", err)
	}
	r := &reader{members: members, aliases: f.aliases, seen: map[string]bool{}}
	r.readCommon(modelType, f.class, &s)
	f.read(r, &s)
	if r.refusal != nil {
		return Settings{}, nil, r.refusal
	}
	r.warnOfTheRest(f.harmless)
	return s, r.warnings, nil
}

func (r *reader) readCommon(modelType, class string, s *Settings) {
	r.only("model_type", modelType)
	if _, typed := r.members["model_type"]; !typed {
		r.warnOfAnotherClass(modelType, class)
	}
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

func (r *reader) warnOfAnotherClass(modelType, class string) {
	classes, _ := r.members["architectures"].([]any)
	isOurs := func(value any) bool {
		name, _ := value.(string)
		return strings.HasPrefix(name, class)
	}
	if len(classes) > 0 && !slices.ContainsFunc(classes, isOurs) {
		r.warn("the config has no model_type, and is read as %s though its architectures are %s", modelType, spelled(classes))
	}
}

// usualParameters counts the token and position tables, and the matrices of each layer.
func (s *Settings) usualParameters() float64 {
	perLayer := 4*float64(s.Width) + 2*float64(s.Hidden)
	return float64(s.Width) * (float64(s.Vocabulary+s.Positions+s.TokenTypes) + float64(s.Layers)*perLayer)
}
