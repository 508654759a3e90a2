// Pretrained models

package api

import (
	"errors"
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/modelconfig"
	"github.com/meshcast/meshcast/internal/pretrained"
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

// ModelConfigRead reads the text of a Hugging Face config.json as that of a family: "bert", "gpt2" or "llama".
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

func settingsOf(family, text string) *modelconfig.Settings {
	settings, _, err := modelconfig.Read(family, []byte(text))
	raiseIfRefused(err)
	return &settings
}

func raiseIfRefused(err error) {
	if err != nil {
		fault.Raise(fault.Checkpoint, "%v", err)
	}
}

// Start is what a weight holds in a new model. The first two are normal, with the deviation and the residual deviation.
type Start int32

// The starts.
const (
	StartDrawn Start = iota
	StartDrawnForResidual
	StartOnes
	StartZeros
)

// ModelWeight is a tensor of a checkpoint, under the key and with the shape that transformers saves.
// The parameters that it makes lie side by side on its last axis, and may each be the transpose of their part.
type ModelWeight struct {
	Key          string
	Shape        []int
	Parameters   []string
	IsTransposed bool
	Start        Start
}

// ModelWeights lists what the model of a config is made of.
func ModelWeights(family, config string) (weights []ModelWeight) {
	return each(settingsOf(family, config).Weights(), func(w modelconfig.Weight) ModelWeight {
		return ModelWeight{w.Key, w.Shape, w.Parameters, w.IsTransposed, Start(w.Start)}
	})
}

// ModelParameter is a parameter of a model, by its name there.
type ModelParameter struct {
	Name  string
	Shape []int
}

// ModelParameters lists the parameters that the weights of a config make.
func ModelParameters(family, config string) (parameters []ModelParameter) {
	for _, w := range settingsOf(family, config).Weights() {
		for _, name := range w.Parameters {
			parameters = append(parameters, ModelParameter{name, w.ParameterShape()})
		}
	}
	return parameters
}

// ModelPlan gives the tensor-parallel plan for a family: "bert", "gpt2" or "llama", of which only the last may have experts.
func ModelPlan(family string, hasExperts bool) (plan []PlanEntry) {
	if !slices.Contains([]string{"bert", "gpt2", "llama"}, family) {
		fault.Raise(fault.Value, `family must be "bert", "gpt2" or "llama", got %q`, family)
	}
	byPattern := pretrained.Plan(family, hasExperts)
	return each(slices.Sorted(maps.Keys(byPattern)), func(pattern string) PlanEntry {
		return PlanEntry{pattern, Style(slices.Index(styles, byPattern[pattern]))}
	})
}

// ModelKeys has a checkpoint's key for each of a model's weights. If the second copy is not empty, it is the key
// of a tied head, and the caller must give the complaint unless that equals the first weight.
// A stack of experts that is stored as matrices has a key for each, and is those one above another.
type ModelKeys struct {
	Keys, Warnings        []string
	SecondCopy, Complaint string
}

// ModelMatch finds a model's weights among the tensors of a checkpoint, whatever prefixes they have. It reads no values.
func ModelMatch(family, config string, stored []NamedTensor) (keys ModelKeys) {
	settings := settingsOf(family, config)
	m, err := settings.Match(each(stored, func(t NamedTensor) modelconfig.Stored { return pretrained.Describe(t.Name, t.Tensor.Spec()) }))
	raiseIfRefused(err)
	return ModelKeys{slices.Concat(m.Keys...), m.Warnings, m.SecondCopy, settings.UnequalTie().Error()}
}

// ModelLoad gives a model's parameters, which are on meta, their values from a folder, a file or an index. A process reads
// only its own shards. Blocks get the weight in the dtype, quantised. Progress is called with each parameter that is done.
func ModelLoad(
	scope Scope, family, config string, path Path, parameters []NamedTensor, dtype DType, progress OptionalCallback,
) (warnings []string) {
	byName := byKey("parameters", parameters, func(p NamedTensor) (string, Tensor) { return p.Name, p.Tensor })
	scope.Block()
	return pretrained.Load(scope, pretrained.Model{Settings: settingsOf(family, config), Parameters: byName, DType: dtype}, path, func(t Tensor) {
		if progress != nil {
			user := scope.ForUser()
			defer user.Close()
			autograd.ReleaseAll(progress.Call(user, []Tensor{t.Retain()}))
		}
	})
}

// ModelFiles gives the files that a model's index names, each once.
func ModelFiles(index Path) (names []string) {
	return checkpoint.Internal(friend.Key{}).ModelFiles(index)
}
