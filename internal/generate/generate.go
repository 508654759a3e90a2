// Package generate is the loop and the sampler that extend prompts with a language model.
//
// It works in ops, so the logits stay on their device and in their shards,
// and the host waits only to look for stop tokens.
package generate

import (
	"math"
	"slices"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tensor"
)

var tape = autograd.Internal(friend.Key{})

const (
	opName = "generate"
	// chunkTokens bounds the memory of a long prompt, and lets its parts share a program.
	chunkTokens = 512
)

// Options say how tokens are chosen, and when to stop.
type Options struct {
	MaxNewTokens int
	// At a Temperature of 0 the likeliest token wins. A TopK or a TopP of 0 keeps all the tokens.
	Temperature, TopP float64
	TopK              int
	// Penalty divides the positive logits of the tokens so far, and multiplies the negative ones.
	Penalty   float64
	Generator *random.Generator
	// Once a row has given one of the Stops, it repeats that, or the Padding if there is one.
	Stops, Padding []int
}

func (o *Options) check() {
	switch {
	case o.MaxNewTokens < 0:
		fault.Raise(fault.Value, "max_new_tokens must not be negative, got %d", o.MaxNewTokens)
	case !(o.Temperature >= 0) || math.IsInf(o.Temperature, 0):
		fault.Raise(fault.Value, "temperature must be 0 or more, got %v", o.Temperature)
	case o.TopK < 0:
		fault.Raise(fault.Value, "top_k must be at least 1, got %d", o.TopK)
	case !(o.TopP >= 0 && o.TopP <= 1):
		fault.Raise(fault.Value, "top_p must be above 0 and at most 1, got %v", o.TopP)
	case o.Temperature == 0 && (o.TopK != 0 || o.TopP != 0):
		fault.Raise(fault.Value, "top_k and top_p need a temperature above 0")
	case !(o.Penalty > 0) || math.IsInf(o.Penalty, 0):
		fault.Raise(fault.Value, "repetition_penalty must be a positive number, got %v", o.Penalty)
	case len(o.Padding) > 1:
		fault.Raise(fault.Value, "there can be only one padding token, got %d", len(o.Padding))
	case len(o.Padding) == 1 && o.Padding[0] < 0:
		fault.Raise(fault.Value, "pad_token_id must not be negative, got %d", o.Padding[0])
	}
}

// Generation is a batch of prompts, and the tokens that have followed them so far.
type Generation struct {
	Options
	lock sync.Mutex
	// parts has the prompts, and then each step's tokens. mask is nil if nothing is padding.
	parts []*autograd.Tensor
	mask  *autograd.Tensor
	// seen marks each row's tokens in the vocabulary, and ended the rows that have stopped.
	// drawable marks the rows whose logits have all made a distribution.
	seen, ended, drawable *autograd.Tensor
	// known counts the tokens of a prompt that the model has had.
	known  int
	isOver bool
}

// New takes prompts, (batch, tokens), and a mask or nil. The mask is false or 0 at padding, which must not end a row.
func New(s *autograd.Scope, ids, mask *autograd.Tensor, options Options) *Generation {
	defer fault.Name(opName)
	options.check()
	shape := ids.Spec().Shape
	if !ids.Spec().DType.IsInteger() || len(shape) != 2 || shape[1] == 0 {
		fault.Raise(fault.Value, "input_ids must be integers of shape (batch, tokens), with a token or more, got %v",
			ids.Spec())
	}
	if mask != nil && !mask.Spec().Shape.Equal(shape) {
		fault.Raise(fault.Value, "attention_mask must have the shape of input_ids, %v, got %v",
			shape, mask.Spec().Shape)
	}
	steps := inner(s)
	defer steps.Close()
	isReal, g := fused.ReadMask(steps, mask), &Generation{Options: options}
	for i := shape[1] - 1; i < len(isReal); i += shape[1] {
		if !isReal[i] {
			fault.Raise(fault.Value, "row %d of attention_mask ends in padding; pad the prompts on the left",
				i/shape[1])
		}
	}
	g.parts = append(g.parts, kept(op.AsType(steps, ids, tensor.Int64)))
	if slices.Contains(isReal, false) {
		g.mask = kept(op.AsType(steps, mask, tensor.Bool))
	}
	return g
}

func inner(s *autograd.Scope) *autograd.Scope {
	steps := s.Inner(opName)
	steps.NoGrad = true
	return steps
}

func kept(t *autograd.Tensor) *autograd.Tensor { return autograd.Default.Alias(t) }

func replace(held **autograd.Tensor, with *autograd.Tensor) {
	old := *held
	*held = kept(with)
	old.Release()
}

