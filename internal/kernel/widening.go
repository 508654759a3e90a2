package kernel

import "unsafe"

// Widening holds the loops that read 16-bit floats of one kind for a MatrixSet, converting them in registers.
type Widening[T Number] struct {
	one func(bits uint16) T
	// These are the set's own loops, but take only whole vectors. All are nil, or none.
	dots      dotsLoop[T, uint16]
	copyRows  func(rows, columns int, dst *T, dstRow int, src *uint16, srcRow int)
	transpose func(squares int, dst *T, dstRow int, src *uint16, srcRow int)
}

// Operand is a matrix that a product reads: of T, or of 16-bit floats.
type Operand[T Number] struct {
	Matrix[T]
	// With a widening, First is nil and the elements start at narrow.
	widening *Widening[T]
	narrow   *uint16
}

// Plain returns m as an operand.
func Plain[T Number](m Matrix[T]) Operand[T] { return Operand[T]{Matrix: m} }

// Operand returns a matrix of the widening's floats as an operand.
func (w *Widening[T]) Operand(m Matrix[uint16]) Operand[T] {
	return Operand[T]{Matrix[T]{nil, m.Row, m.Column}, w, m.First}
}

// Transposed returns o with its axes exchanged.
func (o Operand[T]) Transposed() Operand[T] {
	o.Row, o.Column = o.Column, o.Row
	return o
}

// From returns the part of o that starts at an element.
func (o Operand[T]) From(row, column int) Operand[T] { return o.Shifted(row*o.Row + column*o.Column) }

// Shifted returns the operand with o's strides that lies some elements further on.
func (o Operand[T]) Shifted(elements int) Operand[T] {
	if o.widening == nil {
		o.First = step(o.First, elements)
	} else {
		o.narrow = step(o.narrow, elements)
	}
	return o
}

// bytes returns where o starts, and the size of an element.
func (o Operand[T]) bytes() (first *byte, size int) {
	if o.widening == nil {
		return (*byte)(unsafe.Pointer(o.First)), int(unsafe.Sizeof(*o.First))
	}
	return (*byte)(unsafe.Pointer(o.narrow)), 2
}

func (o Operand[T]) element(row, column int) T {
	if o.widening == nil {
		return *o.at(row, column)
	}
	return o.widening.one(*step(o.narrow, row*o.Row+column*o.Column))
}

// packOperand is Pack for any operand.
func (s *MatrixSet[T]) packOperand(rows, columns int, dst Matrix[T], src Operand[T]) {
	w, done := src.widening, 0
	switch {
	case w == nil:
		s.Pack(rows, columns, dst, src.Matrix)
		return
	case w.dots == nil || rows == 0 || columns < s.lanes:
	case src.Column == 1:
		done = columns &^ (s.lanes - 1)
		w.copyRows(rows, done, dst.First, dst.Row, src.narrow, src.Row)
	case src.Row == 1 && rows >= s.lanes:
		s.bySquares(rows, columns, func(squares, i, j int) {
			w.transpose(squares, dst.at(i, j), dst.Row, src.From(i, j).narrow, src.Column)
		})
		return
	}
	for i := 0; i < rows && done < columns; i++ {
		row := unsafe.Slice(dst.at(i, 0), columns)
		for j := done; j < columns; j++ {
			row[j] = src.element(i, j)
		}
	}
}
