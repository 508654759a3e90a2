package region

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestATreeFindsWhatAScanFinds(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for dims := range 4 {
		boxes := make([]Box, 200)
		for i := range boxes {
			for range dims {
				boxes[i].Corner = append(boxes[i].Corner, random.IntN(12))
				boxes[i].Shape = append(boxes[i].Shape, random.IntN(5))
			}
		}
		for _, count := range []int{0, 1, 7, 100} {
			tree := NewTree(count, func(i int) Box { return boxes[i] })
			for _, box := range boxes[100:] {
				var want []int
				for i, other := range boxes[:count] {
					if other.Meets(box) {
						want = append(want, i)
					}
				}
				require.ElementsMatch(t, want, tree.Meeting(box))
			}
		}
	}
}
