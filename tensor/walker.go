package tensor

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
)

// From this length, a call for each row beats copying rows into a tile.
const longRow = 64

// walker reads or writes ranges of a strided tensor's row-major order, front to back.
type walker struct {
	first            unsafe.Pointer
	outer            []span
	row              span
	stored, computed DType
	// byRow says that ranges end with their row, and inPlace that they then need no copy.
	byRow, inPlace bool

	// The current row starts at this address and ends before this index.
	rowFirst unsafe.Pointer
	rowEnd   int
	// repeats counts the copies of the current row's only value that the buffer holds.
	repeats int
}

// start points w at d, broadcast to shape.
func (w *walker) start(d Dense, shape Shape, computed DType) {
	spans := mergeAxes(w.outer, d.Geometry, shape)
	w.first, w.outer, w.row = d.Pointer(), spans[:len(spans)-1], spans[len(spans)-1]
	w.stored, w.computed = d.dtype, computed
	w.byRow = len(w.outer) == 0 || (w.row.stride == 1 && w.row.length >= longRow) ||
		(w.row.stride == 0 && w.row.length >= 4*longRow)
	w.inPlace = w.byRow && w.row.stride == 1 && w.stored == computed
}

// seek moves to the row that holds an element.
func (w *walker) seek(index int) {
	row, offset := index/w.row.length, 0
	w.rowEnd, w.repeats = (row+1)*w.row.length, 0
	for i := len(w.outer) - 1; i > 0; i-- {
		offset += row % w.outer[i].length * w.outer[i].stride
		row /= w.outer[i].length
	}
	if len(w.outer) > 0 {
		offset += row * w.outer[0].stride
	}
	w.rowFirst = unsafe.Add(w.first, offset*w.stored.Size())
}

// inRow returns the address of an element of the current row.
func (w *walker) inRow(index int) unsafe.Pointer {
	return unsafe.Add(w.rowFirst, (index-w.rowEnd+w.row.length)*w.row.stride*w.stored.Size())
}

// limit moves to a range, and shortens it to what one call of the loop can take from this operand.
func (w *walker) limit(start, n int) int {
	if start >= w.rowEnd {
		w.seek(start)
	}
	if w.byRow {
		n = min(n, w.rowEnd-start)
	}
	if w.inPlace {
		return n
	}
	return min(n, tileElements)
}

// read returns a range in the computed dtype, in place if it can and else in buffer.
func (w *walker) read(start, n int, buffer, casts *tile) unsafe.Pointer {
	result := unsafe.Pointer(buffer)
	switch {
	case w.inPlace:
		return w.inRow(start)
	case n <= w.repeats:
		return result
	case w.byRow && w.row.stride == 0 && w.stored == Float32 && w.computed == Float32:
		kernel.Float32.Fill(kernel.Slice[float32](result, n), *(*float32)(w.rowFirst))
	case w.stored == w.computed:
		w.transfer(start, n, result, false)
	case w.byRow && w.row.stride == 1:
		castLoops[w.computed][w.stored](n, result, w.inRow(start), nil, nil)
	default:
		w.transfer(start, n, unsafe.Pointer(casts), false)
		castLoops[w.computed][w.stored](n, result, unsafe.Pointer(casts), nil, nil)
	}
	if w.byRow && w.row.stride == 0 {
		w.repeats = n
	}
	return result
}

func (w *walker) write(start, n int, buffer, casts *tile) {
	if w.stored != w.computed {
		castLoops[w.stored][w.computed](n, unsafe.Pointer(casts), unsafe.Pointer(buffer), nil, nil)
		buffer = casts
	}
	w.transfer(start, n, unsafe.Pointer(buffer), true)
}

// transfer copies a range between the tensor and contiguous memory.
func (w *walker) transfer(start, n int, packed unsafe.Pointer, toTensor bool) {
	size := w.stored.Size()
	for done := 0; done < n; {
		if start+done >= w.rowEnd {
			w.seek(start + done)
		}
		address, rest := w.inRow(start+done), w.rowEnd-start-done
		rows, columns, rowStride := 1, min(rest, n-done), 0
		if columns == w.row.length && n-done > columns && len(w.outer) > 0 {
			next := w.outer[len(w.outer)-1]
			rows, rowStride = min((n-done)/columns, next.length-(start+done)/columns%next.length), next.stride
		}
		dst, src := block{unsafe.Add(packed, done*size), columns, 1}, block{address, rowStride, w.row.stride}
		if toTensor {
			dst, src = src, dst
		}
		copyBlock(size, rows, columns, dst, src)
		done += rows * columns
	}
}
