package prim

import (
	"math"
	"slices"
)

// FlashCall describes a Flash node, which is one result of cuDNN's attention or of its gradient. The operands are the
// query, the key and the value, as (batch, heads, tokens, width), and for a gradient, that of the result.
type FlashCall struct {
	// Result is 0, or for a gradient, the operand that it is of.
	Result int
	Causal bool
	Scale  float64
}

// FlashCall reads the attributes of a Flash node.
func (n *Node) FlashCall() FlashCall {
	return FlashCall{n.Attributes[0], n.Attributes[1] != 0, math.Float64frombits(uint64(n.Attributes[2]))}
}

// WithoutFlash returns what a Flash node computes, in other primitives.
func (n *Node) WithoutFlash() *Node {
	call := n.FlashCall()
	a := Attention{Query: n.Operands[0], Key: n.Operands[1], Value: n.Operands[2], Scale: call.Scale}
	if call.Causal {
		a.Position = 0
	}
	if len(n.Operands) == 3 {
		return a.plainResult().As(n.DType)
	}
	return a.plainGrads(n.Operands[3])[call.Result].As(n.DType)
}

// takesFlash reports whether flash attention was asked for, and cuDNN has it for this call on an A100 or later.
func (a Attention) takesFlash() bool {
	if !FlashAttention.Load() || a.Query.DType.Size() != 2 || a.Bias != nil || a.Allowed != nil || a.Drop != nil {
		return false
	}
	last := len(a.Query.Shape) - 1
	queries, keys, width := a.Query.Shape[last-1], a.Key.Shape[last-1], a.Query.Shape[last]
	return a.Query.Size() > 0 && queries > 1 && keys > 1 &&
		width%8 == 0 && width <= 128 && width == a.Value.Shape[last] &&
		(a.Position == nil || a.Position == 0 && queries == keys) &&
		float32(a.Scale) > 0 && a.Scale < math.MaxFloat32
}

// flash returns a node for each result: the attention's, or given its gradient, those of its three operands.
func (a Attention) flash(grad ...*Node) (results []*Node) {
	given := append([]*Node{a.Query, a.Key, a.Value}, grad...)
	operands := make([]*Node, len(given))
	for i, n := range given {
		byHead := slices.Concat([]int{1, 1}, n.Shape)[len(n.Shape)-1:]
		batch := n.Size() / Type{Shape: byHead}.Size()
		operands[i] = n.As(a.Query.DType).Reshape(slices.Concat([]int{batch}, byHead)...)
	}
	causal := 0
	if a.Position != nil {
		causal = 1
	}
	for i, like := range given[:1+2*len(grad)] {
		attributes := []int{i, causal, int(math.Float64bits(a.Scale))}
		results = append(results, newNode(Flash, operands[i].Type, attributes, operands...).Reshape(like.Shape...))
	}
	return results
}
