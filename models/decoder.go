package models

import (
	"cmp"
	"context"
	"fmt"
	"iter"
	"slices"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/generate"
	"github.com/meshcast/meshcast/internal/kvcache"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/tokenizer"
)

// turnTokens is how much of a prompt is read in one turn, so that a long one keeps no other call waiting.
const turnTokens = 256

// Decoder is a language model: a GPT-2, Llama, Mistral, Mixtral, Qwen2 or Qwen3.
type Decoder struct {
	network *network
	stops   []int
	hidden  func(ids *mc.Tensor, caches []*mc.KVCache) *mc.Tensor
	// next returns the logits after the last token.
	next *mc.Compiled
}

// LoadDecoder reads config.json, the safetensors files and tokenizer.json.
// Of generation_config.json, it takes only the stop tokens.
func LoadDecoder(folder string, options Options) (*Decoder, error) {
	n, err := load(folder, options, tokenizer.Load, "llama", "gpt2")
	var config struct {
		Stops oneOrMany `json:"eos_token_id"`
	}
	if err == nil {
		err = cmp.Or(readOptional(folder, configFile, &config), readOptional(folder, "generation_config.json", &config))
	}
	if err != nil {
		return nil, fmt.Errorf("models: loading %s: %w", folder, err)
	}
	d := &Decoder{network: n, stops: config.Stops, hidden: n.gpt2}
	if n.Type != "gpt2" {
		frequencies := mc.FromSlice(n.Frequencies)
		d.hidden = func(ids *mc.Tensor, caches []*mc.KVCache) *mc.Tensor { return n.llama(ids, frequencies, caches) }
	}
	d.next = mc.Compile(func(in []*mc.Tensor, caches []*mc.KVCache) []*mc.Tensor {
		return []*mc.Tensor{n.logits(d.hidden(in[0], caches).At(mc.All(), -1))}
	})
	return d, nil
}

// Tokenizer returns the model's, or nil.
func (d *Decoder) Tokenizer() *tokenizer.Tokenizer { return d.network.tokenizer }

// MaxTokens is the number of positions that the model has, for a prompt and its new tokens together.
func (d *Decoder) MaxTokens() int { return d.network.Positions }

// GenerateOptions say how tokens are chosen, and when to stop.
// The zero value takes the likeliest until the model stops.
type GenerateOptions struct {
	// MaxNewTokens, if 0, is as many as the model has positions for.
	MaxNewTokens int
	// Above a Temperature of 0, a token is drawn from the TopK likeliest, and of those, from the fewest that have TopP
	// of the probability. A TopK or a TopP of 0 keeps all.
	Temperature, TopP float64
	TopK              int
	// RepetitionPenalty divides the positive logits of the tokens so far, and multiplies the negative ones. 0 is none.
	RepetitionPenalty float64
	// Generator makes the draws repeatable. If nil, it is the default one, which all calls share.
	Generator *mc.Generator
	// Stops end the text, and are no part of it. If nil, they are the folder's eos_token_id.
	Stops []int
}

// Generate yields what follows the prompt, in pieces of valid UTF-8. An error comes last. It applies no chat template.
func (d *Decoder) Generate(ctx context.Context, prompt string, options GenerateOptions) iter.Seq2[string, error] {
	return func(yield func(string, error) bool) {
		if err := d.network.checkText(prompt); err != nil {
			yield("", err)
			return
		}
		ids := d.Tokenizer().EncodeWith(prompt, tokenizer.Options{MaxLength: d.MaxTokens() + 1})
		if len(ids) > d.MaxTokens() {
			yield("", invalid("the prompt has more tokens than the model's %d positions", d.MaxTokens()))
			return
		}
		stream := d.Tokenizer().NewStream()
		for id, err := range d.GenerateTokens(ctx, ids, options) {
			if err != nil {
				yield("", err)
				return
			}
			if piece := stream.Add(id); piece != "" && !yield(piece, nil) {
				return
			}
		}
		if rest := stream.Flush(); rest != "" {
			yield(rest, nil)
		}
	}
}

// GenerateTokens is Generate for ids. Other calls get their turns between its tokens.
func (d *Decoder) GenerateTokens(ctx context.Context, prompt []int, options GenerateOptions) iter.Seq2[int, error] {
	return func(yield func(int, error) bool) {
		if err := d.generate(ctx, prompt, options, func(id int) bool { return yield(id, nil) }); err != nil {
			yield(0, err)
		}
	}
}

func (d *Decoder) generate(ctx context.Context, prompt []int, o GenerateOptions, take func(id int) bool) error {
	if err := d.network.checkIDs(prompt, max(o.MaxNewTokens, 1)); err != nil {
		return err
	}
	if o.Stops == nil {
		o.Stops = d.stops
	}
	settings := generate.Options{
		MaxNewTokens: cmp.Or(o.MaxNewTokens, d.MaxTokens()-len(prompt)),
		Temperature:  o.Temperature, TopP: o.TopP, TopK: o.TopK,
		Penalty: cmp.Or(o.RepetitionPenalty, 1), Generator: (*random.Generator)(o.Generator),
	}
	var g *generate.Generation
	if err := mc.Try(func() { g = generate.New(autograd.Default, inner(asRow(prompt)), nil, settings) }); err != nil {
		return err
	}
	defer g.Release()
	caches, free := d.newCaches()
	defer free()
	// The first step reads the last part, whose logits it needs.
	known := (len(prompt) - 1) / turnTokens * turnTokens
	for part := range slices.Chunk(prompt[:known], turnTokens) {
		if err := compute(ctx, func(s *mc.Scope) {
			// Reading the result has a device do the work in this turn.
			mc.Values[float32](d.next.CallWithCaches(caches, asRow(part).In(s))[0])
		}); err != nil {
			return err
		}
	}
	g.Skip(known)
	for range settings.MaxNewTokens {
		var id int
		if err := compute(ctx, func(s *mc.Scope) {
			model := autograd.Func(func(args []*autograd.Tensor) []*autograd.Tensor {
				return []*autograd.Tensor{inner(d.next.CallWithCaches(caches, (*mc.Tensor)(args[0]).In(s))[0])}
			})
			id = mc.Values[int]((*mc.Tensor)(g.Run(inner(mc.Scalar(0).In(s)).Scope(), model, 1)))[0]
		}); err != nil {
			return err
		}
		if slices.Contains(o.Stops, id) || !take(id) {
			break
		}
	}
	return nil
}

// Logits returns the scores of the next token after each of the ids.
func (d *Decoder) Logits(ctx context.Context, ids []int) (logits [][]float32, err error) {
	if err := d.network.checkIDs(ids, 0); err != nil {
		return nil, err
	}
	caches, free := d.newCaches()
	defer free()
	for part := range slices.Chunk(ids, turnTokens) {
		if err := compute(ctx, func(s *mc.Scope) {
			all := mc.Values[float32](d.network.logits(d.hidden(asRow(part).In(s), caches)))
			logits = slices.AppendSeq(logits, slices.Chunk(all, d.network.Vocabulary))
		}); err != nil {
			return nil, err
		}
	}
	return logits, nil
}

func asRow(ids []int) *mc.Tensor { return mc.FromSlice(ids, 1, len(ids)) }

func (d *Decoder) newCaches() (caches []*mc.KVCache, free func()) {
	for i := range d.network.Layers {
		window := 0
		if d.network.Windows != nil {
			window = d.network.Windows[i]
		}
		caches = append(caches, mc.NewKVCache(window, 0))
	}
	return caches, func() {
		for _, cache := range caches {
			(*kvcache.Cache)(cache).Release()
		}
	}
}
