package kernel

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/internal/interrupt"
)

const (
	// A packed block of B stays in the second-level cache while A's rows pass over it, and the next block arrives.
	blockDepth   = 256
	blockColumns = 256
	// A is packed only if its rows are not contiguous, this many of them at a time.
	packedRows = 8 * tileRows
	// The next block of B is fetched during the last of A's rows, so that it is still in the cache when its turn comes.
	rowsThatFetchB = 4 * packedRows
	// Up to this many rows, reading B once where it lies beats packing it.
	fewRows = 8
	// The rows of B that are streamed at once.
	streamDepth = 8
	// A block of B that spans no more than this fits the first-level cache without packing.
	compactElements = 8 << 10

	// DepthStep is where the summed axis can be cut without changing how results round.
	DepthStep = 4096
	// RowStep and ColumnStep are where C can be cut without making partial tiles.
	RowStep, ColumnStep = tileRows, 64
)

type scratch[T Number] struct {
	b      [max(blockDepth*blockColumns, fewestFlippedRows*DepthStep)]T
	a      [max(blockDepth*packedRows, fewRows*DepthStep)]T
	dots   [dotColumns]T
	turned [flippedColumns * flippedRows]T
	// These are the operands of the block after this one.
	nextA, nextB lookahead
}

type scratchPool[T Number] struct{ sync.Pool }

func (p *scratchPool[T]) get() *scratch[T] {
	if s, ok := p.Get().(*scratch[T]); ok {
		return s
	}
	return new(scratch[T])
}

// method is chosen for a whole product, so that its parts round alike however it is cut.
type method uint8

const (
	packed method = iota
	streamed
	dotted
	flipped
)

// Product is C = A B, for an (M, K) matrix A and a (K, N) matrix B.
type Product[T Number] struct {
	M, N, K int
	A, B    Operand[T]
	C       Matrix[T]
	// Bias, unless it is nil, has N elements that are added to each row of C.
	Bias *T
	// Swapped says that this is the transpose of the product that was asked for.
	Swapped bool
	method  method
	set     *MatrixSet[T]
	// finish is as in MultiplyMade, or nil.
	finish func(row, rows int)
	// Interrupt, unless it is nil, is checked between blocks.
	Interrupt *atomic.Bool
}

// Product plans c = a b. a is (m, k), b is (k, n), and c, which overlaps neither,
// has contiguous rows. A single column is planned as a row.
func (s *MatrixSet[T]) Product(m, n, k int, a, b, c Matrix[T]) Product[T] {
	return s.ProductOf(m, n, k, Plain(a), Plain(b), c)
}

// ProductOf is Product for operands that may be 16-bit floats, of which it makes no whole copy.
func (s *MatrixSet[T]) ProductOf(m, n, k int, a, b Operand[T], c Matrix[T]) Product[T] {
	swapped := n == 1 && c.Row == 1
	if swapped {
		m, n, a, b = n, m, b.Transposed(), a.Transposed()
	}
	p := s.Linear(m, n, k, a, b, c)
	p.Swapped = swapped
	return p
}

// Linear is ProductOf, but is never swapped.
func (s *MatrixSet[T]) Linear(m, n, k int, a, b Operand[T], c Matrix[T]) Product[T] {
	p := Product[T]{M: m, N: n, K: k, A: a, B: b, C: Matrix[T]{c.First, c.Row, 1}, set: s}
	switch {
	case m > fewRows && s.flips(m, n, k, b):
		p.method = flipped
	case m > fewRows:
	case b.Row == 1 && k >= 2*s.lanes && (b.widening == nil || b.widening.dots != nil):
		p.method = dotted
	case b.Column == 1 && k*n > compactElements:
		p.method = streamed
	}
	return p
}

// Part returns the product that computes a block of C from a range of the summed axis. The last range adds the bias.
func (p Product[T]) Part(row, rows, column, columns, start, depth int) Product[T] {
	p.Bias = p.biasFrom(column)
	if start+depth < p.K {
		p.Bias = nil
	}
	p.M, p.N, p.K = rows, columns, depth
	p.A, p.B, p.C = p.A.From(row, start), p.B.From(start, column), p.C.From(row, column)
	return p
}

func (p *Product[T]) biasFrom(column int) *T {
	if p.Bias == nil {
		return nil
	}
	return step(p.Bias, column)
}

// Run sets C to the product, or adds the product to it.
func (p *Product[T]) Run(accumulate bool) {
	if p.M == 0 || p.N == 0 {
		return
	}
	if p.K == 0 && !accumulate {
		for i := range p.M {
			clear(unsafe.Slice(p.C.at(i, 0), p.N))
		}
	}
	buffers := p.set.scratch.get()
	switch p.method {
	case dotted:
		p.runDots(buffers, accumulate)
	case flipped:
		p.runFlipped(buffers, accumulate)
	default:
		p.runTiles(buffers, accumulate)
	}
	p.set.scratch.Put(buffers)
	if p.Bias != nil && (p.method == dotted || p.K == 0) {
		for i := range p.M {
			deliver(unsafe.Slice(p.C.at(i, 0), p.N), unsafe.Slice(p.Bias, p.N), true)
		}
	}
}

// panels is a block of B as strips of the set's panel width, which lie next elements apart.
type panels[T Number] struct {
	first      *T
	step, next int
}

