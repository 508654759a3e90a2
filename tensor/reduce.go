package tensor

import (
	"math"
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
)

// Reduction is a way to combine many elements into one.
type Reduction uint8

// The reductions. On bools, Sum and Max mean "any", and Product and Min mean "all".
const (
	Sum Reduction = iota
	Product
	Max
	Min
)

// Identity returns the result of reducing no elements of a dtype.
func (r Reduction) Identity(dtype DType) Scalar {
	spare := 64 - 8*dtype.Size()
	switch {
	case r == Sum, r == Max && (dtype.IsUnsigned() || dtype == Bool):
		return IntScalar(0)
	case r == Product:
		return IntScalar(1)
	case dtype.IsFloat() && r == Max:
		return FloatScalar(math.Inf(-1))
	case dtype.IsFloat():
		return FloatScalar(math.Inf(1))
	case r == Max:
		return IntScalar(math.MinInt64 >> spare)
	case dtype.IsUnsigned():
		return UintScalar(math.MaxUint64 >> spare)
	default:
		return IntScalar(math.MaxInt64 >> spare)
	}
}

// folder is one reduction on one dtype.
type folder interface {
	combineLoop() kernel.Loop
	// foldBlocks reduces each block of the middle axis of in, which is (outer, n, inner).
	foldBlocks(s *Stream, out, in Dense, block int)
}

type typedFolder[T kernel.Number] struct {
	row     func([]T) T
	combine func(out, a, b []T)
}

func foldersOf[T kernel.Number]() [4]folder {
	return [4]folder{
		Sum:     typedFolder[T]{kernel.Sum[T], kernel.Add[T]},
		Product: typedFolder[T]{product[T], kernel.Multiply[T]},
		Max:     typedFolder[T]{kernel.Max[T], kernel.Maximum[T]},
		Min:     typedFolder[T]{kernel.Min[T], kernel.Minimum[T]},
	}
}

func product[T kernel.Number](a []T) T {
	total := T(1)
	for _, x := range a {
		total *= x
	}
	return total
}

var folders = func() [dtypeCount][4]folder {
	bytes, vector := foldersOf[uint8](), &kernel.Float32
	return [dtypeCount][4]folder{
		Bool: {Sum: bytes[Max], Product: bytes[Min], Max: bytes[Max], Min: bytes[Min]},
		Int8: foldersOf[int8](), Int16: foldersOf[int16](), Int32: foldersOf[int32](), Int64: foldersOf[int64](),
		Uint8: bytes, Uint16: foldersOf[uint16](), Uint32: foldersOf[uint32](), Uint64: foldersOf[uint64](),
		Float64: foldersOf[float64](),
		Float32: {
			Sum:     typedFolder[float32]{vector.Sum, vector.Add},
			Product: typedFolder[float32]{product[float32], vector.Multiply},
			Max:     typedFolder[float32]{vector.Max, vector.Maximum},
			Min:     typedFolder[float32]{vector.Min, vector.Minimum},
		},
	}
}()

// Combine fills out with the reduction of each pair of elements from a and b.
func (s *Stream) Combine(r Reduction, out, a, b Dense) {
	s.Map(r.Pairwise(out.dtype), out, a, b)
}

// Pairwise returns the loop that reduces pairs of elements of a dtype.
func (r Reduction) Pairwise(dtype DType) *Elementwise {
	dtype = dtype.Compute()
	return &Elementwise{
		Loop: folders[dtype][r].combineLoop(), In: [3]DType{dtype, dtype}, Out: dtype, Form: pairwiseForms[r],
	}
}

// Long axes are reduced in blocks, and then the blocks' results likewise, so
// rounding error grows with the logarithm of the length.
const (
	rowBlock     = 4096
	columnBlock  = 32
	columnsATask = 2048
	// Rows shorter than this are folded many at a time, and a block of them fills so many tiles.
	narrowRow, narrowTiles = 128, 16
)

