package prim

import "slices"

func sequence(first, count int) []int {
	all := make([]int, count)
	for i := range all {
		all[i] = first + i
	}
	return all
}

// Reshape returns the elements in another shape.
func (n *Node) Reshape(shape ...int) *Node {
	if slices.Equal(shape, n.Shape) {
		return n
	}
	return newNode(Reshape, Type{n.DType, shape}, nil, n)
}

// Column gives n a last axis of length 1.
func (n *Node) Column() *Node { return n.Reshape(append(slices.Clone(n.Shape), 1)...) }

// Permute returns the array whose axis i is n's axes[i]. The attributes are those axes.
func (n *Node) Permute(axes []int) *Node {
	if slices.IsSorted(axes) {
		return n
	}
	shape := make([]int, len(axes))
	for i, axis := range axes {
		shape[i] = n.Shape[axis]
	}
	return newNode(Transpose, Type{n.DType, shape}, axes, n)
}

// T exchanges the last two axes.
func (n *Node) T() *Node {
	axes := sequence(0, len(n.Shape))
	slices.Reverse(axes[len(axes)-2:])
	return n.Permute(axes)
}

// BroadcastTo repeats n to a shape. The attributes say where each of its axes goes.
func (n *Node) BroadcastTo(shape []int) *Node {
	if slices.Equal(shape, n.Shape) {
		return n
	}
	return newNode(Broadcast, Type{n.DType, shape}, sequence(len(shape)-len(n.Shape), len(n.Shape)), n)
}

// Region returns the block with the given corner, which is its attributes, and shape. See RunTime for the position.
func (n *Node) Region(corner, shape []int, position ...*Node) *Node {
	if slices.Equal(shape, n.Shape) {
		return n
	}
	return newNode(Slice, Type{n.DType, shape}, corner, append([]*Node{n}, position...)...)
}

// At returns the slice at an index of the first axis.
func (n *Node) At(index int) *Node {
	corner := make([]int, len(n.Shape))
	corner[0] = index
	return n.Region(corner, slices.Concat([]int{1}, n.Shape[1:])).Reshape(n.Shape[1:]...)
}

// Flip reverses the axes that are its attributes.
func (n *Node) Flip(axes []int) *Node {
	if len(axes) == 0 {
		return n
	}
	return newNode(Reverse, n.Type, axes, n)
}

// Updated returns n with part in the block at a corner, which is its attributes. See RunTime for the position.
func (n *Node) Updated(corner []int, part *Node, position ...*Node) *Node {
	if slices.Equal(part.Shape, n.Shape) {
		return part
	}
	return newNode(Update, n.Type, corner, append([]*Node{n, part}, position...)...)
}

// Join puts arrays end to end along an axis, which is its only attribute.
func Join(axis int, parts ...*Node) *Node {
	// The time to compile one join grows with the square of its parts.
	const mostParts = 16
	if len(parts) > mostParts {
		var groups []*Node
		for group := range slices.Chunk(parts, mostParts) {
			groups = append(groups, Join(axis, group...))
		}
		return Join(axis, groups...)
	}
	shape := slices.Clone(parts[0].Shape)
	for _, part := range parts[1:] {
		shape[axis] += part.Shape[axis]
	}
	return newNode(Concat, Type{parts[0].DType, shape}, []int{axis}, parts...)
}

// Stack joins arrays of one shape along a new axis.
func Stack(axis int, parts ...*Node) *Node {
	widened := make([]*Node, len(parts))
	for i, part := range parts {
		widened[i] = part.Reshape(slices.Insert(slices.Clone(part.Shape), axis, 1)...)
	}
	return Join(axis, widened...)
}

// Fold combines n along some axes, which keep length 1, from an identity. The attributes are the
// primitive that combines two elements, and then the axes.
func (n *Node) Fold(combine Op, identity Operand, axes ...int) *Node {
	if len(axes) == 0 {
		return n
	}
	kept, shape := slices.Clone(n.Shape), []int(nil)
	for axis, length := range n.Shape {
		if slices.Contains(axes, axis) {
			kept[axis] = 1
		} else {
			shape = append(shape, length)
		}
	}
	attributes := append([]int{int(combine)}, axes...)
	return newNode(Reduce, Type{n.DType, shape}, attributes, n, asNode(identity, n.DType)).Reshape(kept...)
}

// Sum adds along some axes, which keep length 1.
func (n *Node) Sum(axes ...int) *Node { return n.Fold(Add, 0, axes...) }

// MatMul multiplies stacks of matrices whose leading axes are equal, and adds up in the given dtype.
// Its only attribute is 1 if a GPU may use tensor cores, which take 16-bit floats exactly and float32 as TF32.
func (n *Node) MatMul(other *Node, dtype DType) *Node {
	shape := slices.Clone(n.Shape)
	shape[len(shape)-1] = other.Shape[len(shape)-1]
	return newNode(Product, Type{dtype, shape}, []int{n.usesTensorCores()}, n, other)
}

func (n *Node) usesTensorCores() int {
	if n.DType == Float16 || n.DType == BFloat16 || n.DType == Float32 && TF32.Load() {
		return 1
	}
	return 0
}

// Sweep is how a filter moves along one axis to give some Results. The image's elements are first set Spread apart,
// with zeros between and around them, or if Before is negative, with some cut off.
type Sweep struct{ Results, Stride, Before, Spread, Dilation int }

// Convolve slides filters, (out, in a group, rows, columns), over images, (batch, in, rows, columns). Nothing is empty.
// Its attributes are that of MatMul, the groups, and then pairs of strides, spreads, dilations,
// and each axis's two paddings.
func (n *Node) Convolve(filters *Node, rows, columns Sweep) *Node {
	attributes := []int{
		n.usesTensorCores(), n.Shape[1] / filters.Shape[1],
		rows.Stride, columns.Stride, rows.Spread, columns.Spread, rows.Dilation, columns.Dilation,
	}
	for i, s := range []Sweep{rows, columns} {
		covered := (s.Results-1)*s.Stride + (filters.Shape[2+i]-1)*s.Dilation
		attributes = append(attributes, s.Before, covered-s.Before-(n.Shape[2+i]-1)*s.Spread)
	}
	shape := []int{n.Shape[0], filters.Shape[0], rows.Results, columns.Results}
	return newNode(Convolution, Type{n.DType, shape}, attributes, n, filters)
}

// Take returns the slices along the first axis that a vector of indices names. Those out of range are clamped.
func (n *Node) Take(indices *Node) *Node {
	shape := slices.Concat(indices.Shape, n.Shape[1:])
	if n.Size() == 0 || indices.Size() == 0 {
		return Full(n.DType, shape, 0)
	}
	return newNode(Take, Type{n.DType, shape}, nil, n, indices.Column())
}

// Scatter is the reverse of Take, for Put or AddAt. It skips the indices that are out of range.
func (n *Node) Scatter(op Op, indices, slices *Node) *Node {
	if n.Size() == 0 || indices.Size() == 0 {
		return n
	}
	return newNode(op, n.Type, nil, n, indices.Column(), slices)
}

// After returns n, which a failure of the check spoils.
func (n *Node) After(check *Node) *Node { return newNode(Checked, n.Type, nil, n, check) }

// ArgSort returns the int64 indices that sort n along an axis, which is its only attribute.
// Equal elements keep their order.
func (n *Node) ArgSort(axis int) *Node {
	return newNode(ArgSort, Type{Int64, n.Shape}, []int{axis}, n, Positions(n.Shape, axis))
}
