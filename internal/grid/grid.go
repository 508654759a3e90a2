// Package grid does the arithmetic of positions in a row-major grid of ranks.
package grid

func stride(shape []int, dim int) int {
	n := 1
	for _, length := range shape[dim+1:] {
		n *= length
	}
	return n
}

// Coordinate returns a position's index along one dim.
func Coordinate(shape []int, position, dim int) int {
	return position / stride(shape, dim) % shape[dim]
}

// Neighbour returns the position that differs from the given one only by its coordinate on dim.
func Neighbour(shape []int, position, dim, coordinate int) int {
	return position + (coordinate-Coordinate(shape, position, dim))*stride(shape, dim)
}
