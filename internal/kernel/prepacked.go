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

// Multiply sets some columns of c to a times those of the matrix, plus those of the bias unless
// that is nil. a and c have contiguous rows, and column is a multiple of ColumnStep.
func (p Prepacked[T]) Multiply(c, a Matrix[T], bias *T, rows, column, columns int) {
	depthStep := 4 * blockDepth
	if rows <= tileRows {
		// One tile reads each strip once, so it should stream it whole.
		depthStep = DepthStep
	} else if rows <= packedRows {
		// Nothing fetches the first block ahead, and few rows would wait long for a large one.
		depthStep = blockDepth
	}
	buffers := p.Set.scratch.get()
	for j := column; j < column+columns; j += ColumnStep {
		for start := 0; start < p.K; start += depthStep {
			block := Product[T]{M: rows, K: min(depthStep, p.K-start), A: Plain(a.From(0, start)), C: c, set: p.Set}
			if start+block.K == p.K {
				block.Bias = bias
			}
			p.runBlock(&block, start, j, min(ColumnStep, column+columns-j), buffers)
		}
	}
	p.Set.scratch.Put(buffers)
}

// runBlock computes some columns of a product with the matrix's rows from start on. The
// matrix comes from memory, so the first tiles fetch the next block while they work on this one.
func (p Prepacked[T]) runBlock(block *Product[T], start, column, columns int, buffers *scratch[T]) {
	const lineElements, streamAhead = 16, 2048
	width, depth, a, c := p.Set.panel, block.K, block.A, block.C
	b, ahead := panels[T]{step(p.First, column*p.K+start*width), width, width * p.K}, depth*width
	rows, tiles := tileRows, min(block.M/tileRows, width/lineElements)
	if block.M < tileRows {
		rows, tiles, ahead = block.M, 1, streamAhead
	} else if start+depth == p.K {
		ahead = columns*p.K - start*width
	}
	if p.Set.fetchingTile == nil || columns%width != 0 {
		tiles = 0
	}
	for i := range tiles {
		p.Set.fetchingTile(rows, width, depth, columns/width, a.at(i*rows, 0), a.Row, a.Column, b.first, b.step, b.next,
			c.at(i*rows, column), c.Row, start > 0, block.biasFrom(column), ahead+i*depth*lineElements)
	}
	if done := tiles * rows; done < block.M {
		block.M, block.A, block.C = block.M-done, a.From(done, 0), c.From(done, 0)
		block.multiply(column, columns, b, buffers, start > 0)
	}
}
