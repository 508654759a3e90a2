package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

func eachCoding(t *testing.T, test func(t *testing.T, set *BlockSet)) {
	eachSet(t, func(t *testing.T, set Float32Set) {
		t.Run("int8", func(t *testing.T) { test(t, set.Int8) })
		t.Run("int4", func(t *testing.T) { test(t, set.Int4) })
	})
}

func normals(r *rand.Rand, n int) []float32 {
	x := make([]float32, n)
	for i := range x {
		x[i] = float32(r.NormFloat64())
	}
	return x
}

func quantized(set *BlockSet, weights []float32) (blocks []byte, values []float32) {
	blocks, values = make([]byte, len(weights)/BlockWidth*set.Bytes()), make([]float32, len(weights))
	var q Quantizer
	for i := 0; i < len(weights); i += FitBlocks * BlockWidth {
		q.Quantize(set, blocks[i/BlockWidth*set.Bytes():], weights[i:min(i+FitBlocks*BlockWidth, len(weights))])
	}
	set.Dequantize(values, blocks)
	return blocks, values
}

func TestEverySetGivesTheSameBlocksWhichAreCloseAndStay(t *testing.T) {
	eachCoding(t, func(t *testing.T, set *BlockSet) {
		weights := normals(rand.New(rand.NewPCG(1, 1)), 1001*BlockWidth)
		blocks, values := quantized(set, weights)
		portable, _ := quantized(portableBlocks(set.Coding), weights)
		require.Equal(t, portable, blocks)
		var squares float64
		for i, w := range weights {
			squares += float64((w - values[i]) * (w - values[i]))
		}
		// Scales taken from the largest weight alone give 0.0054 and 0.086.
		require.Less(t, math.Sqrt(squares/float64(len(weights))), map[Coding]float64{Int8: 0.0055, Int4: 0.084}[set.Coding])
		_, again := quantized(set, values)
		require.Equal(t, values, again)
	})
}

func TestBlocksOfZerosAndOfWhatIsNotFinite(t *testing.T) {
	eachCoding(t, func(t *testing.T, set *BlockSet) {
		weights := make([]float32, 5*BlockWidth)
		weights[BlockWidth+3], weights[2*BlockWidth] = float32(math.NaN()), float32(math.Inf(-1))
		weights[3*BlockWidth], weights[4*BlockWidth] = 1e-44, 1e30
		_, values := quantized(set, weights)
		for i, v := range values[:4*BlockWidth] {
			require.Equal(t, i/BlockWidth == 1 || i/BlockWidth == 2, v != v)
			require.False(t, v > 1e-30 || v < 0)
		}
		require.InEpsilon(t, 1e30, values[4*BlockWidth], 0.01)
	})
}

func TestBlockProductsAreThoseOfTheDequantizedWeights(t *testing.T) {
	eachCoding(t, func(t *testing.T, set *BlockSet) {
		r := rand.New(rand.NewPCG(1, 1))
		for _, size := range [][3]int{{1, 1, 1}, {1, 23, 3}, {2, 37, 18}, {3, 16, 1}, {4, 7, 2}, {9, 70, 45}, {BlockRows, 33, 5}} {
			m, n, blocks := size[0], size[1], size[2]
			k := blocks * BlockWidth
			codes, weights := quantized(set, normals(r, n*k))
			// With a 127 in each block these round to themselves, or for int8 nearly.
			x, rounded := make([]float32, m*k), make([]byte, m*blocks*set.RoundedBytes())
			for i := range x {
				if x[i] = float32(r.IntN(255) - 127); i%BlockWidth == i/BlockWidth%BlockWidth {
					x[i] = -127
				}
			}
			set.Round(rounded, x)
			got := slices.Repeat([]float32{7}, m*(n+1))
			set.Multiply(MatrixOf(got, n+1, 1), rounded, codes, m, n, blocks)
			for i := range m {
				for j := range n {
					var want float64
					for p := range k {
						want += float64(x[i*k+p]) * float64(weights[j*k+p])
					}
					require.InDelta(t, want, got[i*(n+1)+j], 0.006*math.Sqrt(float64(k)), "%v at %d, %d", size, i, j)
				}
				require.Equal(t, float32(7), got[i*(n+1)+n])
			}
		}
	})
}

func TestAnInputThatIsNotFiniteSpoilsItsRowOnly(t *testing.T) {
	eachCoding(t, func(t *testing.T, set *BlockSet) {
		r := rand.New(rand.NewPCG(1, 1))
		codes, _ := quantized(set, normals(r, 5*BlockWidth))
		for _, bad := range []float64{math.NaN(), math.Inf(1)} {
			for _, m := range []int{2, 6} {
				x, rounded, got := normals(r, m*BlockWidth), make([]byte, m*set.RoundedBytes()), make([]float32, m*5)
				x[BlockWidth+9] = float32(bad)
				set.Round(rounded, x)
				set.Multiply(MatrixOf(got, 5, 1), rounded, codes, m, 5, 1)
				for i, y := range got {
					require.Equal(t, i/5 == 1, y != y)
				}
			}
		}
	})
}
