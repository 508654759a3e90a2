package tensor

import (
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

func TestReduceAlongAnyAxes(t *testing.T) {
	combine := map[Reduction]func(a, b float64) float64{Sum: func(a, b float64) float64 { return a + b }, Max: math.Max, Min: math.Min}
	rapid.Check(t, func(t *rapid.T) {
		var s Stream
		defer s.Close()
		d := drawView(t, &s, anyDType.Draw(t, "dtype"), drawShape(t, 80_000))
		r, dtype := rapid.SampledFrom([]Reduction{Sum, Max, Min}).Draw(t, "reduction"), d.dtype
		if r == Sum {
			dtype = rapid.SampledFrom([]DType{Float32, Float64, Int64}).Draw(t, "sum in")
		}
		var axes []int
		shape := slices.Clone(d.shape)
		for axis := range shape {
			if rapid.Bool().Draw(t, "reduced") {
				axes, shape[axis] = append(axes, axis), 1
			}
		}
		position := func(index []int) (flat int) {
			for axis, i := range index {
				flat = flat*shape[axis] + i%shape[axis]
			}
			return flat
		}
		want := slices.Repeat([]float64{at(r.Identity(dtype).Dense(dtype))}, shape.Size())
		for _, index := range indices(d.shape) {
			want[position(index)] = combine[r](want[position(index)], at(d, index...))
		}
		requireElements(t, s.Reduce(r, d, axes, dtype), shape, func(index []int) float64 { return want[position(index)] })
	})
}

func TestOneElementDecidesAProductOrAnExtreme(t *testing.T) {
	var s Stream
	defer s.Close()
	for _, shape := range []Shape{{9001, 1}, {1367, 3}, {12_001, 3}, {701, 51}, {67, 2100}} {
		for _, row := range []int{0, shape[0] / 2, shape[0] - 1} {
			d := s.Full(Float32, shape, IntScalar(1))
			for _, c := range []struct {
				r Reduction
				x float32
			}{{Product, -5}, {Max, 5}, {Min, -5}, {Max, float32(math.NaN())}, {Min, float32(math.NaN())}} {
				Data[float32](d)[(row+1)*shape[1]-1] = c.x
				want := append(slices.Repeat([]float32{1}, shape[1]-1), c.x)
				require.Equal(t, fmt.Sprint(want), fmt.Sprint(ToSlice[float32](s.Reduce(c.r, d, []int{0}, Float32))))
			}
		}
	}
}

func TestNarrowColumnsCountEachRowOnce(t *testing.T) {
	var s Stream
	defer s.Close()
	for _, width := range []int{2, 51, narrowRow - 1} {
		tile := tileElements / width
		for _, rows := range []int{2 * tile, 2*tile + 1, 3*tile - 1, narrowTiles * tile, (narrowTiles+3)*tile + 5} {
			data, want := make([]float32, rows*width), make([]float32, width)
			for i := range data {
				data[i] = float32(1 + i*i%101)
				want[i%width] += data[i]
			}
			sums := s.Reduce(Sum, FromSlice(&s, data, Shape{rows, width}), []int{0}, Float32)
			require.Equal(t, want, ToSlice[float32](sums))
		}
	}
}

func TestIdentities(t *testing.T) {
	for dtype, want := range map[DType]string{
		Bool: "[false true false true]", Int8: "[0 1 -128 127]", Uint16: "[0 1 0 65535]", BFloat16: "[0 1 -Inf +Inf]",
		Int64: "[0 1 -9223372036854775808 9223372036854775807]", Uint64: "[0 1 0 18446744073709551615]",
	} {
		var s Stream
		var got []Scalar
		for _, r := range []Reduction{Sum, Product, Max, Min} {
			got = append(got, s.Reduce(r, s.New(dtype, Shape{0}), []int{0}, dtype).Item())
		}
		require.Equal(t, want, fmt.Sprint(got))
	}
}

func TestTenMillionValuesSumAccurately(t *testing.T) {
	var s Stream
	defer s.Close()
	const n = 10_000_000
	for _, value := range []float32{0.1, 0.7, 1.0 / 3} {
		d := s.Full(Float32, Shape{n}, FloatScalar(float64(value)))
		for _, columns := range []int{1, 2, 200} {
			got := s.Reduce(Sum, s.Reshape(d, Shape{n / columns, columns}), []int{0}, Float32)
			require.InEpsilon(t, float64(value)*float64(n/columns), got.Item().Float(), 1e-6)
		}
		s.Close()
	}
}

func TestHalvesAreSummedInFloat32(t *testing.T) {
	var s Stream
	defer s.Close()
	require.Equal(t, 4096.0, s.Reduce(Sum, s.Full(BFloat16, Shape{4096}, IntScalar(1)), []int{0}, BFloat16).Item().Float())
}

func TestSumsAreTheSameOnAnyThreads(t *testing.T) {
	var s Stream
	defer s.Close()
	d := normals(&s, 1, 300, 150, 7)
	for _, axes := range [][]int{{0}, {1}, {2}, {0, 2}, {0, 1, 2}} {
		requireSameOnAnyThreads(t, func() Dense { return s.Reduce(Sum, d, axes, Float32) })
	}
}
