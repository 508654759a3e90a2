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

// strideFromEnd returns the stride of an axis, counted from 1 at the last, once g is broadcast.
func (g *Geometry) strideFromEnd(back int) int {
	if axis := g.NDim() - back; axis >= 0 && g.shape[axis] != 1 {
		return g.strides[axis]
	}
	return 0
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
	runs := mergeAxes(nil, g, g.shape)
	strides := make([]int, len(shape))
	run, used := len(runs)-1, 1
	for axis := len(shape) - 1; axis >= 0; axis-- {
		if shape[axis] == 1 {
			continue
		}
		strides[axis] = runs[run].stride * used
		used *= shape[axis]
		if runs[run].length%used != 0 {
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

// mergeAxes returns g, broadcast to shape, as at least one span. It reuses buffer.
func mergeAxes(buffer []span, g *Geometry, shape Shape) []span {
	spans := buffer[:0]
	for axis, n := range shape {
		last, stride := len(spans)-1, g.strideFromEnd(len(shape)-axis)
		switch {
		case n == 1:
		case last >= 0 && spans[last].stride == n*stride:
			spans[last] = span{spans[last].length * n, stride}
		default:
			spans = append(spans, span{n, stride})
		}
	}
	if len(spans) == 0 {
		spans = append(spans, span{1, 1})
	}
	return spans
}
