package meshcast_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

func TestAxesChangeInPlaceWithTheirPlacementsAndGradient(t *testing.T) {
	w := mc.FromSlice([]float32{1, 2, 3}, 3, 1)
	w.SetRequiresGrad(true)
	x := w.Reshard(mc.NewMesh([]int{2}), mc.Shard(0))
	require.Same(t, x, x.UnsqueezeInPlace(0).SqueezeInPlace(mc.WithAxis(-1)))
	require.EqualValues(t, []int{1, 3}, x.Shape())
	require.EqualValues(t, []mc.Placement{mc.Shard(1)}, x.Placements())
	x.Mul(x).Sum().Backward()
	require.EqualValues(t, []int{3, 1}, w.Grad().Shape())
	require.Equal(t, []float32{2, 4, 6}, mc.Values[float32](w.Grad()))
}
