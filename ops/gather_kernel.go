package ops

import (
	"math"
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/tensor"
)

// elsewhere is the offset of an element that another rank holds.
const elsewhere = math.MinInt64

// minusZero stands for such an element. It is the one float that changes no sum, not even another minus zero.
var minusZero = math.Copysign(0, -1)

// addresses locates elements in one rank's piece of x, by a stride for each
// axis of the looked-up shape, plus an offset from a table that broadcasts to it.
type addresses struct {
	first   int
	strides []int
	offsets tensor.Dense
}

// address checks a rank's indices, and locates them in held, which is a piece like operand 0.
func (k *lookup) address(l *local, held tensor.Dense) addresses {
	a, table := addresses{strides: make([]int, len(k.shape))}, tensor.Shape{}
	for axis, p := range k.picks {
		if stride := held.Strides()[axis]; p.to >= 0 {
			a.first, a.strides[p.to] = a.first+p.start*stride, p.step*stride
		} else {
			table, _ = tensor.BroadcastShapes(table, l.In[p.operand].Shape())
		}
	}
	a.offsets = l.Zeros(tensor.Int64, table)
	offsets := tensor.Data[int](a.offsets)
	for axis, p := range k.picks {
		if p.to >= 0 {
			continue
		}
		given, n := l.In[p.operand], k.from[axis]
		corner, length, stride := l.InBox(0).Corner[axis], held.Shape()[axis], held.Strides()[axis]
		for i, index := range interruptibly(l.Stream,
			tensor.Data[int](l.Contiguous(l.Cast(given, tensor.Int64).Broadcast(table)))) {
			if uint(index) >= uint(n) {
				if given.DType() == tensor.Uint64 {
					panic(badIndex(uint(index), axis, n))
				}
				index = checkedIndex(index, axis, n)
			}
			index -= corner
			if uint(index) < uint(length) && offsets[i] != elsewhere {
				offsets[i] += index * stride
			} else {
				offsets[i] = elsewhere
			}
		}
	}
	return a
}

// stride is a step, or a place, in each of x, the table of offsets, and the tensor of the looked-up shape.
type stride struct{ held, table, looked int }

func (s stride) times(n int) stride { return stride{s.held * n, s.table * n, s.looked * n} }

func (s stride) plus(t stride) stride {
	return stride{s.held + t.held, s.table + t.table, s.looked + t.looked}
}

// walk visits the looked-up shape in row-major order, with evenly spaced axes merged.
type walk struct {
	held, looked unsafe.Pointer
	offsets      []int
	first        int
	lengths      []int
	steps        []stride
}

func (a addresses) walk(held, looked tensor.Dense) *walk {
	w := &walk{
		held: held.Pointer(), looked: looked.Pointer(), offsets: tensor.Data[int](a.offsets),
		first: a.first, lengths: []int{1}, steps: []stride{{}},
	}
	table := a.offsets.Broadcast(looked.Shape()).Strides()
	for axis, n := range looked.Shape() {
		last, step := len(w.lengths)-1, stride{a.strides[axis], table[axis], looked.Strides()[axis]}
		switch {
		case n == 1:
		case w.lengths[last] == 1 || w.steps[last] == step.times(n):
			w.lengths[last], w.steps[last] = w.lengths[last]*n, step
		default:
			w.lengths = append(w.lengths, n)
			w.steps = append(w.steps, step)
		}
	}
	return w
}

// rows calls visit for each piece of a row in a range of positions.
func (w *walk) rows(start, stop int, visit func(at, step stride, n int)) {
	last := len(w.lengths) - 1
	for start < stop {
		at, rest := stride{held: w.first}, start
		for axis, n := range slices.Backward(w.lengths) {
			at, rest = at.plus(w.steps[axis].times(rest%n)), rest/n
		}
		n := min(stop-start, w.lengths[last]-start%w.lengths[last])
		visit(at, w.steps[last], n)
		start += n
	}
}

func elementAt[T any](first unsafe.Pointer, offset int) *T {
	var zero T
	return (*T)(unsafe.Add(first, offset*int(unsafe.Sizeof(zero))))
}

// isRun reports whether a row is contiguous on both sides, and on this rank.
func (w *walk) isRun(at, step stride) bool {
	return step == stride{1, 0, 1} && w.offsets[at.table] != elsewhere
}

var readers = [...]func(w *walk, start, stop int, filler uint64){
	1: readRows[uint8], 2: readRows[uint16], 4: readRows[uint32], 8: readRows[uint64],
}

// read fills out from held.
func (a addresses) read(l *local, held, out tensor.Dense) {
	w, size := a.walk(held, out), out.DType().Size()
	// The filler has the bits of minusZero.
	var filler uint64
	if out.DType().IsFloat() {
		filler = 1 << (8*size - 1)
	}
	l.ForRange(out.Size(), 1, func(start, stop int) { readers[size](w, start, stop, filler) })
}

func readRows[T uint8 | uint16 | uint32 | uint64](w *walk, start, stop int, filler uint64) {
	w.rows(start, stop, func(at, step stride, n int) {
		out := unsafe.Slice(elementAt[T](w.looked, at.looked), n)
		if w.isRun(at, step) {
			copy(out, unsafe.Slice(elementAt[T](w.held, at.held+w.offsets[at.table]), n))
			return
		}
		for i := range out {
			if offset := w.offsets[at.table+i*step.table]; offset != elsewhere {
				out[i] = *elementAt[T](w.held, at.held+i*step.held+offset)
			} else {
				out[i] = T(filler)
			}
		}
	})
}

var writers = [...]func(w *walk, start, stop int){
	1: writeRows[uint8], 2: writeRows[uint16], 4: writeRows[uint32], 8: writeRows[uint64],
}

// write stores values in held. One goroutine does so, in order, so that the last write wins.
func (a addresses) write(l *local, held, values tensor.Dense) {
	a.inOrder(l, held, values, writers[held.DType().Size()])
}

func (a addresses) inOrder(l *local, held, values tensor.Dense, visit func(w *walk, start, stop int)) {
	w := a.walk(held, values)
	for start := 0; start < values.Size(); start += pollElements {
		l.CheckInterrupt()
		visit(w, start, min(start+pollElements, values.Size()))
	}
}

func writeRows[T any](w *walk, start, stop int) {
	w.rows(start, stop, func(at, step stride, n int) {
		if w.isRun(at, step) {
			copy(unsafe.Slice(elementAt[T](w.held, at.held+w.offsets[at.table]), n),
				unsafe.Slice(elementAt[T](w.looked, at.looked), n))
			return
		}
		for ; n > 0; n, at = n-1, at.plus(step) {
			if offset := w.offsets[at.table]; offset != elsewhere {
				*elementAt[T](w.held, at.held+offset) = *elementAt[T](w.looked, at.looked)
			}
		}
	})
}

// add adds values, in order, to held, which is float32, float64 or int64.
func (a addresses) add(l *local, held, values tensor.Dense) {
	switch held.DType() {
	case tensor.Float64:
		a.inOrder(l, held, values, addAll[float64])
	case tensor.Int64:
		a.inOrder(l, held, values, addAll[int64])
	default:
		a.inOrder(l, held, values, addAll[float32])
	}
}

func addAll[T float32 | float64 | int64](w *walk, start, stop int) {
	w.rows(start, stop, func(at, step stride, n int) {
		for ; n > 0; n, at = n-1, at.plus(step) {
			if offset := w.offsets[at.table]; offset != elsewhere {
				*elementAt[T](w.held, at.held+offset) += *elementAt[T](w.looked, at.looked)
			}
		}
	})
}
