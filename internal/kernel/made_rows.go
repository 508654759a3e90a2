package kernel

// MadeColumns is the most columns of a matrix whose rows are made on demand.
const MadeColumns = 256

// MultiplyMade sets c to a times a (k, n) matrix that is never stored. makeRow fills in one of its rows. No count is zero.
func (s *MatrixSet[T]) MultiplyMade(m, n, k int, a, c Matrix[T], makeRow func(dst []T, row int)) {
	const rowsAtOnce = 8
	buffers := s.scratch.get()
	defer s.scratch.Put(buffers)
	whole := Product[T]{M: m, N: n, K: k, A: Plain(a), C: c, set: s}
	width, near := min(s.panel, (n+s.lanes-1)&^(s.lanes-1)), MatrixOf(buffers.turned[:], MadeColumns, 1)
	// With few columns, deeper blocks read longer runs of a.
	blocks := (k-1)/(blockDepth*MadeColumns/((n+width-1)/width*width)) + 1
	depthStep := ((k+blocks-1)/blocks + patchRows - 1) &^ (patchRows - 1)
	for start := 0; start < k; start += depthStep {
		depth := min(depthStep, k-start)
		for first := 0; first < depth; first += rowsAtOnce {
			rows := min(rowsAtOnce, depth-first)
			for i := range rows {
				makeRow(buffers.turned[i*MadeColumns:][:n], start+first+i)
			}
			for j := 0; j < n; j += width {
				s.Pack(rows, min(width, n-j), MatrixOf(buffers.b[j*depth+first*width:], width, 1), near.From(0, j))
			}
		}
		block := whole
		block.K, block.A = depth, whole.A.From(0, start)
		block.multiply(0, n, panels[T]{&buffers.b[0], width, width * depth}, buffers, start > 0)
	}
}

// MultiplyPacked sets c to a times b, and rounds alike however few rows a has.
func (s *MatrixSet[T]) MultiplyPacked(m, n, k int, a, b, c Matrix[T]) {
	product := Product[T]{M: m, N: n, K: k, A: Plain(a), B: Plain(b), C: c, set: s}
	product.Run(false)
}
