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

// A larger part of a vector of floats is likely a weight in a bucket, which stays put.
const longestVectorWindow = 1 << 12

// window returns a Slice or an Update of a block of n. If a loop is likely to slide the block along an axis, as it does
// a token or a batch, its position there is an operand.
func (v View) window(n *Node, b block, at func(corner []int, position ...*Node) *Node) *Node {
	fixed := at(b.corner)
	inBucket := n.DType.IsFloat() && len(n.Shape) == 1 && (Type{Shape: b.shape}).Size() > longestVectorWindow
	if !v.Kept || n.IsFill() || inBucket {
		return fixed
	}
	for axis, length := range b.shape {
		if b.whole[axis] >= windowsPerAxis*length {
			corner := slices.Clone(b.corner)
			corner[axis] = RunTime
			sliding := at(corner, Position(b.corner[axis]))
			// A digest must not depend on when n was computed.
			sliding.Digest = fixed.Digest
			return sliding
		}
	}
	return fixed
}