// Reduce combines d along the given axes, which the result keeps with length 1.
// It computes in the given dtype, or in float32 for a 16-bit float.
func (s *Stream) Reduce(r Reduction, d Dense, axes []int, dtype DType) Dense {
	result := slices.Clone(d.shape)
	for _, axis := range axes {
		result[axis] = 1
	}
	if d.size == 0 {
		return s.Full(dtype, result, r.Identity(dtype))
	}
	if s.Device != CPU {
		return s.reduceOnDevice(r, d, axes, dtype)
	}
	shape := slices.Clone(d.shape)
	d = s.Contiguous(s.Cast(s.Cast(d, dtype), dtype.Compute()))
	for stop := len(shape); stop > 0; stop-- {
		start := stop
		for start > 0 && result[start-1] == 1 {
			start--
		}
		d = s.reduceMiddle(r, s.Reshape(d, Shape{shape[:start].Size(), shape[start:stop].Size(), shape[stop:].Size()}))
		copy(shape[start:stop], result[start:stop])
		stop = start
	}
	return s.Reshape(s.Cast(d, dtype), result)
}

// reductionBlock returns how many rows of that length are folded at a time.
func reductionBlock(inner int) int {
	switch {
	case inner == 1:
		return rowBlock
	case inner < narrowRow:
		return tileElements / inner * narrowTiles
	default:
		return columnBlock
	}
}

func (s *Stream) reduceMiddle(r Reduction, d Dense) Dense {
	if later, ok := s.reduceLater(r, d); ok {
		return later
	}
	block := reductionBlock(d.shape[2])
	for d.shape[1] > 1 {
		out := s.New(d.dtype, d.shape.With(1, parallel.CeilDiv(d.shape[1], block)))
		folders[d.dtype][r].foldBlocks(s, out, d, block)
		d = out
	}
	return d
}

func (f typedFolder[T]) combineLoop() kernel.Loop { return kernel.Binary(f.combine) }

func (f typedFolder[T]) foldBlocks(s *Stream, out, in Dense, block int) {
	dst, src := Data[T](out), Data[T](in)
	n, inner, blocks := in.shape[1], in.shape[2], out.shape[1]
	strips := parallel.CeilDiv(inner, columnsATask)
	s.ForRange(in.shape[0]*blocks*strips, min(n, block)*min(inner, columnsATask), func(start, stop int) {
		for item := start; item < stop; item++ {
			result, column := item/strips, item%strips*columnsATask
			firstRow := result % blocks * block
			rows := min(block, n-firstRow)
			from := src[(result/blocks*n+firstRow)*inner+column:]
			total := dst[result*inner+column:][:min(columnsATask, inner-column)]
			switch {
			case inner == 1:
				total[0] = f.row(from[:rows])
			case inner < narrowRow:
				f.foldNarrow(total, from[:rows*inner])
			default:
				copy(total, from)
				for row := 1; row < rows; row++ {
					f.combine(total, total, from[row*inner:][:len(total)])
				}
			}
		}
	})
}

// foldNarrow reduces contiguous rows as long as total: tile by tile, which reads memory in order, and then by halves.
func (f typedFolder[T]) foldNarrow(total, rows []T) {
	scratch := tilePool.Get().(*tiles)
	defer tilePool.Put(scratch)
	folded := kernel.Slice[T](unsafe.Pointer(scratch), tileElements)
	if step := tileElements / len(total) * len(total); len(rows) > 2*step {
		f.combine(folded[:step], rows[:step], rows[step:2*step])
		for more := range slices.Chunk(rows[2*step:], step) {
			f.combine(folded[:len(more)], folded[:len(more)], more)
		}
		rows = folded[:step]
	}
	for count := len(rows) / len(total); count > 1; count -= count / 2 {
		paired := count / 2 * len(total)
		kept := len(rows) - paired
		f.combine(folded[:paired], rows[:paired], rows[kept:])
		copy(folded[paired:], rows[paired:kept])
		rows = folded[:kept]
	}
	copy(total, rows)
}
