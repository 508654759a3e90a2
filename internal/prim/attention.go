package prim

import "math"

// Attention is scaled dot-product attention over stacks of matrices. Query, Key and Value have one dtype, in which
// the products take their operands, so that 16-bit ones reach a GPU's tensor cores. All else is in float32 at least.
type Attention struct {
	Query, Key, Value *Node
	Scale             float64
	// Bias, if set, is added to the scores. Then Fill replaces those that are not Allowed, if that is set.
	Bias, Allowed *Node
	Fill          float64
	// With a Position, attention is causal: query i sees the keys up to Position + i.
	Position Operand
	// Blind is each weight of a query whose scores are all -Inf.
	Blind float64
	// Drop, if set, applies dropout to the weights or to their gradient.
	Drop func(*Node) *Node
}

func (a Attention) times(x, y *Node) *Node {
	dtype := a.Query.DType
	return x.As(dtype).MatMul(y.As(dtype), max(dtype, Float32))
}

func (a Attention) dropped(x *Node) *Node {
	if a.Drop == nil {
		return x
	}
	return a.Drop(x)
}

// scores returns them with the masks applied.
func (a Attention) scores() *Node {
	scores, never := a.times(a.Query, a.Key.T()).Mul(a.Scale), math.Inf(-1)
	last := len(scores.Shape) - 1
	if a.Bias != nil {
		scores = scores.Add(a.Bias.As(scores.DType))
	}
	if a.Allowed != nil {
		scores = Where(a.Allowed, scores, a.Fill)
	}
	matrix := scores.Shape[last-1:]
	if a.Position != nil {
		scores = Where(Positions(matrix, 1).Le(Positions(matrix, 0).Add(a.Position)), scores, never)
	}
	return scores
}

// weights returns each query's share of each key, before dropout.
func (a Attention) weights() *Node {
	scores, never := a.scores(), math.Inf(-1)
	last := len(scores.Shape) - 1
	peak := scores.Fold(Maximum, never, last)
	blind := peak.Eq(never)
	weights := scores.Sub(Where(blind, 0, peak)).Exp()
	weights = weights.Div(Where(blind, 1, weights.Sum(last)))
	if a.Blind != 0 {
		return Where(blind, a.Blind, weights)
	}
	return weights
}

// Result returns each query's blend of the values.
func (a Attention) Result() *Node {
	if a.takesFlash() {
		return a.flash()[0]
	}
	return a.plainResult()
}

func (a Attention) plainResult() *Node { return a.times(a.dropped(a.weights()), a.Value) }

// Grads returns the gradients of the query, the key and the value, given that of the result.
func (a Attention) Grads(grad *Node) []*Node {
	if a.takesFlash() {
		return a.flash(grad)
	}
	return a.plainGrads(grad)
}

func (a Attention) plainGrads(grad *Node) []*Node {
	weights, ofWeights := a.weights(), a.weightGrads(grad)
	return a.gradsGiven(weights, ofWeights.Sub(ofWeights.Mul(weights).Sum(len(weights.Shape)-1)), grad)
}

func (a Attention) weightGrads(grad *Node) *Node { return a.dropped(a.times(grad, a.Value.T())) }

// gradsGiven takes the weights, and their gradient less its weighted mean.
func (a Attention) gradsGiven(weights, centred, grad *Node) []*Node {
	// The scale comes last, since it could make a float16 underflow.
	ofScores := weights.Mul(centred).As(a.Query.DType)
	return []*Node{
		a.times(ofScores, a.Key).Mul(a.Scale),
		a.times(ofScores.T(), a.Query).Mul(a.Scale),
		a.times(a.dropped(weights).T(), grad),
	}
}
