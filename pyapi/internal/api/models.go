// Pretrained models

package api

import (
	"errors"

	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/modelconfig"
)

// ModelSetting is one of a model's settings, under the same name for every family. It has a text, or else numbers:
// one for a size, a rate or a flag, none for a setting that is null, and one for each element of a list.
type ModelSetting struct {
	Name, Text string
	Numbers    []float64
}

// ModelConfig is what a config.json means. If the problem is not empty, the config is refused and there are no settings.
// If one key is the cause, it is given too, with what its value must be.
type ModelConfig struct {
	Settings               []ModelSetting
	Warnings               []string
	Problem, Key, Expected string
}

// ModelConfigRead reads the text of a Hugging Face config.json as that of a family, such as "bert" or "gpt2".
func ModelConfigRead(family, text string) (config ModelConfig) {
	settings, warnings, err := modelconfig.Read(family, []byte(text))
	if err != nil {
		config.Problem = err.Error()
		if refusal, ok := errors.AsType[*modelconfig.Refusal](err); ok {
			config.Key, config.Expected = refusal.Key, refusal.Expected
		}
		return config
	}
	listed := each(settings.Listed(), func(s modelconfig.Setting) ModelSetting { return ModelSetting(s) })
	return ModelConfig{Settings: listed, Warnings: warnings}
}

// ModelLoad gives the tensors of a model's folder, file or index, dense. As in transformers, an index may list
// a tensor that its file lacks, as it does a tied one.
func ModelLoad(scope Scope, path Path) (tensors []NamedTensor) {
	loaded := checkpoint.Internal(friend.Key{}).LoadModel(scope, path)
	return each(loaded, func(n checkpoint.Named) NamedTensor { return NamedTensor(n) })
}

// ModelFiles gives the files that a model's index names, each once.
func ModelFiles(index Path) (names []string) {
	return checkpoint.Internal(friend.Key{}).ModelFiles(index)
}
