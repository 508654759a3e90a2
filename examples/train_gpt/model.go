package main

import mc "github.com/meshcast/meshcast"

// The model is written for one device, and has the same state dict as train_gpt.py's.

type config struct {
	vocabulary, length, width, heads, layers int
	dropout                                  float64
}

type attention struct {
	Q, K, V, Out *mc.Linear
	heads        int
}

func (a *attention) forward(x *mc.Tensor) *mc.Tensor {
	shape := x.Shape()
	byHead := func(l *mc.Linear) *mc.Tensor {
		return l.Forward(x).Reshape(shape[0], shape[1], a.heads, -1).PermuteDims(0, 2, 1, 3)
	}
	mixed := byHead(a.Q).ScaledDotProductAttention(byHead(a.K), byHead(a.V), mc.WithIsCausal(true))
	return a.Out.Forward(mixed.PermuteDims(0, 2, 1, 3).Reshape(shape...))
}

type block struct {
	Norm1     *mc.LayerNorm
	Attention attention
	Norm2     *mc.LayerNorm
	Up, Down  *mc.Linear
	Dropout   mc.Dropout
}

func (b *block) forward(x *mc.Tensor) *mc.Tensor {
	x = x.Add(b.Dropout.Forward(b.Attention.forward(b.Norm1.Forward(x))))
	return x.Add(b.Dropout.Forward(b.Down.Forward(b.Up.Forward(b.Norm2.Forward(x)).GELU())))
}

type gpt struct {
	Tokens, Positions *mc.Embedding
	Blocks            []*block
	Norm              *mc.LayerNorm
	Head              *mc.Linear
}

func newGPT(c config) *gpt {
	g := &gpt{Tokens: mc.NewEmbedding(c.vocabulary, c.width), Positions: mc.NewEmbedding(c.length, c.width)}
	square := func() *mc.Linear { return mc.NewLinear(c.width, c.width, true) }
	for range c.layers {
		g.Blocks = append(g.Blocks, &block{
			Norm1: mc.NewLayerNorm(c.width), Attention: attention{square(), square(), square(), square(), c.heads},
			Norm2: mc.NewLayerNorm(c.width), Up: mc.NewLinear(c.width, 4*c.width, true), Down: mc.NewLinear(4*c.width, c.width, true),
			Dropout: mc.Dropout{P: c.dropout},
		})
	}
	g.Norm, g.Head = mc.NewLayerNorm(c.width), mc.NewLinear(c.width, c.vocabulary, false)
	g.Head.Weight = g.Tokens.Weight.FillNormal(0, 0.05)
	g.Positions.Weight.FillNormal(0, 0.05)
	return g
}

func (g *gpt) forward(scope *mc.Scope, ids *mc.Tensor) *mc.Tensor {
	x := g.Tokens.Forward(ids.In(scope)).Add(g.Positions.Forward(mc.Arange(ids.Shape()[1]).In(scope)))
	for _, b := range g.Blocks {
		x = b.forward(x)
	}
	return g.Head.Forward(g.Norm.Forward(x))
}

func plan(sequenceParallel bool) mc.Plan {
	p := mc.Plan{
		"tokens":                   mc.RowWiseParallel,
		"blocks.*.attention.[qkv]": mc.ColWiseParallel,
		"blocks.*.attention.out":   mc.RowWiseParallel,
		"blocks.*.up":              mc.ColWiseParallel,
		"blocks.*.down":            mc.RowWiseParallel,
		"head":                     mc.ColWiseParallel,
	}
	if sequenceParallel {
		p["*norm*"] = mc.SequenceParallel
	}
	return p
}
