// Generation

package api

import (
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/generate"
)

// GenerationOptions say how tokens are chosen. At a temperature of 0 the likeliest wins, a top_k or a top_p of 0 keeps
// all, and a repetition penalty of 1 is none. A row that has given a stop token repeats it, or the padding if that has a token.
type GenerationOptions struct {
	MaxNewTokens, TopK                   int
	Temperature, TopP, RepetitionPenalty float64
	StopTokens, Padding                  []int
}

// GenerationNew starts from prompts, (batch, tokens). Their mask, if there is one, is false or 0 at padding on the left.
func GenerationNew(
	scope Scope, ids Tensor, mask OptionalTensor, options GenerationOptions, generator OptionalGenerator,
) (generation Generation) {
	return generate.New(scope, ids, mask, generate.Options{
		MaxNewTokens: options.MaxNewTokens, Temperature: options.Temperature, TopP: options.TopP, TopK: options.TopK,
		Penalty: options.RepetitionPenalty, Generator: generator, Stops: options.StopTokens, Padding: options.Padding,
	})
}

// GenerationSkip says that the model's caches already have the first tokens of the prompts.
func GenerationSkip(generation Generation, tokens int) { generation.Skip(tokens) }

// GenerationRun takes at most some steps, and gives the tokens of the last, (batch, 1), or 0 if none was left. The model
// takes new ids and their mask or 0, adds them to its caches, and gives the logits after the last, (batch, vocabulary).
func GenerationRun(scope Scope, generation Generation, model Callback, steps int) (tokens OptionalTensor) {
	return generation.Run(scope, model, steps)
}

// GenerationTokens gives the prompts, followed by the new tokens so far.
func GenerationTokens(scope Scope, generation Generation) (tokens Tensor) {
	return generation.Tokens(scope)
}

// GenerationRevision gives a number that changes when one of a model's weights is written or replaced, and so its caches are stale.
func GenerationRevision(weights []Tensor) (revision int) {
	for _, weight := range weights {
		revision = revision*1_000_003 + int(autograd.Internal(friend.Key{}).Revision(weight))
	}
	return revision
}
