package tensor

import "slices"

func (d Dense) restride(shape Shape, strides []int, shift int) Dense {
	d.Geometry = stridedGeometry(d.dtype, shape, strides)
	d.offset += shift
	return d
}

// Permute returns a view whose axis i is d's axes[i].
func (d Dense) Permute(axes []int) Dense {
	shape, strides := make(Shape, len(axes)), make([]int, len(axes))
	for i, axis := range axes {
		shape[i], strides[i] = d.shape[axis], d.strides[axis]
	}
	return d.restride(shape, strides, 0)
}

// SwapAxes returns a view with two axes exchanged.
func (d Dense) SwapAxes(a, b int) Dense {
	shape, strides := slices.Clone(d.shape), slices.Clone(d.strides)
	shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
	return d.restride(shape, strides, 0)
}

// Slice returns a view of count elements along axis, from start, step apart.
func (d Dense) Slice(axis, start, count, step int) Dense {
	strides := slices.Clone(d.strides)
	strides[axis] *= step
	return d.restride(d.shape.With(axis, count), strides, start*d.strides[axis])
}

// Region returns a view of the block with the given corner and shape.
func (d Dense) Region(corner []int, shape Shape) Dense {
	shift := 0
	for axis, start := range corner {
		shift += start * d.strides[axis]
	}
	if shift == 0 && shape.Equal(d.shape) {
		return d
	}
	return d.restride(shape, d.strides, shift)
}

// Broadcast returns a view in which d is repeated to the given shape.
func (d Dense) Broadcast(shape Shape) Dense {
	if shape.Equal(d.shape) {
		return d
	}
	strides := make([]int, len(shape))
	lead := len(shape) - len(d.shape)
	for axis, n := range d.shape {
		if n != 1 {
			strides[lead+axis] = d.strides[axis]
		}
	}
	return d.restride(shape, strides, 0)
}

// Reshape returns d's elements in a new shape, without a copy where strides allow.
func (s *Stream) Reshape(d Dense, shape Shape) Dense {
	if !d.contiguous {
		if strides, ok := reshapedStrides(d.Geometry, shape); ok {
			return d.restride(shape, strides, 0)
		}
		d = s.Clone(d)
	}
	d.Geometry = NewGeometry(d.dtype, shape)
	return d
}

// reshapedStrides succeeds if each evenly spaced run of g is cut into whole new axes.
func reshapedStrides(g *Geometry, shape Shape) ([]int, bool) {
	runs := mergeAxes(g.shape, g.strides)
	strides := make([]int, len(shape))
	run, used := len(runs)-1, 1
	for axis := len(shape) - 1; axis >= 0; axis-- {
		if shape[axis] == 1 {
			continue
		}
		strides[axis] = runs[run].stride * used
		if used *= shape[axis]; runs[run].length%used != 0 {
			return nil, false
		}
		if used == runs[run].length {
			run, used = run-1, 1
		}
	}
	return strides, true
}

// span is one or more neighbouring axes whose elements are evenly spaced.
type span struct{ length, stride int }

// mergeAxes returns at least one span.
func mergeAxes(shape Shape, strides []int) []span {
	spans := make([]span, 0, max(len(shape), 1))
	for axis, n := range shape {
		last := len(spans) - 1
		switch {
		case n == 1:
		case last >= 0 && spans[last].stride == n*strides[axis]:
			spans[last] = span{spans[last].length * n, strides[axis]}
		default:
			spans = append(spans, span{n, strides[axis]})
		}
	}
	if len(spans) == 0 {
		spans = append(spans, span{1, 1})
	}
	return spans
}
