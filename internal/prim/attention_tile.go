package prim

import "math"

// Tile is an attention that has only some of its keys.
type Tile struct {
	Attention
	// Hidden says that no query sees any of them, so that only what is not finite counts.
	Hidden bool
	// Peak is each query's highest score so far, and Total the sum of e^(score - Peak).
	Peak, Total *Node
}

// poison is NaN where a sum along some axes has a term that is not finite, and 0 elsewhere.
func poison(n *Node, dtype DType, fromEnd ...int) *Node {
	for i := range fromEnd {
		fromEnd[i] = len(n.Shape) - fromEnd[i]
	}
	return n.As(dtype).Mul(0).Sum(fromEnd...)
}

// Onward returns the result, the peak and the total once the tile's keys are taken in too.
func (t Tile) Onward(result *Node) (next, peak, total *Node) {
	if t.Hidden {
		return result.Add(poison(t.Value, result.DType, 2)), t.Peak, t.Total
	}
	scores, last, never := t.scores(), len(result.Shape)-1, math.Inf(-1)
	peak = Map(Maximum, t.Peak, scores.Fold(Maximum, never, last))
	blind := peak.Eq(never)
	from := Where(blind, 0, peak)
	weights, earlier := scores.Sub(from).Exp(), t.Total.Mul(t.Peak.Sub(from).Exp())
	total = earlier.Add(weights.Sum(last))
	divisor := Where(blind, 1, total)
	return result.Mul(earlier.Div(divisor)).Add(t.times(t.dropped(weights.Div(divisor)), t.Value)), peak, total
}

// Shares returns the tile's share of the three gradients, or what broadcasts to that. Peak and Total are those of all
// the keys, and dots has the product of each result with its gradient.
func (t Tile) Shares(grad, dots *Node) []*Node {
	dtype := dots.DType
	if t.Hidden {
		ofQueries, ofKeys := dots.Mul(0), poison(t.Value, dtype, 1)
		return []*Node{
			ofQueries.Add(poison(ofKeys, dtype, 2)).Add(poison(t.Key, dtype, 2)),
			ofKeys.Add(poison(ofQueries, dtype, 2)).Add(poison(t.Query, dtype, 2)),
			poison(grad, dtype, 2).Add(poison(t.Total, dtype, 2)),
		}
	}
	blind := t.Peak.Eq(math.Inf(-1))
	weights := t.scores().Sub(Where(blind, 0, t.Peak)).Exp().Div(Where(blind, 1, t.Total))
	return t.gradsGiven(weights, t.weightGrads(grad).Sub(dots), grad)
}
