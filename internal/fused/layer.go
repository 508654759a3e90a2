package fused

import (
	"github.com/meshcast/meshcast/internal/kernel"
)

// Layer is one layer of a transformer. A T names a tensor, and the zero T one that the layer lacks.
type Layer[T any] struct {
	PreNorm       bool
	First, Second Norm[T]
	Attention     Attention[T]
	// These four come from PackWeight.
	QKV, Output, Up, Down                 T
	QKVBias, OutputBias, UpBias, DownBias T
	Activation                            Activation
}

// Norm is a layer norm or a root-mean-square norm over the last axis.
type Norm[T any] struct {
	kernel.Norm
	Gain, Bias T
}

// Attention says how a layer's queries weigh the keys.
type Attention[T any] struct {
	Scale  float64
	Causal bool
	// Bias is added to the scores, and then Fill replaces those that are not Allowed.
	Bias, Allowed T
	// Blind is the weight that a query gives each key if all its scores are -Inf.
	Fill, Blind float64
}

// Activation is the function between the two products of a feed-forward half.
type Activation uint8

// The activations.
const (
	ReLU Activation = iota
	GELU
	GELUTanh
)

// Operand is the position of a tensor among the operands of Transformer. The weights start at 1.
type Operand int

// Numbered returns the layer with a number for each of its tensors.
func (l *Layer[T]) Numbered(number func(T) Operand) Layer[Operand] {
	norm := func(n Norm[T]) Norm[Operand] { return Norm[Operand]{n.Norm, number(n.Gain), number(n.Bias)} }
	at := l.Attention
	return Layer[Operand]{
		PreNorm: l.PreNorm, Activation: l.Activation,
		QKV: number(l.QKV), Output: number(l.Output), Up: number(l.Up), Down: number(l.Down),
		QKVBias: number(l.QKVBias), OutputBias: number(l.OutputBias),
		UpBias: number(l.UpBias), DownBias: number(l.DownBias),
		First: norm(l.First), Second: norm(l.Second),
		Attention: Attention[Operand]{
			Scale: at.Scale, Causal: at.Causal, Fill: at.Fill, Blind: at.Blind,
			Bias: number(at.Bias), Allowed: number(at.Allowed),
		},
	}
}

// Stack is the payload of Transformer. Plans do not depend on a payload, so the plan cache keeps no program alive.
type Stack struct {
	Layers []Layer[Operand]
	// Caches is nil, or has each layer's cache or nil. The caller holds them.
	Caches []Extend
}

// Retain does nothing, since no gradient is recorded.
func (*Stack) Retain() {}

// Release does nothing.
func (*Stack) Release() {}

func (s *Stack) cache(layer int) Extend {
	if s.Caches == nil {
		return nil
	}
	return s.Caches[layer]
}
