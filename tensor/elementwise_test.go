package tensor

import (
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/meshcast/meshcast/internal/kernel"
)

var anyDType = rapid.SampledFrom(DTypes())

// asDType casts a small whole number.
func asDType(x float64, dtype DType) float64 {
	if dtype == Bool {
		return min(x, 1)
	}
	return x
}

func TestCopyBetweenViewsOfEveryDType(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s Stream
		defer s.Close()
		shape, from := drawShape(t, 80_000), anyDType.Draw(t, "from")
		to, srcShape := from, shape
		if rapid.Bool().Draw(t, "converted") {
			to, srcShape = anyDType.Draw(t, "to"), drawBroadcastable(t, shape)
		}
		src, dst := drawView(t, &s, from, srcShape), drawView(t, &s, to, shape)
		s.Copy(dst, src)
		requireElements(t, dst, shape, func(index []int) float64 { return asDType(at(src, index...), to) })
	})
}

func TestTransposingCopyWritesOnlyItsRegion(t *testing.T) {
	var s Stream
	defer s.Close()
	for _, dtype := range []DType{Uint8, BFloat16, Float32, Int32, Float64} {
		for _, shape := range []Shape{{1, 64, 128}, {3, 131, 150}, {9, 17, 70}} {
			for _, axes := range [][]int{{0, 2, 1}, {2, 0, 1}, {2, 1, 0}} {
				src := smallIntegers(&s, 1, dtype, shape).Permute(axes)
				whole := s.Full(dtype, Shape{src.shape[0], src.shape[1] + 1, src.shape[2] + 1}, IntScalar(9))
				s.Copy(whole.Region([]int{0, 1, 1}, src.shape), src)
				requireElements(t, whole, whole.shape, func(i []int) float64 {
					if i[1] == 0 || i[2] == 0 {
						return 9
					}
					return at(src, i[0], i[1]-1, i[2]-1)
				})
			}
		}
	}
}

func TestCopiesKeepBitsThatAreNaNAsFloats(t *testing.T) {
	var s Stream
	defer s.Close()
	const signalling = 0x7f800001
	d := s.Clone(s.Full(Uint32, Shape{70, 70}, IntScalar(signalling)).SwapAxes(0, 1))
	require.Equal(t, slices.Repeat([]uint32{signalling}, 4900), Data[uint32](d))
}

func TestMapBroadcastsAndCastsThreeInputs(t *testing.T) {
	weigh := &Elementwise{In: [3]DType{Float32, Float32, Float32}, Out: Float32, Loop: kernel.Ternary(func(out, a, b, c []float32) {
		for i := range out {
			out[i] = a[i] + 4*b[i] + 16*c[i]
		}
	})}
	rapid.Check(t, func(t *rapid.T) {
		var s Stream
		defer s.Close()
		shape := drawShape(t, 80_000)
		draw := func(shape Shape) Dense {
			return drawView(t, &s, rapid.OneOf(rapid.Just(Float32), anyDType).Draw(t, "dtype"), shape)
		}
		a, b, c, out := draw(shape), draw(drawBroadcastable(t, shape)), draw(drawBroadcastable(t, shape)), draw(shape)
		before := s.Clone(a)
		if rapid.Bool().Draw(t, "in place") {
			out = a
		}
		s.Map(weigh, out, a, b, c)
		requireElements(t, out, shape, func(i []int) float64 {
			return asDType(at(before, i...)+4*at(b, i...)+16*at(c, i...), out.dtype)
		})
	})
}

func TestFullInEveryDType(t *testing.T) {
	var s Stream
	defer s.Close()
	for _, dtype := range DTypes() {
		for _, shape := range []Shape{{}, {0, 3}, {5}, {33}, {2, 20_001}} {
			requireElements(t, s.Full(dtype, shape, IntScalar(7)), shape, func([]int) float64 { return asDType(7, dtype) })
		}
	}
}

func TestCastsAtTheEdges(t *testing.T) {
	var s Stream
	floats := FromSlice(&s, []float64{-1.9, math.Copysign(0, -1), 1e-300, 2.9}, Shape{4})
	require.Equal(t, []int8{-1, 0, 0, 2}, ToSlice[int8](floats))
	require.Equal(t, []bool{true, false, true, true}, ToSlice[bool](floats))
	require.Equal(t, []bool{true, false, false, true}, ToSlice[bool](s.Cast(floats, Float16)))
	require.Equal(t, []uint8{255, 0}, ToSlice[uint8](FromSlice(&s, []int{-1, 256}, Shape{2})))
	require.Equal(t, []uint64{1 << 63}, ToSlice[uint64](FromSlice(&s, []float32{0x1p63}, Shape{1})))
	// Rounding through float32 would make this a tie, and round it down.
	require.Equal(t, 1+0x1p-10, at(FloatScalar(1+0x1p-11+0x1p-40).Dense(Float16)))
}
