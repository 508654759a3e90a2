package tensor

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
)

// Contiguous returns d if it is row-major, and otherwise a copy that is.
func (s *Stream) Contiguous(d Dense) Dense {
	if d.contiguous {
		return d
	}
	return s.Clone(d)
}

// Clone returns a row-major copy of d.
func (s *Stream) Clone(d Dense) Dense {
	out := s.New(d.dtype, d.shape)
	s.Copy(out, d)
	return out
}

var copyLoops = [...]kernel.Loop{
	1: copyLoop[uint8](), 2: copyLoop[uint16](), 4: copyLoop[uint32](), 8: copyLoop[uint64](),
}

func copyLoop[T any]() kernel.Loop { return kernel.Unary(func(out, a []T) { copy(out, a) }) }

// Copy writes src, broadcast and cast, into dst. They must not overlap.
func (s *Stream) Copy(dst, src Dense) {
	if s.Device != CPU {
		s.write(dst, s.node(src))
		return
	}
	if src.dtype == dst.dtype && src.shape.Equal(dst.shape) && dst.strideFromEnd(1) == 1 {
		if axis := src.transposedAxis(); axis >= 0 {
			s.copyTransposed(dst, src, axis)
			return
		}
	}
	s.Map(&Elementwise{Loop: conversionLoop(dst.dtype, src.dtype), In: [3]DType{src.dtype}, Out: dst.dtype}, dst, src)
}

// block is rows of evenly spaced elements in memory. Strides count elements.
type block struct {
	first       unsafe.Pointer
	row, column int
}

func asMatrix[T kernel.Number](b block) kernel.Matrix[T] {
	return kernel.Matrix[T]{First: (*T)(b.first), Row: b.row, Column: b.column}
}

// copyBlock moves elements of the given size.
func copyBlock(size, rows, columns int, dst, src block) {
	switch size {
	case 1:
		copyElements(rows, columns, asMatrix[uint8](dst), asMatrix[uint8](src), kernel.Fill)
	case 2:
		copyElements(rows, columns, asMatrix[uint16](dst), asMatrix[uint16](src), kernel.Fill)
	case 4:
		if dst.column == 1 && src.row == 1 && src.column > 1 {
			kernel.Float32.Matrices.Gather(rows, columns, asMatrix[float32](dst), asMatrix[float32](src))
		} else {
			copyElements(rows, columns, asMatrix[float32](dst), asMatrix[float32](src), kernel.Float32.Fill)
		}
	default:
		copyElements(rows, columns, asMatrix[uint64](dst), asMatrix[uint64](src), kernel.Fill)
	}
}

func copyElements[T kernel.Number](rows, columns int, dst, src kernel.Matrix[T], fill func([]T, T)) {
	// Shorter rows are not worth a call each.
	const shortRow = 8
	if dst.Column != 1 || columns < shortRow || (src.Column != 0 && src.Column != 1) {
		kernel.CopyElements(rows, columns, dst, src)
		return
	}
	for i := range rows {
		out, from := unsafe.Slice(dst.From(i, 0).First, columns), src.From(i, 0).First
		if src.Column == 0 {
			fill(out, *from)
		} else {
			copy(out, unsafe.Slice(from, columns))
		}
	}
}

// transposedAxis returns d's contiguous axis, if d is large and walking it in
// row-major order would use one element of each cache line. Otherwise it returns -1.
func (d Dense) transposedAxis() int {
	const shortAxis = 8
	if d.contiguous || d.size <= tileElements || d.shape[d.NDim()-1] < shortAxis || d.strideFromEnd(1) <= 1 {
		return -1
	}
	for axis, stride := range d.strides {
		if stride == 1 && d.shape[axis] >= shortAxis {
			return axis
		}
	}
	return -1
}

// copyTransposed works in squares that span the given axis and the last, and fit the first-level cache.
func (s *Stream) copyTransposed(dst, src Dense, axis int) {
	const side = 64
	last, size := src.NDim()-1, src.dtype.Size()
	grid := src.shape.With(axis, parallel.CeilDiv(src.shape[axis], side))
	grid[last] = parallel.CeilDiv(src.shape[last], side)
	s.ForRange(grid.Size(), src.size/grid.Size(), func(start, stop int) {
		for item := start; item < stop; item++ {
			to, from := block{dst.Pointer(), dst.strides[axis], 1}, block{src.Pointer(), 1, src.strides[last]}
			var rows, columns int
			for i, rest := last, item; i >= 0; i, rest = i-1, rest/grid[i] {
				index := rest % grid[i]
				switch i {
				case axis:
					index *= side
					rows = min(side, src.shape[i]-index)
				case last:
					index *= side
					columns = min(side, src.shape[i]-index)
				}
				to.first = unsafe.Add(to.first, index*dst.strides[i]*size)
				from.first = unsafe.Add(from.first, index*src.strides[i]*size)
			}
			copyBlock(size, rows, columns, to, from)
		}
	})
}
