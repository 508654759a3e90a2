package tensor

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPromote(t *testing.T) {
	const none = DType(0)
	for _, c := range [][3]DType{
		{Bool, Bool, Bool}, {Bool, Uint8, Uint8}, {Int8, Int32, Int32}, {Uint8, Uint64, Uint64},
		{Int8, Uint8, Int16}, {Int8, Uint16, Int32}, {Int16, Uint32, Int64}, {Int64, Uint8, Int64}, {Int8, Uint64, none},
		{Int64, Float16, Float16}, {Uint64, Float32, Float32}, {Float16, BFloat16, Float32}, {BFloat16, Float64, Float64},
	} {
		for first := range 2 {
			got, ok := Promote(c[first], c[1-first])
			require.Equal(t, c[2], got, "%v", c)
			require.Equal(t, c[2] != none, ok)
		}
	}
}

func TestScalarsFitExactlyTheirRange(t *testing.T) {
	for dtype, limits := range map[DType][2]int64{Int8: {-128, 127}, Uint8: {0, 255}, Int32: {math.MinInt32, math.MaxInt32}, Uint32: {0, math.MaxUint32}} {
		for i, limit := range limits {
			require.True(t, IntScalar(limit).Fits(dtype))
			require.Equal(t, IntScalar(limit), IntScalar(limit).Dense(dtype).Item())
			require.False(t, IntScalar(limit+int64(2*i-1)).Fits(dtype))
		}
	}
	largest := UintScalar(math.MaxUint64)
	require.Equal(t, largest, largest.Dense(Uint64).Item())
	require.False(t, largest.Fits(Int64))
	require.False(t, IntScalar(-1).Fits(Uint64))
}
