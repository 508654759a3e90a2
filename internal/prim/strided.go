package prim

import (
	"cmp"
	"slices"
)

// View picks elements out of an array by their row-major index: Offset, plus a stride for each step along an axis.
type View struct {
	Offset         int
	Shape, Strides []int
	// Kept says that the array outlasts a program, so that the next may view it at another offset.
	Kept bool
}

// block is a View as a region of the array in another shape, which is what compilers simplify best.
type block struct {
	whole, corner, shape []int
	// moving has the view's axes that step through the array, by falling stride.
	moving []int
	// flipped has the axes of the region that the view walks backwards.
	flipped []int
}

// asBlock fails unless each stride divides the one above it, and no axis runs over into that one.
func (v View) asBlock(size int) (b block, ok bool) {
	first := v.Offset
	step := func(axis int) int { return max(v.Strides[axis], -v.Strides[axis]) }
	for axis, n := range v.Shape {
		if n > 1 && v.Strides[axis] != 0 {
			b.moving = append(b.moving, axis)
			first += min(v.Strides[axis], 0) * (n - 1)
		}
	}
	slices.SortFunc(b.moving, func(x, y int) int { return cmp.Compare(step(y), step(x)) })
	for i, axis := range b.moving {
		stride := step(axis)
		if size%stride != 0 || first/stride+v.Shape[axis] > size/stride {
			return b, false
		}
		b.whole = append(b.whole, size/stride)
		b.corner = append(b.corner, first/stride)
		b.shape = append(b.shape, v.Shape[axis])
		if v.Strides[axis] < 0 {
			b.flipped = append(b.flipped, i)
		}
		size, first = stride, first%stride
	}
	if size > 1 {
		b.whole = append(b.whole, size)
		b.corner = append(b.corner, first)
		b.shape = append(b.shape, 1)
	}
	return b, true
}

// covers reports whether the view is all of an array of that size, in order.
func (v View) covers(size int) bool {
	step := 1
	for axis, n := range slices.Backward(v.Shape) {
		if n != 1 && v.Strides[axis] != step {
			return false
		}
		step *= n
	}
	return step == size
}

// indices returns the row-major index of each element, as a vector.
func (v View) indices() *Node {
	index := Full(Int64, v.Shape, v.Offset)
	for axis, stride := range v.Strides {
		index = index.Add(Positions(v.Shape, axis).Mul(stride))
	}
	return index.Reshape(index.Size())
}

// Read returns the elements of n that a view, which is not empty, picks.
func (n *Node) Read(v View) *Node {
	if v.covers(n.Size()) {
		return n.Reshape(v.Shape...)
	}
	b, ok := v.asBlock(n.Size())
	if !ok {
		return n.Reshape(n.Size()).Take(v.indices()).Reshape(v.Shape...)
	}
	order, unrepeated := sequence(0, len(b.moving)), slices.Repeat([]int{1}, len(v.Shape))
	slices.SortFunc(order, func(x, y int) int { return cmp.Compare(b.moving[x], b.moving[y]) })
	for _, axis := range b.moving {
		unrepeated[axis] = v.Shape[axis]
	}
	region := v.window(n, b, func(corner []int, position ...*Node) *Node {
		return n.Reshape(b.whole...).Region(corner, b.shape, position...)
	}).Flip(b.flipped)
	return region.Reshape(b.shape[:len(b.moving)]...).Permute(order).Reshape(unrepeated...).BroadcastTo(v.Shape)
}

// Written returns n with part in the places that a view, which is not empty and repeats nothing, picks.
func (n *Node) Written(v View, part *Node) *Node {
	if v.covers(n.Size()) {
		return part.Reshape(n.Shape...)
	}
	b, ok := v.asBlock(n.Size())
	if !ok {
		return n.Reshape(n.Size()).Scatter(Put, v.indices(), part.Reshape(part.Size())).Reshape(n.Shape...)
	}
	order := slices.Clone(b.moving)
	for axis := range v.Shape {
		if !slices.Contains(b.moving, axis) {
			order = append(order, axis)
		}
	}
	region := part.Permute(order).Reshape(b.shape...).Flip(b.flipped)
	return v.window(n, b, func(corner []int, position ...*Node) *Node {
		return n.Reshape(b.whole...).Updated(corner, region, position...)
	}).Reshape(n.Shape...)
}
