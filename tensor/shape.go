package tensor

import (
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/internal/fault"
)

const (
	// MaxDims is the most dimensions that a tensor can have.
	MaxDims = 32
	// MaxElements bounds the product of a shape's non-zero lengths.
	MaxElements = 1 << 56
)

// Shape holds the length of each dimension. Shapes are shared, so never change one.
type Shape []int

// Size returns the number of elements.
func (s Shape) Size() int {
	size := 1
	for _, n := range s {
		size *= n
	}
	return size
}

// Equal reports whether the shapes are the same.
func (s Shape) Equal(other Shape) bool { return slices.Equal(s, other) }

// With returns a copy of s in which axis has length n.
func (s Shape) With(axis, n int) Shape {
	changed := slices.Clone(s)
	changed[axis] = n
	return changed
}

// String prints the shape as a Python tuple.
func (s Shape) String() string {
	parts := make([]string, len(s))
	for i, n := range s {
		parts[i] = strconv.Itoa(n)
	}
	if len(s) == 1 {
		return "(" + parts[0] + ",)"
	}
	return "(" + strings.Join(parts, ", ") + ")"
}

// Check raises an error, naming what, unless a tensor can have this shape.
func (s Shape) Check(what string) {
	if len(s) > MaxDims {
		fault.Raise(fault.Value, "%s has %d dimensions, but the limit is %d", what, len(s), MaxDims)
	}
	size := 1
	for _, n := range s {
		if n < 0 {
			fault.Raise(fault.Value, "%s must have no negative length, got %v", what, s)
		}
		if n > MaxElements/size {
			fault.Raise(fault.Value, "%s is too large: %v has more than 2**56 elements", what, s)
		}
		size *= max(n, 1)
	}
}

// BroadcastShapes returns the shape that a and b broadcast to, if there is one.
func BroadcastShapes(a, b Shape) (result Shape, ok bool) {
	if len(a) < len(b) {
		a, b = b, a
	}
	result = slices.Clone(a)
	tail := result[len(a)-len(b):]
	for i, n := range b {
		if tail[i] == 1 {
			tail[i] = n
		} else if n != 1 && n != tail[i] {
			return nil, false
		}
	}
	return result, true
}

// Geometry is a dtype, a shape and strides, made once and shared by many tensors.
type Geometry struct {
	dtype      DType
	contiguous bool
	size       int
	shape      Shape
	strides    []int
}

// NewGeometry returns the geometry of a row-major tensor.
func NewGeometry(dtype DType, shape Shape) *Geometry {
	strides := make([]int, len(shape))
	step := 1
	for axis := len(shape) - 1; axis >= 0; axis-- {
		strides[axis] = step
		step *= shape[axis]
	}
	return &Geometry{dtype: dtype, contiguous: true, size: step, shape: shape, strides: strides}
}

func stridedGeometry(dtype DType, shape Shape, strides []int) *Geometry {
	contiguous, step := true, 1
	for axis := len(shape) - 1; axis >= 0; axis-- {
		contiguous = contiguous && (shape[axis] == 1 || strides[axis] == step)
		step *= shape[axis]
	}
	return &Geometry{dtype: dtype, contiguous: contiguous || step == 0, size: step, shape: shape, strides: strides}
}

// DType returns the type of the elements.
func (g *Geometry) DType() DType { return g.dtype }

// Shape returns the length of each dimension.
func (g *Geometry) Shape() Shape { return g.shape }

// Strides returns the step of each dimension, in elements.
func (g *Geometry) Strides() []int { return g.strides }

// NDim returns the number of dimensions.
func (g *Geometry) NDim() int { return len(g.shape) }

// Size returns the number of elements.
func (g *Geometry) Size() int { return g.size }

// Bytes returns the size of the elements, laid out row-major.
func (g *Geometry) Bytes() int { return g.size * g.dtype.Size() }

// IsContiguous reports whether the elements lie row-major without gaps.
func (g *Geometry) IsContiguous() bool { return g.contiguous }
