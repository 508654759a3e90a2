package weight

import (
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
)

// decoded returns the float32 weights of blocks, whose last axis has the bytes of one.
func decoded(blocks *prim.Node) *prim.Node {
	last := len(blocks.Shape) - 1
	bytes := func(first, count int) *prim.Node {
		corner, shape := make([]int, last+1), append(blocks.Shape[:last:last], count)
		corner[last] = first
		return blocks.Region(corner, shape).As(prim.Uint32)
	}
	size := blocks.Shape[last] - 2
	codes, scale := bytes(0, size), bytes(size+1, 1).Mul(1<<24).Add(bytes(size, 1).Mul(1<<16)).FromBits(prim.Float32)
	if size == kernel.BlockWidth {
		return codes.Xor(128).As(prim.Float32).Sub(128).Mul(scale)
	}
	return prim.Join(last, codes.And(15), codes.Shr(4)).As(prim.Float32).Sub(8).Mul(scale)
}

// ProductForm is Products for one term, in primitives.
// The product takes its operands in a dtype, and the bias may be nil.
func ProductForm(x, weight, bias *prim.Node, dtype prim.DType) *prim.Node {
	if weight.DType == prim.Uint8 {
		weight = decoded(weight).Reshape(weight.Shape[0], weight.Shape[1]*kernel.BlockWidth)
		weight = weight.Region([]int{0, 0}, []int{weight.Shape[0], x.Shape[1]})
	}
	rows := x.As(dtype).MatMul(weight.As(dtype).T(), max(dtype, prim.Float32))
	if bias == nil {
		return rows
	}
	return rows.Add(bias.Reshape(bias.Size()).As(rows.DType))
}
