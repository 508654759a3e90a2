package kernel

import "unsafe"

// dotsLoop sets c, or adds to it, the dot products of at most dotRows contiguous rows of a with groups of dotColumns
// contiguous columns of b.
type dotsLoop[T, B Number] func(rows, groups, depth int, a *T, aRow int, b *B, bColumn int, c *T, cRow int, accumulate bool)

func portableDots[T Number](
	rows, groups, depth int, a *T, aRow int, b *T, bColumn int, c *T, cRow int, accumulate bool,
) {
	for j := 0; j < groups*dotColumns; j += dotColumns {
		column := func(n int) []T { return unsafe.Slice(step(b, (j+n)*bColumn), depth) }
		b0, b1, b2, b3 := column(0), column(1), column(2), column(3)
		for i := range rows {
			var t0, t1, t2, t3 T
			for p, x := range unsafe.Slice(step(a, i*aRow), depth) {
				t0, t1, t2, t3 = t0+x*b0[p], t1+x*b1[p], t2+x*b2[p], t3+x*b3[p]
			}
			deliver(unsafe.Slice(step(c, i*cRow+j), dotColumns), []T{t0, t1, t2, t3}, accumulate)
		}
	}
}

func (p *Product[T]) runDots(buffers *scratch[T], accumulate bool) {
	whole, columnStep := p.N&^(dotColumns-1), p.N
	if p.M > dotRows {
		// The later rows find these columns in the cache.
		columnStep = 4 * dotColumns
	}
	for start := 0; start < p.K; start += DepthStep {
		a, depth, adds := p.A.From(0, start), min(DepthStep, p.K-start), accumulate || start > 0
		if a.Column != 1 || a.widening != nil {
			near := MatrixOf(buffers.a[:], DepthStep, 1)
			p.set.packOperand(p.M, depth, near, a)
			a = Plain(near)
		}
		for j := 0; j < whole; j += columnStep {
			for i := 0; i < p.M; i += dotRows {
				groups := min(columnStep, whole-j) / dotColumns
				p.set.runDots(min(dotRows, p.M-i), groups, depth, a.Matrix.From(i, 0),
					p.B.From(start, j), p.C.From(i, j), adds)
			}
		}
		// A column that is left over stands for a whole group, so that it rounds as the others do.
		spare := MatrixOf(buffers.dots[:], dotColumns, 1)
		for j := whole; j < p.N; j++ {
			b := p.B.From(start, j)
			b.Column = 0
			for i := range p.M {
				*spare.First = *p.C.at(i, j)
				p.set.runDots(1, 1, depth, a.Matrix.From(i, 0), b, spare, adds)
				*p.C.at(i, j) = *spare.First
			}
		}
	}
}

func (s *MatrixSet[T]) runDots(rows, groups, depth int, a Matrix[T], b Operand[T], c Matrix[T], accumulate bool) {
	if b.widening == nil {
		s.dots(rows, groups, depth, a.First, a.Row, b.First, b.Column, c.First, c.Row, accumulate)
		return
	}
	done := depth &^ (s.lanes - 1)
	if done > 0 {
		b.widening.dots(rows, groups, done, a.First, a.Row, b.narrow, b.Column, c.First, c.Row, accumulate)
	}
	for i := 0; i < rows && done < depth; i++ {
		for j := range groups * dotColumns {
			var rest T
			for p := done; p < depth; p++ {
				rest += *a.at(i, p) * b.element(p, j)
			}
			deliver(unsafe.Slice(c.at(i, j), 1), []T{rest}, accumulate || done > 0)
		}
	}
}
