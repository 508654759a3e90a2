// Package region relates boxes of a tensor to runs of their elements in row-major order.
package region

import (
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/tensor"
)

// Box is a block of a tensor.
type Box struct {
	// Corner is the global index of the first element.
	Corner []int
	Shape  tensor.Shape
}

// Whole returns the box that covers a shape.
func Whole(shape tensor.Shape) Box { return Box{make([]int, len(shape)), shape} }

// Size returns the number of elements.
func (b Box) Size() int { return b.Shape.Size() }

// Meets reports whether the boxes share an element.
func (b Box) Meets(other Box) bool {
	for axis, start := range b.Corner {
		if max(start, other.Corner[axis]) >= min(start+b.Shape[axis], other.Corner[axis]+other.Shape[axis]) {
			return false
		}
	}
	return true
}

// Overlap returns the box that both hold. They must meet.
func (b Box) Overlap(other Box) Box {
	both := Box{make([]int, len(b.Shape)), make(tensor.Shape, len(b.Shape))}
	for axis, start := range b.Corner {
		both.Corner[axis] = max(start, other.Corner[axis])
		both.Shape[axis] = min(start+b.Shape[axis], other.Corner[axis]+other.Shape[axis]) - both.Corner[axis]
	}
	return both
}

// Run returns, in order, the few boxes that make up b's elements from start to stop.
func (b Box) Run(start, stop int) (boxes []Box) {
	for start < stop {
		part := Box{slices.Clone(b.Corner), slices.Clone(b.Shape)}
		for axis, stride := 0, b.Size(); axis < len(b.Shape); axis++ {
			stride /= b.Shape[axis]
			at := start / stride % b.Shape[axis]
			part.Corner[axis], part.Shape[axis] = b.Corner[axis]+at, 1
			if start%stride == 0 && stop-start >= stride {
				part.Shape[axis] = min((stop-start)/stride, b.Shape[axis]-at)
				break
			}
		}
		boxes = append(boxes, part)
		start += part.Size()
	}
	return boxes
}

// Stretch returns how many of b's elements at a time are neighbours in a row-major tensor of a shape.
func (b Box) Stretch(shape tensor.Shape) int {
	count := 1
	for axis, n := range slices.Backward(b.Shape) {
		if count *= n; n != shape[axis] {
			break
		}
	}
	return count
}

// IndexIn returns the place, in a row-major tensor of a shape, of b's element i.
func (b Box) IndexIn(shape tensor.Shape, i int) (index int) {
	stride := 1
	for axis, n := range slices.Backward(b.Shape) {
		index += (b.Corner[axis] + i%n) * stride
		i, stride = i/n, stride*shape[axis]
	}
	return index
}

// Part is a box with its data.
type Part struct {
	Box
	Data tensor.Dense
}

// View returns the data of a box inside p.
func (p Part) View(inner Box) tensor.Dense {
	corner := slices.Clone(inner.Corner)
	for axis := range corner {
		corner[axis] -= p.Corner[axis]
	}
	return p.Data.Region(corner, inner.Shape)
}

// Bytes returns the memory of a contiguous tensor.
func Bytes(d tensor.Dense) []byte { return unsafe.Slice((*byte)(d.Pointer()), d.Bytes()) }

// Memory returns the bytes of a run, if it meets just one of the parts and is unbroken there.
func Memory(run []Box, parts []Part) ([]byte, bool) {
	var first unsafe.Pointer
	length := 0
	for _, part := range parts {
		if !slices.ContainsFunc(run, part.Meets) {
			continue
		}
		if length > 0 {
			return nil, false
		}
		for _, box := range run {
			if !part.Meets(box) || part.Overlap(box).Size() != box.Size() {
				return nil, false
			}
			view := part.View(box)
			if length == 0 {
				first = view.Pointer()
			}
			if !view.IsContiguous() || uintptr(view.Pointer()) != uintptr(first)+uintptr(length) {
				return nil, false
			}
			length += view.Bytes()
		}
	}
	return unsafe.Slice((*byte)(first), length), length > 0
}

// Pair calls visit with each block that a run shares with a part, as a view of
// flat, which is a vector of the run's elements, and as a view of the part.
func Pair(s *tensor.Stream, run []Box, flat tensor.Dense, parts []Part, visit func(inRun, inPart tensor.Dense)) {
	start := 0
	for _, box := range run {
		mine := Part{box, s.Reshape(flat.Slice(0, start, box.Size(), 1), box.Shape)}
		for _, part := range parts {
			if part.Meets(box) {
				both := part.Overlap(box)
				visit(mine.View(both), part.View(both))
			}
		}
		start += box.Size()
	}
}
