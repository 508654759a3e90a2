package dist

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/tensor"
)

func TestChecksumsSeeEveryElementAndNoStrides(t *testing.T) {
	var s tensor.Stream
	defer s.Close()
	d := s.Zeros(tensor.Int64, tensor.Shape{3, 400, 500})
	constant := checksum(tensor.IntScalar(0).Dense(tensor.Int64).Broadcast(d.Shape()))
	require.Equal(t, constant, checksum(d))
	seen := map[uint64]bool{constant: true}
	for _, index := range []int{d.Size() - 1, 0, 300_000} {
		tensor.Data[int64](d)[index] = 1
		view := d.Permute([]int{0, 2, 1})
		require.Equal(t, checksum(s.Clone(view)), checksum(view))
		require.False(t, seen[checksum(view)])
		seen[checksum(view)] = true
	}
}

func TestALongHistoryIsForgottenButItsDigestIsNot(t *testing.T) {
	a, b := &origin{digest: 1}, &origin{digest: 2}
	for range 3 * deepestHistory {
		a, b = derive(0, a.call, []*origin{a}), derive(0, b.call, []*origin{b})
	}
	require.NotEqual(t, a.digest, b.digest)
	length := 0
	for o := a; o.madeFrom() != nil; o = o.madeFrom()[0] {
		length++
	}
	require.LessOrEqual(t, length, deepestHistory)
}
