package kernel

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/internal/half"
)

func eachSet(t *testing.T, test func(t *testing.T, set Float32Set)) {
	for _, set := range availableSets() {
		t.Run(set.Name, func(t *testing.T) { test(t, set) })
	}
}

// randomMatrix holds small integers, whose products are exact in any order, with NaN in every gap.
func randomMatrix[T Number](r *rand.Rand, rows, columns, layout int) Matrix[T] {
	gap := r.IntN(2) * 3
	strides := [][2]int{{columns + gap, 1}, {1, rows + gap}, {2*columns + gap, 2}, {-columns - gap, 1}, {1, -rows}, {0, 1}, {1, 0}}[layout]
	data := make([]T, rows*max(strides[0], -strides[0])+columns*max(strides[1], -strides[1])+1)
	for i := range data {
		data[i] = T(math.NaN())
	}
	m := MatrixOf(data[rows*max(-strides[0], 0)+columns*max(-strides[1], 0):], strides[0], strides[1])
	for i := range rows * columns {
		*m.at(i/columns, i%columns) = T(r.IntN(9) - 4)
	}
	return m
}

// narrowed returns m, or as often a copy with the same strides in either kind of 16-bit float.
func narrowed[T Number](set *MatrixSet[T], r *rand.Rand, m Matrix[T], rows, columns int) Operand[T] {
	kind := r.IntN(4)
	if set.Float16 == nil || kind > 1 {
		return Plain(m)
	}
	reach := rows*max(m.Row, -m.Row) + columns*max(m.Column, -m.Column)
	bits := MatrixOf(slices.Repeat([]uint16{0x7fff}, 2*reach+1)[reach:], m.Row, m.Column)
	for i := range rows * columns {
		x := float32(*m.at(i/columns, i%columns))
		*bits.at(i/columns, i%columns) = [...]uint16{uint16(half.ToFloat16(x)), uint16(half.ToBFloat16(x))}[kind]
	}
	return [...]*Widening[T]{set.Float16, set.BFloat16}[kind].Operand(bits)
}

func checkProduct[T Number](t *testing.T, set *MatrixSet[T], r *rand.Rand, m, n, k, aLayout, bLayout int) {
	// The plain loop below takes minutes under the race detector.
	if testing.Short() && m*n*k > 1<<16 && r.IntN(8) > 0 {
		return
	}
	a, b, accumulate, cRow := randomMatrix[T](r, m, k, aLayout), randomMatrix[T](r, k, n, bLayout), r.IntN(2) == 0, n+r.IntN(2)
	got, want := make([]T, m*cRow+20), make([]T, m*cRow+20)
	for i := range got {
		got[i], want[i] = T(i%7), T(i%7)
	}
	for i := range m * n {
		total := &want[i/n*cRow+i%n]
		if !accumulate {
			*total = 0
		}
		for p := range k {
			*total += *a.at(i/n, p) * *b.at(p, i%n)
		}
	}
	p := set.ProductOf(m, n, k, narrowed(set, r, a, m, k), narrowed(set, r, b, k, n), MatrixOf(got, cRow, 1))
	if !p.Swapped && r.IntN(2) == 0 {
		bias := randomMatrix[T](r, 1, n, 0)
		p.Bias = bias.First
		for i := range m * n {
			want[i/n*cRow+i%n] += *bias.at(0, i%n)
		}
	}
	p.Run(accumulate)
	for i := range got {
		if got[i] != want[i] {
			require.Equal(t, want[i], got[i], "element %d of %dx%dx%d, layouts %d and %d", i, m, k, n, aLayout, bLayout)
		}
	}
}

func TestProductsOfEveryShapeAndLayout(t *testing.T) {
	eachSet(t, func(t *testing.T, set Float32Set) { checkProducts(t, set.Matrices) })
	t.Run("float64", func(t *testing.T) { checkProducts(t, Float64Matrices) })
}

func checkProducts[T Number](t *testing.T, set *MatrixSet[T]) {
	r := rand.New(rand.NewPCG(1, 1))
	for m := range 15 {
		for n := range 2*set.panel + 4 {
			checkProduct(t, set, r, m, n, r.IntN(50), r.IntN(7), r.IntN(7))
		}
	}
	// Each size crosses the edge of some block.
	for _, size := range [][3]int{{55, 35, 261}, {9, 530, 33}, {1, 4200, 19}, {7, 601, 35}, {3, 6, 4133}, {301, 1, 70}, {1, 1, 9000}, {200, 330, 288}} {
		for _, layouts := range [][2]int{{0, 0}, {0, 1}, {1, 0}, {1, 1}, {2, 2}, {2, 1}, {3, 4}, {4, 3}, {5, 6}, {6, 5}} {
			checkProduct(t, set, r, size[0], size[1], size[2], layouts[0], layouts[1])
		}
	}
	// These are flipped.
	for _, size := range [][3]int{{9, 18, 128}, {17, 101, 133}, {127, 263, 790}, {35, 70, 4101}} {
		for layout := range 7 {
			checkProduct(t, set, r, size[0], size[1], size[2], layout, 1)
		}
	}
}

func TestZeroTimesInfinityIsNaNInItsColumnOnly(t *testing.T) {
	eachSet(t, func(t *testing.T, set Float32Set) {
		const n, k = 131, 70
		for _, m := range []int{1, 3, 20} {
			for _, strides := range [][2]int{{n, 1}, {1, k}} {
				b, c := MatrixOf(make([]float32, k*n), strides[0], strides[1]), make([]float32, m*n)
				*b.at(k-1, n-2) = float32(math.Inf(1))
				p := set.Matrices.Product(m, n, k, MatrixOf(make([]float32, m*k), k, 1), b, MatrixOf(c, n, 1))
				p.Run(false)
				for i, x := range c {
					require.Equal(t, i%n == n-2, math.IsNaN(float64(x)))
				}
			}
		}
	})
}

func TestRunOverwritesOrAccumulates(t *testing.T) {
	a, c := MatrixOf([]float32{1, 2, 3, 4}, 2, 1), []float32{float32(math.NaN()), 9, 9, 9}
	product := Float32.Matrices.Product(2, 2, 2, a, a.Transposed(), MatrixOf(c, 2, 1))
	product.Run(false)
	require.Equal(t, []float32{5, 11, 11, 25}, c)
	product = Float32.Matrices.Product(2, 2, 2, a, a, MatrixOf(c, 2, 1))
	product.Run(true)
	require.Equal(t, []float32{12, 21, 26, 47}, c)
}
