package prim

import (
	"encoding/binary"
	"slices"
)

// RunTime stands, in the corner of a Slice or an Update, for the position that is its last operand: a 0-d int64.
const RunTime = -1

// Position returns an index as an operand of its program, so that another needs no new compilation.
func Position(index int) *Node {
	return NewHost(Type{DType: Int64}, binary.NativeEndian.AppendUint64(nil, uint64(index)))
}

// UpdatedAt returns n with part from a run-time position on, along one axis.
func (n *Node) UpdatedAt(axis int, position, part *Node) *Node {
	corner := make([]int, len(n.Shape))
	corner[axis] = RunTime
	return n.Updated(corner, part, position)
}

// A window is a block that takes at most this share of an axis.
const windowsPerAxis = 8

// window returns the corner of a block of n and, if a loop is likely to slide the block along an axis, as it
// does a token or a batch, the run-time position there. Vectors of floats are buckets, whose parts stay put.
func (v View) window(n *Node, b block) (corner []int, position []*Node) {
	if !v.Kept || n.IsFill() || n.DType.IsFloat() && len(n.Shape) == 1 {
		return b.corner, nil
	}
	for axis, length := range b.shape {
		if b.whole[axis] >= windowsPerAxis*length {
			corner = slices.Clone(b.corner)
			corner[axis] = RunTime
			return corner, []*Node{Position(b.corner[axis])}
		}
	}
	return b.corner, nil
}
