package tensor

import (
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/meshcast/meshcast/internal/fault"
)

func dot(a, b Dense, index []int) (total float64) {
	left, right, last := slices.Clone(index), slices.Clone(index), len(index)-1
	for p := range a.shape[a.NDim()-1] {
		left[last], right[last-1] = p, p
		total += at(a, left...) * at(b, right...)
	}
	return total
}

func TestMatMulOfViewsAndBatches(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s Stream
		defer s.Close()
		length, batch := rapid.SampledFrom([]int{1, 2, 7, 19, 35, 0}), drawShape(t, 18)
		m, n, k := length.Draw(t, "m"), length.Draw(t, "n"), length.Draw(t, "k")
		dtype := rapid.SampledFrom([]DType{Float32, Float32, Float64, Float16, Int16, Uint64}).Draw(t, "dtype")
		aLead, bLead := drawBroadcastable(t, batch), drawBroadcastable(t, batch)
		batch, _ = BroadcastShapes(aLead, bLead)
		a := drawView(t, &s, dtype, append(aLead, m, k))
		b := drawView(t, &s, dtype, append(bLead, k, n))
		if rapid.Bool().Draw(t, "expanded") {
			b = b.Broadcast(slices.Concat(batch, Shape{k, n}))
		}
		got := s.MatMul(a, b, dtype)
		require.Equal(t, dtype, got.dtype)
		requireElements(t, got, append(batch, m, n), func(index []int) float64 { return dot(a, b, index) })
	})
}

func TestLargeProductsAreAccurateAndTheSameOnAnyThreads(t *testing.T) {
	var s Stream
	for _, size := range [][4]int{{1, 200, 300, 270}, {3, 55, 129, 100}, {1, 1, 700, 1100}, {2, 3, 4500, 200}, {2, 1500, 300, 1}, {1, 50, 4200, 20}} {
		count, m, k, n := size[0], size[1], size[2], size[3]
		for _, a := range []Dense{normals(&s, 1, count, m, k), normals(&s, 1, count, k, m).SwapAxes(1, 2)} {
			for _, b := range []Dense{normals(&s, 2, k, n), normals(&s, 2, count, n, k).SwapAxes(1, 2)} {
				requireSameOnAnyThreads(t, func() Dense { return s.MatMul(a, b, Float32) })
				got := s.MatMul(a, b, Float32)
				for i, index := range indices(got.shape) {
					if i%37 == 0 || i == got.size-1 {
						require.InDelta(t, dot(a, b, index), at(got, index...), 1e-6*float64(k), "%v at %v", size, index)
					}
				}
			}
		}
		s.Close()
	}
}

func TestIntegerProductsWrap(t *testing.T) {
	var s Stream
	a := FromSlice(&s, []int8{100, -100, 7, 1}, Shape{2, 2})
	require.Equal(t, []int8{84, -116, -61, 69}, ToSlice[int8](s.MatMul(a, a, Int8)))
}

func TestMatMulSeesAnInterrupt(t *testing.T) {
	s := Stream{Interrupt: new(atomic.Bool)}
	defer s.Close()
	a := normals(&s, 1, 300, 300)
	s.Interrupt.Store(true)
	require.ErrorIs(t, fault.Try(func() { s.MatMul(a, a, Float32) }), fault.Interrupted)
}
