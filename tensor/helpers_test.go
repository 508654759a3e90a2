package tensor

import (
	"flag"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/meshcast/meshcast/internal/half"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
)

func TestMain(m *testing.M) {
	for name, value := range map[string]string{"rapid.seed": "1", "rapid.checks": "500", "rapid.nofailfile": "true"} {
		if err := flag.Set(name, value); err != nil {
			panic(err)
		}
	}
	os.Exit(m.Run())
}

// indices lists every index of a shape in row-major order.
func indices(shape Shape) [][]int {
	all := make([][]int, shape.Size())
	for i := range all {
		all[i] = make([]int, len(shape))
		for axis, rest := len(shape)-1, i; axis >= 0; axis-- {
			all[i][axis], rest = rest%shape[axis], rest/shape[axis]
		}
	}
	return all
}

// at reads one element, broadcasting d, without any of the package's kernels.
func at(d Dense, index ...int) float64 {
	p := d.Pointer()
	for axis, i := range index[len(index)-d.NDim():] {
		p = unsafe.Add(p, i%d.shape[axis]*d.strides[axis]*d.dtype.Size())
	}
	switch d.dtype {
	case Bool, Uint8:
		return read[uint8](p)
	case Int8:
		return read[int8](p)
	case Int16:
		return read[int16](p)
	case Int32:
		return read[int32](p)
	case Int64:
		return read[int64](p)
	case Uint16:
		return read[uint16](p)
	case Uint32:
		return read[uint32](p)
	case Uint64:
		return read[uint64](p)
	case Float16:
		return float64((*half.Float16)(p).Float32())
	case BFloat16:
		return float64((*half.BFloat16)(p).Float32())
	case Float32:
		return read[float32](p)
	default:
		return read[float64](p)
	}
}

func read[T kernel.Number](p unsafe.Pointer) float64 {
	return float64(*(*T)(p))
}

func requireElements(t require.TestingT, got Dense, shape Shape, want func(index []int) float64) {
	require.True(t, shape.Equal(got.shape), "shape %v, want %v", got.shape, shape)
	for _, index := range indices(shape) {
		if w, g := want(index), at(got, index...); w != g {
			require.Equal(t, w, g, "at %v of %v %v", index, got.dtype, shape)
		}
	}
}

// smallIntegers returns values from 0 to 3, which every dtype but bool holds exactly.
func smallIntegers(s *Stream, seed uint64, dtype DType, shape Shape) Dense {
	r, data := rand.New(rand.NewPCG(seed, 0)), make([]int, shape.Size())
	for i := range data {
		data[i] = r.IntN(4)
	}
	return s.Cast(FromSlice(s, data, shape), dtype)
}

func normals(s *Stream, seed uint64, shape ...int) Dense {
	r, d := rand.New(rand.NewPCG(seed, 0)), s.New(Float32, shape)
	for i := range d.size {
		Data[float32](d)[i] = float32(r.NormFloat64())
	}
	return d
}

// drawView returns a tensor whose axes may be permuted, stepped, reversed and offset.
func drawView(t *rapid.T, s *Stream, dtype DType, shape Shape) Dense {
	seed := rapid.Uint64().Draw(t, "seed")
	if rapid.IntRange(0, 3).Draw(t, "layout") == 0 {
		return smallIntegers(s, seed, dtype, shape)
	}
	axes := make([]int, len(shape))
	for i := range axes {
		axes[i] = i
	}
	axes = rapid.Permutation(axes).Draw(t, "axes")
	steps := rapid.SliceOfN(rapid.SampledFrom([]int{1, 1, 1, 2, -1}), len(shape), len(shape)).Draw(t, "steps")
	margin, stored := rapid.IntRange(0, 1).Draw(t, "margin"), make(Shape, len(shape))
	for axis, n := range shape {
		stored[axes[axis]] = n*max(steps[axis], 1) + margin
	}
	d := smallIntegers(s, seed, dtype, stored).Permute(axes)
	for axis, n := range shape {
		if steps[axis] < 0 {
			d = d.Slice(axis, max(n-1, 0), n, -1)
		} else {
			d = d.Slice(axis, margin, n, steps[axis])
		}
	}
	return d
}

// drawShape returns a shape of up to four axes and at most limit elements.
func drawShape(t *rapid.T, limit int) Shape {
	shape := Shape(rapid.SliceOfN(rapid.SampledFrom([]int{2, 3, 1, 5, 17, 70, 1100, 0}), 0, 4).Draw(t, "shape"))
	size := 1
	for axis, n := range shape {
		if size *= max(n, 1); size > limit {
			return shape[:axis]
		}
	}
	return shape
}

// drawBroadcastable returns a shape that broadcasts to the given one.
func drawBroadcastable(t *rapid.T, shape Shape) Shape {
	small := slices.Clone(shape[rapid.IntRange(0, len(shape)).Draw(t, "dropped"):])
	for axis := range small {
		if rapid.IntRange(0, 2).Draw(t, "collapse") == 2 {
			small[axis] = 1
		}
	}
	return small
}

func requireSameOnAnyThreads(t *testing.T, compute func() Dense) {
	defer parallel.SetThreads(parallel.Threads())
	parallel.SetThreads(1)
	want := ToSlice[float32](compute())
	for _, threads := range []int{2, 7} {
		parallel.SetThreads(threads)
		require.True(t, slices.Equal(want, ToSlice[float32](compute())), "%d threads", threads)
	}
}
