package tensor

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/meshcast/meshcast/internal/fault"
)

func TestViewsPickTheRightElements(t *testing.T) {
	var s Stream
	d := FromSlice(&s, []int{0, 1, 2, 3, 4, 5}, Shape{2, 3})
	for _, c := range []struct {
		view       Dense
		want       []int
		contiguous bool
	}{
		{d.SwapAxes(0, 1), []int{0, 3, 1, 4, 2, 5}, false},
		{s.Reshape(d, Shape{2, 1, 3}).Permute([]int{1, 0, 2}), []int{0, 1, 2, 3, 4, 5}, true},
		{d.Slice(1, 2, 2, -2), []int{2, 0, 5, 3}, false},
		{d.Slice(0, 2, 0, 1), []int{}, true},
		{d.Region([]int{1, 1}, Shape{1, 2}), []int{4, 5}, true},
		{d.Slice(1, 1, 1, 1).Broadcast(Shape{2, 2, 2}), []int{1, 1, 4, 4, 1, 1, 4, 4}, false},
	} {
		require.Equal(t, c.want, ToSlice[int](c.view))
		require.Equal(t, c.contiguous, c.view.IsContiguous())
	}
}

func TestReshapeKeepsRowMajorOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		var s Stream
		defer s.Close()
		factors := rapid.SliceOfN(rapid.IntRange(1, 4), 0, 5).Draw(t, "factors")
		group := func() (shape Shape) {
			for i, n := range factors {
				if i > 0 && rapid.Bool().Draw(t, "merged") {
					shape[len(shape)-1] *= n
				} else {
					shape = append(shape, n)
				}
			}
			return shape
		}
		from, to := group(), group()
		if rapid.Bool().Draw(t, "reversed") {
			slices.Reverse(to)
		}
		d := drawView(t, &s, Int32, drawBroadcastable(t, from)).Broadcast(from)
		got, old := s.Reshape(d, to), indices(from)
		for i, index := range indices(to) {
			require.Equal(t, at(d, old[i]...), at(got, index...))
		}
	})
}

func TestSplittingAnAxisOfAViewCopiesNothing(t *testing.T) {
	var s Stream
	d := s.New(Float32, Shape{6, 4}).SwapAxes(0, 1)
	require.Equal(t, d.Pointer(), s.Reshape(d, Shape{2, 2, 3, 2}).Pointer())
}

func TestBroadcastShapes(t *testing.T) {
	got, ok := BroadcastShapes(Shape{1, 3, 1}, Shape{2, 0, 1, 5})
	require.True(t, ok)
	require.Equal(t, Shape{2, 0, 3, 5}, got)
	_, ok = BroadcastShapes(Shape{2}, Shape{0})
	require.False(t, ok)
}

func TestImpossibleShapesAreRefused(t *testing.T) {
	for message, shape := range map[string]Shape{
		"no negative length, got (-1,)": {-1}, "33 dimensions": make(Shape, 33), "too large": {0, 1 << 40, 1 << 40},
	} {
		err := fault.Try(func() { shape.Check("shape") })
		require.ErrorIs(t, err, fault.Value)
		require.ErrorContains(t, err, message)
	}
}
