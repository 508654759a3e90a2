package conv

import "github.com/meshcast/meshcast/internal/kernel"

// run is some columns of a row of patches, and the first pixel that they read.
type run struct{ column, count, pixel int }

// tapRuns says what one tap reads for a chunk. A run may pass over gaps, which lie in the padding.
type tapRuns struct{ runs, gaps []run }

// patches is a chunk's matrix of what each output reads. It has a row for each channel and tap of a group.
type patches[T kernel.Float] struct {
	*Shape
	taps []tapRuns
	// images starts at the group's first channel, in the chunk's first image.
	images []T
	zero   T
}

// aim sets the chunk and the group.
func (p *patches[T]) aim(s *Shape, all []T, c chunk, group int) {
	p.Shape = s
	if p.taps == nil {
		p.taps = make([]tapRuns, s.taps())
	}
	p.images = all[(c.image*s.Groups+group)*s.Inputs*s.pixels():]
	for tap := range p.taps {
		p.taps[tap].find(s, c, tap/s.Columns.Size, tap%s.Columns.Size)
	}
}

func (t *tapRuns) find(s *Shape, c chunk, down, across int) {
	t.runs, t.gaps = t.runs[:0], t.gaps[:0]
	top, bottom := s.Rows.inside(down)
	left, right := s.Columns.inside(across)
	width, done := s.Columns.Out, 0
	for image := range c.images {
		for row := max(c.first/width, top); row < bottom && row*width < c.first+c.count; row++ {
			start, stop := max(row*width+left, c.first), min(row*width+right, c.first+c.count)
			if start >= stop {
				continue
			}
			r := run{image*c.count + start - c.first, stop - start, image * s.Groups * s.Inputs * s.pixels()}
			r.pixel += (row*s.Rows.Stride + down*s.Rows.Dilation - s.Rows.Before) * s.Columns.In
			r.pixel += (start-row*width)*s.Columns.Stride + across*s.Columns.Dilation - s.Columns.Before
			t.skip(done, r.column)
			done = r.column + r.count
			if last := len(t.runs) - 1; last >= 0 && s.Columns.Stride == 1 &&
				t.runs[last].pixel-t.runs[last].column == r.pixel-r.column && t.runs[last].column >= image*c.count {
				t.runs[last].count = done - t.runs[last].column
			} else {
				t.runs = append(t.runs, r)
			}
		}
	}
	t.skip(done, c.columns())
}

func (t *tapRuns) skip(start, stop int) {
	if start < stop {
		t.gaps = append(t.gaps, run{column: start, count: stop - start})
	}
}

func clearGaps[T kernel.Float](row []T, gaps []run) {
	for _, gap := range gaps {
		if gap.count == 1 {
			row[gap.column] = 0
		} else {
			clear(row[gap.column:][:gap.count])
		}
	}
}

// fill writes a block of the matrix to dst. A tap reads the same places in every channel, so it copies them together.
func (p *patches[T]) fill(dst kernel.Matrix[T], row, rows, column, columns int) {
	taps, stride, matrices := len(p.taps), p.Columns.Stride, kernel.Matrices[T]()
	zeros := kernel.Matrix[T]{First: &p.zero}
	for i := range min(rows, taps) {
		t, channels := &p.taps[(row+i)%taps], (rows-i+taps-1)/taps
		from := p.images[(row+i)/taps*p.pixels():]
		to := dst.From(i, 0)
		to.Row *= taps
		for _, r := range t.runs {
			if start, stop := max(r.column, column), min(r.column+r.count, column+columns); start < stop {
				source := kernel.MatrixOf(from[r.pixel+(start-r.column)*stride:], p.pixels(), stride)
				matrices.Copy(channels, stop-start, to.From(0, start-column), source)
			}
		}
		for _, gap := range t.gaps {
			if start, stop := max(gap.column, column), min(gap.column+gap.count, column+columns); start < stop {
				kernel.CopyElements(stop-start, channels, to.From(0, start-column).Transposed(), zeros)
			}
		}
	}
}

// made returns the matrix as a product takes it.
func (p *patches[T]) made() kernel.Made[T] {
	const channelsAtOnce = 16
	return kernel.Made[T]{Fill: p.fill, RowsAtOnce: channelsAtOnce * len(p.taps)}
}

// add adds a row, which it spoils, to the pixels that fill would take it from.
func (p *patches[T]) add(src []T, row int, rows *kernel.RowSet[T]) {
	t, channel, stride := &p.taps[row%len(p.taps)], p.images[row/len(p.taps)*p.pixels():], p.Columns.Stride
	clearGaps(src, t.gaps)
	for _, r := range t.runs {
		from, to := src[r.column:][:r.count], channel[r.pixel:]
		if stride == 1 {
			rows.Add(to[:r.count], to[:r.count], from)
			continue
		}
		for i, x := range from {
			to[i*stride] += x
		}
	}
}
