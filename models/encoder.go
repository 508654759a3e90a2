package models

import (
	"cmp"
	"context"
	"fmt"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/tokenizer"
)

// Encoder is a BERT, with the pooling that its folder gives for sentence-transformers.
type Encoder struct {
	network   *network
	pooling   pooling
	maxTokens int
	compiled  *mc.Compiled
}

// LoadEncoder reads config.json, the safetensors files and tokenizer.json.
// Without a modules.json, an embedding is the mean of the states.
func LoadEncoder(folder string, options Options) (*Encoder, error) {
	pooled, err := readPooling(folder)
	var read reading
	if err == nil {
		read, err = readReading(folder, pooled.hasModules)
	}
	var n *network
	if err == nil {
		n, err = load(folder, options, read.loadTokenizer, "bert")
	}
	if err != nil {
		return nil, fmt.Errorf("models: loading %s: %w", folder, err)
	}
	pooled.width = min(cmp.Or(pooled.width, n.Width), n.Width)
	maxTokens := cmp.Or(int(min(read.maxTokens, float64(n.Positions))), n.Positions)
	return &Encoder{n, pooled, maxTokens, mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor {
		return []*mc.Tensor{n.bert(in[0], in[1], in[2])}
	})}, nil
}

// Tokenizer returns the model's, or nil.
func (e *Encoder) Tokenizer() *tokenizer.Tokenizer { return e.network.tokenizer }

// Width is the length of an embedding.
func (e *Encoder) Width() int { return e.pooling.width }

// MaxTokens is how much of a text Embed reads.
func (e *Encoder) MaxTokens() int { return e.maxTokens }

// Embed returns a vector for each text. As in sentence-transformers, only the first MaxTokens tokens count.
func (e *Encoder) Embed(ctx context.Context, texts []string) ([][]float32, error) {
	for _, text := range texts {
		if err := e.network.checkText(text); err != nil {
			return nil, err
		}
	}
	ids := make([][]int, len(texts))
	for i, text := range texts {
		if err := ctx.Err(); err != nil {
			return nil, err
		}
		ids[i] = e.network.tokenizer.EncodeWith(text, tokenizer.Options{MaxLength: e.MaxTokens()})
	}
	return e.EmbedTokens(ctx, ids)
}

// EmbedTokens is Embed for ids, which include the special tokens.
func (e *Encoder) EmbedTokens(ctx context.Context, texts [][]int) ([][]float32, error) {
	for _, ids := range texts {
		if err := e.network.checkIDs(ids, 0); err != nil {
			return nil, err
		}
	}
	vectors, width := make([][]float32, len(texts)), e.network.Width
	for b := range pack(texts) {
		var states []float32
		if err := compute(ctx, func(s *mc.Scope) {
			given := func(numbers []int64) *mc.Tensor { return mc.FromSlice(numbers, b.rows, b.length).In(s) }
			states = mc.Values[float32](e.compiled.Call(given(b.ids), given(b.places), given(b.texts))[0])
		}); err != nil {
			return nil, err
		}
		for text, first := range b.starts {
			vectors[text] = e.pooling.of(states[first*width:][:len(texts[text])*width], width)
		}
	}
	return vectors, nil
}