// Release frees the tensors.
func (g *Generation) Release() {
	g.lock.Lock()
	defer g.lock.Unlock()
	autograd.ReleaseAll(append(g.parts, g.mask, g.seen, g.ended, g.drawable))
}

func (g *Generation) enter() {
	if !g.lock.TryLock() {
		fault.Raise(fault.Value, "the generation is already running")
	}
}

// Skip says that the model's caches already have the first tokens of the prompts.
func (g *Generation) Skip(tokens int) {
	defer fault.Name(opName)
	g.enter()
	defer g.lock.Unlock()
	if length := g.parts[0].Spec().Shape[1]; g.known != 0 || tokens < 0 || tokens >= length {
		fault.Raise(fault.Value, "only the first %d tokens can be skipped, once and before any step, got %d",
			length-1, tokens)
	}
	g.known = tokens
}

// Run takes some steps, and returns the tokens of the last, (batch, 1), or nil if none was left. The model takes
// new ids and their mask or nil, adds them to its caches, and returns the logits after the last, (batch, vocabulary).
func (g *Generation) Run(s *autograd.Scope, model autograd.Callback, most int) (last *autograd.Tensor) {
	defer fault.Name(opName)
	g.enter()
	defer g.lock.Unlock()
	for ; most > 0 && !g.isOver && len(g.parts) <= g.MaxNewTokens; most-- {
		// A step that fails may leave the caches ahead of the tokens.
		g.isOver = true
		g.isOver = g.step(s, model)
		last = g.parts[len(g.parts)-1]
	}
	if g.drawable != nil && g.drawable.Device() != tensor.Meta && !allOf(s, g.drawable) {
		g.isOver = true
		fault.Raise(fault.Value, "no token can be drawn, since the model's logits have a NaN or no finite maximum")
	}
	return s.Alias(last)
}

func allOf(s *autograd.Scope, flags *autograd.Tensor) bool {
	read := s.Read(opName, flags)
	defer read.Release()
	return !slices.Contains(tensor.ToSlice[bool](read), false)
}

func (g *Generation) step(s *autograd.Scope, model autograd.Callback) (isOver bool) {
	steps := inner(s)
	defer steps.Close()
	ask := func(ids, mask *autograd.Tensor) *autograd.Tensor {
		user := steps.ForUser()
		defer user.Close()
		results := steps.Own(model.Call(user, []*autograd.Tensor{kept(ids), kept(mask)}))
		if len(results) != 1 || results[0] == nil || results[0].Spec().NDim() != 2 ||
			results[0].Spec().Shape[0] != ids.Spec().Shape[0] {
			fault.Raise(fault.Value, "the model must return one tensor of logits, (batch, vocabulary)")
		}
		return results[0]
	}
	var logits *autograd.Tensor
	if len(g.parts) > 1 {
		logits = ask(g.parts[len(g.parts)-1], nil)
	}
	for length := g.parts[0].Spec().Shape[1]; g.known < length; {
		count, mask := min(chunkTokens, length-g.known), g.mask
		if mask != nil {
			mask = op.Narrow(steps, mask, 1, g.known, count)
		}
		logits, g.known = ask(op.Narrow(steps, g.parts[0], 1, g.known, count), mask), g.known+count
	}
	chosen := g.stopped(steps, g.choose(steps, g.penalized(steps, logits)))
	g.parts = append(g.parts, kept(chosen))
	return g.ended != nil && allOf(steps, g.ended)
}

// stopped replaces the tokens of the rows that had ended, and notes which have now.
func (g *Generation) stopped(s *autograd.Scope, chosen *autograd.Tensor) *autograd.Tensor {
	if g.ended != nil && len(g.Padding) > 0 {
		chosen = op.Where(s, g.ended, g.Padding[0], chosen)
	} else if g.ended != nil {
		chosen = op.Where(s, g.ended, g.parts[len(g.parts)-1], chosen)
	}
	for _, stop := range g.Stops {
		stops := op.Equal(s, chosen, stop)
		if g.ended != nil {
			stops = op.LogicalOr(s, g.ended, stops)
		}
		replace(&g.ended, stops)
	}
	return chosen
}

// Tokens returns the prompts, followed by the new tokens so far.
func (g *Generation) Tokens(s *autograd.Scope) *autograd.Tensor {
	defer fault.Name(opName)
	g.enter()
	defer g.lock.Unlock()
	steps := inner(s)
	defer steps.Close()
	parts, device := slices.Clone(g.parts), g.parts[len(g.parts)-1].Device()
	// A device would compile a program for each number of parts.
	for i := 0; i < len(parts) && fused.RunsPrograms(device); i++ {
		parts[i] = tape.MoveTo(steps, parts[i], tensor.CPU)
	}
	return s.Alias(tape.MoveTo(steps, op.Concat(steps, parts, op.WithAxis(1)), device))
}