func (p *Product[T]) runTiles(buffers *scratch[T], accumulate bool) {
	depthStep, columnStep := blockDepth, blockColumns
	if p.method == streamed {
		depthStep, columnStep = streamDepth, DepthStep/p.M&^(ColumnStep-1)
	}
	for column := 0; column < p.N; column += columnStep {
		for start := 0; start < p.K; start += depthStep {
			interrupt.Check(p.Interrupt)
			block := p.Part(0, p.M, column, min(columnStep, p.N-column), start, min(depthStep, p.K-start))
			if p.method == packed && start+depthStep < p.K {
				p.lookAhead(buffers, column, start+depthStep)
			} else if p.method == packed && column+columnStep < p.N {
				p.lookAhead(buffers, column+columnStep, 0)
			}
			block.runBlock(buffers, accumulate || start > 0)
			buffers.nextA, buffers.nextB = lookahead{}, lookahead{}
		}
	}
}

// lookAhead notes which block comes next.
func (p *Product[T]) lookAhead(buffers *scratch[T], column, start int) {
	depth := min(blockDepth, p.K-start)
	buffers.nextA = lookAt(p.A.From(0, start), min(packedRows, p.M), depth)
	buffers.nextB = lookAt(p.B.From(start, column), depth, min(blockColumns, p.N-column))
}

func (p *Product[T]) runBlock(buffers *scratch[T], accumulate bool) {
	s, direct := p.set, 0
	if p.B.Column == 1 && p.B.widening == nil &&
		(p.method == streamed || p.K*max(p.B.Row, -p.B.Row) <= compactElements) {
		// Whole vectors can be read in place.
		direct = p.N &^ (s.lanes - 1)
		if direct > 0 {
			p.multiply(0, direct, panels[T]{p.B.First, p.B.Row, s.panel}, buffers, accumulate)
		}
	}
	if rest := p.N - direct; rest > 0 {
		p.multiply(direct, rest, s.pack(p.K, rest, p.B.From(0, direct), buffers.b[:]), buffers, accumulate)
	}
}

func (s *MatrixSet[T]) pack(depth, columns int, b Operand[T], buffer []T) panels[T] {
	width := min(s.panel, (columns+s.lanes-1)&^(s.lanes-1))
	rowStep := depth
	if b.Column == 1 {
		// A few rows at a time, so that B is read nearly in order.
		rowStep = 8
	}
	for row := 0; row < depth; row += rowStep {
		for j := 0; j < columns; j += width {
			s.packOperand(min(rowStep, depth-row), min(width, columns-j),
				MatrixOf(buffer[j*depth+row*width:], width, 1), b.From(row, j))
		}
	}
	return panels[T]{&buffer[0], width, width * depth}
}

// Pack copies src into dst, whose rows are contiguous. It may write up to the end of each row's last vector.
func (s *MatrixSet[T]) Pack(rows, columns int, dst, src Matrix[T]) {
	if rows == 0 || columns == 0 {
		return
	}
	if src.Column == 1 && s.copyRows != nil {
		s.copyRows(rows, columns, dst.First, dst.Row, src.First, src.Row)
	} else {
		s.Gather(rows, columns, dst, src)
	}
}

// multiply computes some columns of C from the panels that hold those columns of B.
func (p *Product[T]) multiply(column, columns int, b panels[T], buffers *scratch[T], accumulate bool) {
	for first := 0; first < p.M; first += packedRows {
		count := min(packedRows, p.M-first)
		a, nextA, nextB := p.nearRows(first, count, buffers), buffers.nextA, &buffers.nextB
		if left := p.M - first - count; left > 0 {
			nextA = lookAt(p.A.From(first+count, 0), min(packedRows, left), p.K)
		}
		if p.M-first > rowsThatFetchB {
			nextB = &lookahead{}
		}
		for i := 0; i < count; i += tileRows {
			p.multiplyRows(min(tileRows, count-i), column, columns, a.From(i, 0), b,
				p.C.at(first+i, column), accumulate, &nextA, nextB)
		}
		if p.finish != nil {
			p.finish(first, count)
		}
	}
}

// nearRows returns some rows of A, in a copy if tiles cannot read them well where they lie.
func (p *Product[T]) nearRows(first, count int, buffers *scratch[T]) Matrix[T] {
	a := p.A.From(first, 0)
	switch {
	case a.Row == 1 && (a.widening != nil || p.method == packed && p.K*a.Column > compactElements):
		near := MatrixOf(buffers.a[:], packedRows, 1)
		p.set.packOperand(p.K, count, near, a.Transposed())
		return near.Transposed()
	case a.widening != nil:
		near := MatrixOf(buffers.a[:], blockDepth, 1)
		p.set.packOperand(count, p.K, near, a)
		return near
	}
	return a.Matrix
}

// multiplyRows computes one row of tiles, which fetch what is left of the lookaheads.
func (p *Product[T]) multiplyRows(
	rows, column, columns int, a Matrix[T], b panels[T], c *T, accumulate bool, nextA, nextB *lookahead,
) {
	s := p.set
	fetches := rows == tileRows && s.wholeTile != nil && b.step == s.panel && p.K%fetchSteps == 0
	for done := 0; done < columns; {
		width, count := min(s.panel, columns-done), max((columns-done)/s.panel, 1)
		right, out, bias := step(b.first, done/s.panel*b.next), step(c, done), p.biasFrom(column+done)
		if !fetches || width <= s.panel-s.lanes {
			s.tile(rows, width, p.K, count, a.First, a.Row, a.Column, right, b.step, b.next,
				out, p.C.Row, accumulate, bias)
			done += count * width
			continue
		}
		// With nothing left to fetch, the tiles are given what they read anyway.
		patch, stride := (*byte)(unsafe.Pointer(right)), 0
		if nextA.isDone() {
			nextA = nextB
		}
		if !nextA.isDone() {
			count = min(count, ColumnStep/s.panel)
			patch, stride = nextA.next(p.K / fetchSteps)
		}
		s.wholeTile(width, p.K, count, a.First, a.Row, a.Column, right, b.next,
			out, p.C.Row, accumulate, bias, patch, stride)
		done += count * width
	}
}
