package autoplan

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/internal/op/ref"
)

// recipe returns the usual choices: the batch is cut on one mesh dim, and the matrices on another as in Megatron.
// Either may be -1.
func (g *graph) recipe(shape []int, batchDim, tensorDim int) choices {
	chosen := choices{}
	cut := func(v *value, dim, axis int) layout {
		if dim < 0 || axis >= v.spec.NDim() || v.spec.Shape[axis] < shape[dim] {
			return 0
		}
		return layout(0).with(dim, firstShard+axis)
	}
	for _, v := range g.inputs {
		// Too few rows of tokens are cut along the sequence.
		chosen[v] = cut(v, batchDim, 0)
		if chosen[v] == 0 && v.spec.DType.IsInteger() {
			chosen[v] = cut(v, batchDim, 1)
		}
	}
	// A matrix is cut by its features, unless its input has come from one that is. Then it is cut the other way.
	isCut := map[*value]bool{}
	var table *value
	for _, n := range g.nodes {
		follows := slices.ContainsFunc(n.operands, func(v *value) bool { return isCut[v] })
		weights, features := n.matrix()
		if features >= 0 && weights.spec.Shape.Size() == weights.weight.spec.Shape.Size() {
			axis := features
			if follows {
				axis = map[bool]int{true: 1, false: features - 1}[features == 0]
			}
			own := map[bool]int{true: 1 - axis, false: axis}[weights.isFlipped]
			if _, isChosen := chosen[weights.weight]; !isChosen {
				chosen[weights.weight] = cut(weights.weight, tensorDim, own)
			}
			for _, v := range n.operands {
				if v.weight != nil && v.spec.NDim() == 1 {
					chosen[v.weight] = n.biasLayout(v, cut(weights, tensorDim, axis))
				}
			}
			follows = !follows
		} else if n.op == ref.RoutedFeedForward {
			// The experts, which are the last two operands, go where the tokens are cut if they are.
			for _, v := range n.operands[len(n.operands)-2:] {
				if v.weight != nil {
					chosen[v.weight] = cmp.Or(cut(v.weight, batchDim, 0), cut(v.weight, tensorDim, 0))
				}
			}
			follows = false
		} else if weights != nil && n.op == ref.Embedding &&
			(table == nil || weights.spec.Bytes() > table.spec.Bytes()/2) {
			// A table of positions is much smaller than the vocabulary, and stays whole.
			table, chosen[weights.weight] = weights, cut(weights.weight, tensorDim, 0)
		}
		for _, v := range n.results {
			isCut[v] = follows
		}
	}
	return chosen
}
