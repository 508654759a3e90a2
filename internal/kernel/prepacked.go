package kernel

// Prepacked is a (K, N) matrix laid out once as the tile loop reads it: in strips
// of the set's panel width, each whole and contiguous, the last one padded.
type Prepacked[T Number] struct {
	Set   *MatrixSet[T]
	First *T
	K, N  int
}

// Len returns the number of elements that the layout takes.
func (p Prepacked[T]) Len() int { return (p.N + p.Set.panel - 1) / p.Set.panel * p.Set.panel * p.K }

// Fill lays out some columns of b. column is a multiple of ColumnStep.
func (p Prepacked[T]) Fill(b Matrix[T], column, columns int) {
	width := p.Set.panel
	for j := column; j < column+columns; j += width {
		p.Set.Gather(p.K, min(width, p.N-j), Matrix[T]{step(p.First, j*p.K), width, 1}, b.From(0, j))
	}
}

// Multiply sets some columns of c, which has contiguous rows, to a times those of the matrix. column is a multiple of ColumnStep.
func (p Prepacked[T]) Multiply(c, a Matrix[T], rows, column, columns int) {
	width, depthStep := p.Set.panel, blockDepth
	if rows <= tileRows {
		// One tile reads each strip once, so it should stream it whole.
		depthStep = DepthStep
	}
	buffers := p.Set.scratch.get()
	for start := 0; start < p.K; start += depthStep {
		block := Product[T]{M: rows, K: min(depthStep, p.K-start), A: a.From(0, start), C: c, set: p.Set}
		block.multiply(column, columns, panels[T]{step(p.First, column*p.K+start*width), width, width * p.K}, buffers, start > 0)
	}
	p.Set.scratch.Put(buffers)
}
