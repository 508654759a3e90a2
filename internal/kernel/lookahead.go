package kernel

// Tiles that span ColumnStep columns fetch a row of a patch, of patchBytes, in each fetchSteps of their depth.
const fetchSteps, patchBytes = 16, 4 * ColumnStep

// lookahead is a block of an operand that will be read soon. Its rows are too short for the processor to foresee.
type lookahead struct {
	first                  *byte
	rows, rowBytes, stride int
	// The next patch starts here.
	row, offset int
}

// lookAt returns the lookahead for the first rows and columns of o.
func lookAt[T Number](o Operand[T], rows, columns int) lookahead {
	if o.Column != 1 {
		o, rows, columns = o.Transposed(), columns, rows
	}
	if o.Column != 1 {
		return lookahead{}
	}
	first, size := o.bytes()
	return lookahead{first: first, rows: rows, rowBytes: columns * size, stride: o.Row * size}
}

func (l *lookahead) isDone() bool { return l.row >= l.rows }

// next returns where the next patch of some rows starts, and how far apart those are.
func (l *lookahead) next(rows int) (first *byte, stride int) {
	first = step(l.first, l.row*l.stride+l.offset)
	l.offset += patchBytes
	if l.offset >= l.rowBytes {
		l.row, l.offset = l.row+rows, 0
	}
	return first, l.stride
}
