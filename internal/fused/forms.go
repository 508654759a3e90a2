package fused

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// These state the fused ops in primitives. A device's compiler lays out weights itself, so they are only grouped there.

// product is multiply in primitives.
func product(x, weight *prim.Node, summed bool, bias *prim.Node) *prim.Node {
	matrix := weight.Reshape(weight.Shape[0]*weight.Shape[1], weight.Shape[2])
	if !summed {
		matrix = matrix.T()
	}
	lead := tensor.Shape(x.Shape[:len(x.Shape)-1])
	rows := x.Reshape(lead.Size(), matrix.Shape[0]).MatMul(matrix, prim.Float32)
	if bias != nil {
		rows = rows.Add(bias.Reshape(bias.Size()))
	}
	return rows.Reshape(slices.Concat(lead, matrix.Shape[1:])...)
}

func (a Activation) form(x *prim.Node) *prim.Node {
	var gate *prim.Node
	switch a {
	case ReLU:
		return prim.Map(prim.Maximum, x, 0)
	case GELU:
		gate = prim.Map(prim.Erfc, x.Mul(-1/math.Sqrt2)).Mul(0.5)
	default:
		gate = x.Mul(x).Mul(kernel.GELUTanhCubic).Add(1).Mul(x).Mul(-2 * kernel.GELUTanhScale).Exp().Add(1).Into(1)
	}
	return prim.Where(gate.Eq(0), 0, x.Mul(gate))
}

func attentionHalfForm(l form.Local, at prim.Attention) []*prim.Node {
	x, output, byHead := l.Node(0), l.Node(3), []int{0, 2, 1, 3}
	batch, tokens, heads, width := x.Shape[0], x.Shape[1], output.Shape[0], output.Shape[1]
	split := product(x, l.Node(1), false, l.Node(2)).Reshape(batch, tokens, heads, 3*width).Permute(byHead)
	third := func(i int) *prim.Node {
		return split.Region([]int{0, 0, 0, i * width}, []int{batch, heads, tokens, width})
	}
	at.Query, at.Key, at.Value, at.Bias, at.Allowed = third(0), third(1), third(2), l.Node(4), l.Node(5)
	var results []*prim.Node
	if l.In[6].Valid() {
		results = throughCache(l, 6, at)
	} else {
		results = append(results, at.Result())
	}
	results[0] = product(results[0].Permute(byHead).Reshape(batch, tokens, heads*width), output, true, nil)
	return results
}

func addAndNormForm(l form.Local, normalize bool, n kernel.Norm) []*prim.Node {
	sum := l.Node(0)
	if addend := l.Node(1); addend != nil {
		if bias := l.As(2, tensor.Float32); bias != nil {
			addend = addend.Add(bias)
		}
		sum = sum.Add(addend)
	}
	if !normalize {
		return []*prim.Node{sum, sum}
	}
	x, mean := sum, func(x *prim.Node) *prim.Node { return x.Sum(2).Div(x.Shape[2]) }
	if n.Centered {
		x = x.Sub(mean(x))
	}
	x = x.Mul(mean(x.Mul(x)).Add(n.Eps).Sqrt().Into(1))
	if gain := l.As(3, tensor.Float32); gain != nil {
		x = x.Mul(gain)
	}
	if offset := l.As(4, tensor.Float32); offset != nil {
		x = x.Add(offset)
	}
	return []*prim.Node{x, sum}
}
