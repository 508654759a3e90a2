package kernel

import "unsafe"

// Matrix is strided memory. Strides count elements, and may be zero or negative.
type Matrix[T Number] struct {
	First       *T
	Row, Column int
}

// MatrixOf returns the matrix whose first element is data[0].
func MatrixOf[T Number](data []T, row, column int) Matrix[T] {
	return Matrix[T]{unsafe.SliceData(data), row, column}
}

// Transposed returns m with its axes exchanged.
func (m Matrix[T]) Transposed() Matrix[T] { return Matrix[T]{m.First, m.Column, m.Row} }

// From returns the part of m that starts at an element.
func (m Matrix[T]) From(row, column int) Matrix[T] {
	return Matrix[T]{m.at(row, column), m.Row, m.Column}
}

// Shifted returns the matrix with m's strides that lies some elements further on.
func (m Matrix[T]) Shifted(elements int) Matrix[T] {
	return Matrix[T]{step(m.First, elements), m.Row, m.Column}
}

func (m Matrix[T]) at(row, column int) *T { return step(m.First, row*m.Row+column*m.Column) }

func step[T Number](p *T, elements int) *T {
	return (*T)(unsafe.Add(unsafe.Pointer(p), elements*int(unsafe.Sizeof(*p))))
}

// The shapes that the loops of a MatrixSet work in.
const (
	tileRows   = 6
	dotRows    = 2
	dotColumns = 4

	fewestOfEveryOther = 8
)

// MatrixSet holds the loops from which matrix products are made. No count that they take is zero.
type MatrixSet[T Number] struct {
	// lanes is the length of a vector, and panel the most columns in a tile.
	lanes, panel int
	// tile computes tiles that lie side by side in c. It reads b's rows in whole vectors. The bias may be nil.
	tile func(rows, columns, depth, panels int, a *T, aRow, aStep int, b *T, bStep, bPanel int, c *T, cRow int, accumulate bool, bias *T)
	// fetchingTile is tile, and also fetches memory from some bytes ahead of a pointer on, going further at each step.
	// It may be nil, and add with it.
	fetchingTile func(rows, columns, depth, panels int, a *T, aRow, aStep int, b *T, bStep, bPanel int, c *T, cRow int, accumulate bool, bias *T, fetch *byte, ahead, fetchStep int)
	// wholeTile is tile for tileRows rows and packed panels that use every vector, with a depth that is a multiple of
	// fetchSteps. In each fetchSteps it fetches a row of c, and a row of a patch that is as wide. It may be nil.
	wholeTile func(columns, depth, panels int, a *T, aRow, aStep int, b *T, bPanel int, c *T, cRow int, accumulate bool, bias *T, patch *byte, patchStride int)
	add       func(out, a, b []T)
	dots      dotsLoop[T, T]
	// copyRows may fill up the last vector of each row. It may be nil, and so may transpose.
	copyRows func(rows, columns int, dst *T, dstRow int, src *T, srcRow int)
	// copyEveryOther copies at least fewestOfEveryOther columns, which are two apart in src. It may be nil.
	copyEveryOther func(rows, columns int, dst *T, dstRow int, src *T, srcRow int)
	// transpose turns squares, lanes a side, that lie side by side in src, and stacks them in dst.
	transpose func(squares int, dst *T, dstRow int, src *T, srcRow int)

	// Only float32's sets read 16-bit floats.
	Float16, BFloat16 *Widening[T]

	scratch *scratchPool[T]
}

// Burst returns how many multiply-adds the set does in well under a tenth of a second.
func (s *MatrixSet[T]) Burst() int { return s.lanes * s.panel << 21 }

// The matrix loops of the other types. Float64Matrices is portable if Float32 is.
var (
	Float64Matrices = float64Matrices(Float32.Name != portableSet().Name)
	Int64Matrices   = portableMatrices[int64]()
)

func portableMatrices[T Number]() *MatrixSet[T] {
	return &MatrixSet[T]{lanes: 4, panel: 4, tile: portableTile[T], dots: portableDots[T], scratch: new(scratchPool[T])}
}

func portableTile[T Number](
	rows, columns, depth, panels int, a *T, aRow, aStep int, b *T,
	bStep, bPanel int, c *T, cRow int, accumulate bool, bias *T,
) {
	for panel := range panels {
		for i := 0; i < rows; i += 2 {
			pair := min(rows-i, 2)
			totals := twoByFour(depth, step(a, i*aRow), step(a, (i+pair-1)*aRow), aStep, step(b, panel*bPanel), bStep)
			for row := range pair {
				out := unsafe.Slice(step(c, (i+row)*cRow+panel*columns), columns)
				deliver(out, totals[4*row:], accumulate)
				if bias != nil {
					deliver(out, unsafe.Slice(step(bias, panel*columns), columns), true)
				}
			}
		}
	}
}

// twoByFour keeps its totals in variables, because Go never holds an array in registers.
func twoByFour[T Number](depth int, upper, lower *T, aStep int, b *T, bStep int) [8]T {
	var u0, u1, u2, u3, l0, l1, l2, l3 T
	for p := range depth {
		x, y, right := *step(upper, p*aStep), *step(lower, p*aStep), (*[4]T)(unsafe.Pointer(step(b, p*bStep)))
		u0, l0 = u0+x*right[0], l0+y*right[0]
		u1, l1 = u1+x*right[1], l1+y*right[1]
		u2, l2 = u2+x*right[2], l2+y*right[2]
		u3, l3 = u3+x*right[3], l3+y*right[3]
	}
	return [8]T{u0, u1, u2, u3, l0, l1, l2, l3}
}

func deliver[T Number](out, totals []T, accumulate bool) {
	for j := range out {
		if accumulate {
			out[j] += totals[j]
		} else {
			out[j] = totals[j]
		}
	}
}

// Gather copies src into dst, whose rows are contiguous. It is quick when src's columns are.
func (s *MatrixSet[T]) Gather(rows, columns int, dst, src Matrix[T]) {
	if s.transpose != nil && src.Row == 1 && rows >= s.lanes && columns >= s.lanes {
		s.bySquares(rows, columns, func(squares, i, j int) {
			s.transpose(squares, dst.at(i, j), dst.Row, src.at(i, j), src.Column)
		})
		return
	}
	CopyElements(rows, columns, dst, src)
}

// bySquares covers a matrix with stacks of squares, lanes a side. A last partial square overlaps the one before it.
func (s *MatrixSet[T]) bySquares(rows, columns int, stack func(squares, row, column int)) {
	for j := 0; j < columns; j += s.lanes {
		j := min(j, columns-s.lanes)
		stack(rows/s.lanes, 0, j)
		if rows%s.lanes != 0 {
			stack(1, rows-s.lanes, j)
		}
	}
}

// CopyElements copies between any strides, an element at a time.
func CopyElements[T Number](rows, columns int, dst, src Matrix[T]) {
	for i := range rows {
		to, from := dst.at(i, 0), src.at(i, 0)
		for j := range columns {
			*step(to, j*dst.Column) = *step(from, j*src.Column)
		}
	}
}
