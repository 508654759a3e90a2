package ops

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// weights returns each query's share of each key before dropout, and what applies that.
func (a attention) weights(l form.Local, global tensor.Shape) (weights *node, drop func(*node) *node) {
	dtype, never, last := a.dtype.Compute(), math.Inf(-1), len(global)-1
	scores := l.As(0, dtype).MatMul(l.As(1, dtype).T(), prim.DType(dtype)).Mul(a.scale)
	own := patch{global, scores.Shape, slices.Concat(l.InBox(0).Corner[:last], []int{0})}
	if mask := l.Node(3); mask != nil && mask.DType == prim.Bool {
		scores = prim.Where(mask, scores, never)
	} else if mask != nil {
		scores = scores.Add(mask.As(scores.DType))
	}
	if matrix := own.shape[last-1:]; a.causal {
		scores = prim.Where(prim.Positions(matrix, 1).Le(prim.Positions(matrix, 0).Add(own.corner[last-1])), scores, never)
	}
	// A query that sees nothing gets zeros.
	peak := peakOf(scores, last)
	blind := peak.Eq(never)
	weights = scores.Sub(prim.Where(blind, 0, peak)).Exp()
	weights = weights.Div(prim.Where(blind, 1, weights.Sum(last)))
	if a.dropout == 0 {
		return weights, func(x *node) *node { return x }
	}
	return weights, drawnAt(l, 4).dropout(own, a.dropout)
}

func (a attention) form(l form.Local, scores tensor.Shape) *node {
	weights, drop := a.weights(l, scores)
	return drop(weights).MatMul(l.As(2, a.dtype.Compute()), weights.DType)
}

func (a attention) gradForm(l form.Local, scores tensor.Shape) []*node {
	weights, drop := a.weights(l, scores)
	dtype := a.dtype.Compute()
	times := func(x, y *node) *node { return x.MatMul(y, weights.DType) }
	grad := l.As(6, dtype)
	ofWeights := drop(times(grad, l.As(2, dtype).T()))
	ofScores := weights.Mul(ofWeights.Sub(ofWeights.Mul(weights).Sum(len(scores) - 1))).Mul(a.scale)
	return []*node{times(ofScores, l.As(1, dtype)), times(ofScores.T(), l.As(0, dtype)), times(drop(weights).T(), grad)}
}
