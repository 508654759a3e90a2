package tensor

// Window is a Region of row-major tensors of one geometry, worked out once.
type Window struct {
	geometry *Geometry
	shift    int
}

// Window returns the block of g, which is contiguous, with the given corner and shape.
func (g *Geometry) Window(corner []int, shape Shape) Window {
	region := Dense{Geometry: g}.Region(corner, shape)
	return Window{region.Geometry, region.offset}
}

// Through returns a view of d, which must be contiguous and have the shape and dtype that w was made for.
func (d Dense) Through(w Window) Dense {
	d.Geometry = w.geometry
	d.offset += w.shift
	return d
}
