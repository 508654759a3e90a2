package kernel

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestPrepackedProducts(t *testing.T) {
	eachSet(t, func(t *testing.T, set Float32Set) {
		r := rand.New(rand.NewPCG(1, 1))
		// Each size crosses the edge of a tile, a strip or a block of the summed axis.
		for _, size := range [][3]int{{1, 130, 4100}, {2, 64, 9}, {3, 64, 1}, {4, 65, 9}, {5, 128, 70}, {6, 64, 3}, {7, 209, 261}, {24, 128, 513}, {32, 5, 40}, {55, 144, 1030}} {
			m, n, k := size[0], size[1], size[2]
			a, b, bias := randomMatrix[float32](r, m, k, 0), randomMatrix[float32](r, k, n, r.IntN(2)), randomMatrix[float32](r, 1, n, 0)
			p := Prepacked[float32]{Set: set.Matrices, K: k, N: n}
			p.First = &make([]float32, p.Len())[0]
			p.Fill(b, 0, n)
			got, want := make([]float32, (m+1)*(n+1)), make([]float32, (m+1)*(n+1))
			for i := range m * n {
				total := *bias.at(0, i%n)
				for j := range k {
					total += *a.at(i/n, j) * *b.at(j, i%n)
				}
				want[i/n*(n+1)+i%n] = total
			}
			for column := 0; column < n; column += 2 * ColumnStep {
				p.Multiply(MatrixOf(got, n+1, 1), a, bias.First, m, column, min(2*ColumnStep, n-column))
			}
			require.Equal(t, want, got, "%v", size)
		}
	})
}
