package kernel

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/interrupt"
)

// A linear layer's weight has a contiguous row for each column of the product. If that has few rows, packing the
// weight costs more than packing the inputs.
// So the tiles compute the product's transpose, and read the weight where it lies.

const (
	// flippedElements of packed inputs stay in the second-level cache while the weight streams past.
	flippedElements   = 96 << 10
	flippedRows       = 128
	fewestFlippedRows = 32
	// flippedColumns are turned back at once. They are whole tiles, and whole vectors.
	flippedColumns = 8 * tileRows
)

func (s *MatrixSet[T]) flips(m, n, k int, b Operand[T]) bool {
	return s.fetchingTile != nil && b.Row == 1 && b.Column >= k && k >= 128 && 2*m <= n && m <= flippedRows
}

func (p *Product[T]) runFlipped(buffers *scratch[T], accumulate bool) {
	s := p.set
	for start := 0; start < p.K; start += DepthStep {
		depth := min(DepthStep, p.K-start)
		most := max(flippedElements/depth&^15, fewestFlippedRows)
		blocks := (p.M + most - 1) / most
		rowStep := ((p.M+blocks-1)/blocks + 15) &^ 15
		for row := 0; row < p.M; row += rowStep {
			block := p.Part(row, min(rowStep, p.M-row), 0, p.N, start, depth)
			inputs := s.pack(depth, block.M, block.A.Transposed(), buffers.b[:])
			for column := 0; column < p.N; column += flippedColumns {
				interrupt.Check(p.Interrupt)
				block.runTurned(column, min(flippedColumns, p.N-column), inputs, buffers, accumulate || start > 0)
			}
		}
	}
}

// runTurned computes some columns of C as rows, and turns them back.
func (p *Product[T]) runTurned(column, columns int, inputs panels[T], buffers *scratch[T], accumulate bool) {
	s, turned := p.set, MatrixOf(buffers.turned[:], flippedRows, 1)
	count, blocks := (p.M+s.panel-1)/s.panel, (p.K+blockDepth-1)/blockDepth
	depthStep := ((p.K+blocks-1)/blocks + 15) &^ 15
	for j := 0; j < columns; j += tileRows {
		rows, weights := min(tileRows, columns-j), p.B.Transposed().From(column+j, 0)
		// These tiles fetch the next ones' weights between them.
		first, size := weights.bytes()
		span := tileRows * weights.Row * size
		fetchStep := min((span+count*p.K-1)/(count*p.K), 64)
		if weights.widening != nil {
			near := MatrixOf(buffers.a[:], (p.K+15)&^15|16, 1)
			s.packOperand(rows, p.K, near, weights)
			weights = Plain(near)
		}
		for i := range count {
			// Whole vectors are stored fastest, and there is room for them.
			width := min(s.panel, (p.M-i*s.panel+s.lanes-1)&^(s.lanes-1))
			// One long chain of sums would round several times as badly.
			for start := 0; start < p.K; start += depthStep {
				s.fetchingTile(rows, width, min(depthStep, p.K-start), 1, weights.at(0, start), weights.Row, 1,
					step(inputs.first, i*inputs.next+start*inputs.step), inputs.step, 0,
					turned.at(j, i*s.panel), turned.Row, start > 0, nil, first, span+(i*p.K+start)*fetchStep, fetchStep)
			}
		}
	}
	c := p.C.From(0, column)
	if accumulate {
		c = MatrixOf(buffers.a[:], flippedColumns, 1)
	}
	s.Gather(p.M, columns, c, turned.Transposed())
	for i := 0; i < p.M && (accumulate || p.Bias != nil); i++ {
		out := unsafe.Slice(p.C.at(i, column), columns)
		if accumulate {
			s.add(out, out, unsafe.Slice(c.at(i, 0), columns))
		}
		if p.Bias != nil {
			s.add(out, out, unsafe.Slice(p.biasFrom(column), columns))
		}
	}
}
