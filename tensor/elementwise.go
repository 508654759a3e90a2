package tensor

import (
	"sync"
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
)

// Elementwise is an inner loop with the dtypes that it reads and writes.
type Elementwise struct {
	Loop kernel.Loop
	In   [3]DType
	Out  DType
}

const (
	// Operands that are strided or need a cast pass through tiles that fit the first-level cache.
	tileElements = 1024
	// From this length, a call for each row beats copying rows into a tile.
	longRow = 64
)

type tile [tileElements]uint64

// tiles holds one tile for the output and each input, and one for casts.
type tiles [5]tile

var tilePool = sync.Pool{New: func() any { return new(tiles) }}

// Map fills out with f of the inputs, which it broadcasts and casts on the way.
// An input may be out itself, but must not overlap it otherwise.
func (s *Stream) Map(f *Elementwise, out Dense, inputs ...Dense) {
	if out.size == 0 {
		return
	}
	direct := out.size <= taskElements && out.contiguous && out.dtype == f.Out
	var in [3]unsafe.Pointer
	for i := range inputs {
		d := &inputs[i]
		direct = direct && d.contiguous && d.size == out.size && d.dtype == f.In[i]
		in[i] = d.Pointer()
	}
	if direct {
		f.Loop(out.size, out.Pointer(), in[0], in[1], in[2])
		return
	}
	s.mapStrided(f, out, inputs)
}

func (s *Stream) mapStrided(f *Elementwise, out Dense, inputs []Dense) {
	temporaries := Stream{Interrupt: s.Interrupt}
	defer temporaries.Close()
	m := mappingPool.Get().(*mapping)
	m.loop, m.arity = f.Loop, len(inputs)
	m.out.start(out, out.shape, f.Out)
	for i, d := range inputs {
		if d.size > taskElements && d.transposedAxis() >= 0 {
			d = temporaries.Clone(d)
		}
		m.in[i].start(d, out.shape, f.In[i])
	}
	if out.size <= taskElements {
		m.run(0, out.size)
	} else {
		s.ForRange(out.size, 1, m.run)
	}
	// A pooled mapping must not keep tensors alive.
	m.loop, m.out.first, m.in[0].first, m.in[1].first, m.in[2].first = nil, nil, nil, nil, nil
	mappingPool.Put(m)
}

type mapping struct {
	loop  kernel.Loop
	arity int
	out   walker
	in    [3]walker
}

var mappingPool = sync.Pool{New: func() any { return new(mapping) }}

func (m *mapping) run(start, stop int) {
	scratch := tilePool.Get().(*tiles)
	defer tilePool.Put(scratch)
	casts := &scratch[4]
	var in [3]unsafe.Pointer
	for i := range m.arity {
		if w := &m.in[i]; w.isConstant() {
			in[i] = w.read(0, min(stop-start, tileElements), &scratch[i], casts)
		}
	}
	for start < stop {
		n := m.out.limit(start, stop-start)
		for i := range m.arity {
			n = m.in[i].limit(start, n)
		}
		for i := range m.arity {
			if w := &m.in[i]; !w.isConstant() {
				in[i] = w.read(start, n, &scratch[i], casts)
			}
		}
		if out := m.out.address(start, n); out != nil && m.out.stored == m.out.computed {
			m.loop(n, out, in[0], in[1], in[2])
		} else {
			m.loop(n, unsafe.Pointer(&scratch[3]), in[0], in[1], in[2])
			m.out.write(start, n, &scratch[3], casts)
		}
		start += n
	}
}

// walker reads or writes ranges of a strided tensor's row-major order.
type walker struct {
	first            unsafe.Pointer
	outer            []span
	row              span
	stored, computed DType
}

// start points w at d, broadcast to shape.
func (w *walker) start(d Dense, shape Shape, computed DType) {
	spans := mergeAxes(w.outer, d.Geometry, shape)
	w.first, w.outer, w.row = d.Pointer(), spans[:len(spans)-1], spans[len(spans)-1]
	w.stored, w.computed = d.dtype, computed
}

func (w *walker) isConstant() bool { return len(w.outer) == 0 && w.row.stride == 0 }

// limit shortens a range to what one call of the loop can take from this operand.
func (w *walker) limit(start, n int) int {
	if w.row.stride == 1 && (w.row.length >= longRow || len(w.outer) == 0) {
		n = min(n, w.row.length-start%w.row.length)
		if w.stored == w.computed {
			return n
		}
	}
	return min(n, tileElements)
}

// locate returns the address of an element, and how many remain in its row.
func (w *walker) locate(index int) (address unsafe.Pointer, rest int) {
	if len(w.outer) == 0 {
		return unsafe.Add(w.first, index*w.row.stride*w.stored.Size()), w.row.length - index
	}
	column := index % w.row.length
	offset := column * w.row.stride
	index /= w.row.length
	for i := len(w.outer) - 1; i >= 0; i-- {
		offset += index % w.outer[i].length * w.outer[i].stride
		index /= w.outer[i].length
	}
	return unsafe.Add(w.first, offset*w.stored.Size()), w.row.length - column
}

// address returns where a range lies, or nil if it is not contiguous.
func (w *walker) address(start, n int) unsafe.Pointer {
	if w.row.stride != 1 || n > w.row.length {
		return nil
	}
	if address, rest := w.locate(start); n <= rest {
		return address
	}
	return nil
}

// read returns a range in the computed dtype, in place if it can and else in buffer.
func (w *walker) read(start, n int, buffer, casts *tile) unsafe.Pointer {
	from := w.address(start, n)
	if from == nil {
		if from = unsafe.Pointer(buffer); w.stored != w.computed {
			from = unsafe.Pointer(casts)
		}
		w.transfer(start, n, from, false)
	}
	if w.stored == w.computed {
		return from
	}
	castLoops[w.computed][w.stored](n, unsafe.Pointer(buffer), from, nil, nil)
	return unsafe.Pointer(buffer)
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
		address, rest := w.locate(start + done)
		rows, columns, rowStride := 1, min(rest, n-done), 0
		if columns == w.row.length && len(w.outer) > 0 {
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
