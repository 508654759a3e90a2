package kernel

// MadeColumns is the most columns of a matrix whose rows are made on demand.
const MadeColumns = blockColumns

// Made is a matrix that is never stored whole.
type Made[T Number] struct {
	// Fill writes a block of it to dst, whose rows are contiguous.
	Fill func(dst Matrix[T], row, rows, column, columns int)
	// RowsAtOnce are made across all columns before the next, so that their source is read nearly in order.
	RowsAtOnce int
}

// MultiplyMade sets c to a times a (k, n) matrix. No count is zero. It rounds alike however few rows a has.
// finish gets each few rows of c once they are complete, while they are in the cache.
func (s *MatrixSet[T]) MultiplyMade(m, n, k int, a Matrix[T], b Made[T], c Matrix[T], finish func(row, rows int)) {
	buffers := s.scratch.get()
	width := min(s.panel, (n+s.lanes-1)&^(s.lanes-1))
	// With few columns, deeper blocks read longer runs of a.
	blocks := (k-1)/(blockDepth*MadeColumns/((n+width-1)/width*width)) + 1
	depthStep := ((k+blocks-1)/blocks + fetchSteps - 1) &^ (fetchSteps - 1)
	for start := 0; start < k; start += depthStep {
		depth := min(depthStep, k-start)
		for row := 0; row < depth; row += b.RowsAtOnce {
			for j := 0; j < n; j += width {
				panel := MatrixOf(buffers.b[j*depth+row*width:], width, 1)
				b.Fill(panel, start+row, min(b.RowsAtOnce, depth-row), j, min(width, n-j))
			}
		}
		block := Product[T]{M: m, N: n, K: depth, A: Plain(a.From(0, start)), C: c, set: s}
		if next := start + depth; next < k {
			buffers.nextA = lookAt(block.A.From(0, depth), min(packedRows, m), min(depthStep, k-next))
		} else {
			buffers.nextA, block.finish = lookahead{}, finish
		}
		block.multiply(0, n, panels[T]{&buffers.b[0], width, width * depth}, buffers, start > 0)
	}
	s.scratch.Put(buffers)
}

// Copy is Pack, but writes nothing beyond the columns. No count is zero.
func (s *MatrixSet[T]) Copy(rows, columns int, dst, src Matrix[T]) {
	switch {
	case src.Column == 1 && columns >= s.lanes && s.copyRows != nil:
		s.copyRows(rows, columns&^(s.lanes-1), dst.First, dst.Row, src.First, src.Row)
		last := columns - s.lanes
		if columns%s.lanes != 0 {
			s.copyRows(rows, s.lanes, dst.at(0, last), dst.Row, src.at(0, last), src.Row)
		}
	case src.Column == 2 && columns >= fewestOfEveryOther && s.copyEveryOther != nil:
		s.copyEveryOther(rows, columns, dst.First, dst.Row, src.First, src.Row)
	case rows > columns:
		CopyElements(columns, rows, dst.Transposed(), src.Transposed())
	default:
		CopyElements(rows, columns, dst, src)
	}
}
