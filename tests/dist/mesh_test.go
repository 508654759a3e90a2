package dist_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/dist"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

func TestChunksNestInMeshOrder(t *testing.T) {
	sizes := func(x *mc.Tensor) (all []int) {
		for _, rank := range x.Mesh().Ranks() {
			all = append(all, x.LocalShards()[rank].Size())
		}
		return all
	}
	require.Equal(t, []int{3, 3, 3, 1}, sizes(kit.Count(10).Distribute(kit.Mesh(4), kit.S0)))
	require.Equal(t, []int{2, 2, 1, 0}, sizes(kit.Count(5).Distribute(kit.Mesh(4), mc.Shard(-1))))
	require.Equal(t, []int{3, 2, 3, 2}, sizes(kit.Count(10).Distribute(kit.Mesh(2, 2), kit.S0, kit.S0)))
}

func TestMeshesAreEqualByShapeAndRanks(t *testing.T) {
	grid := mc.NewMesh([]int{2, 3}, "dp", "tp")
	require.True(t, grid.Equal(kit.Mesh(2, 3)))
	require.False(t, grid.Equal(kit.Mesh(3, 2)))
	require.False(t, kit.Mesh(2).Equal(mc.NewMeshOfRanks([]int{1, 0}, []int{2})))
	require.Equal(t, []int{2, 5}, grid.Slice(grid.Dim("tp"), -1).Ranks())
	require.Equal(t, []string{"tp"}, grid.Slice(0, 1).DimNames())
	require.Equal(t, "[[0, 1, 2], [3, 4, 5]]", grid.String())
}

func TestBadMeshesAreRefused(t *testing.T) {
	kit.Raises(t, mc.ErrValue, func() { kit.Mesh() }, "NewMesh: ranks must have 1 to 8 dimensions")
	kit.Raises(t, mc.ErrValue, func() { kit.Mesh(2, 0) }, "ranks must hold 1 to")
	kit.Raises(t, mc.ErrValue, func() { kit.Mesh(1<<40, 1<<40) }, "ranks must hold 1 to")
	kit.Raises(t, mc.ErrValue, func() { dist.NewMesh([]int{2}, []int{1, 1}, nil) }, "got 1 twice")
	kit.Raises(t, mc.ErrValue, func() { dist.NewMesh([]int{2}, []int{0, -1}, nil) }, "got -1")
	kit.Raises(t, mc.ErrValue, func() { dist.NewMesh([]int{2}, []int{0}, nil) }, "ranks must hold 2 ranks")
	kit.Raises(t, mc.ErrValue, func() { mc.NewMesh([]int{2, 2}, "a", "a") }, "dimNames must be distinct")
	kit.Raises(t, mc.ErrValue, func() { kit.Mesh(2).Dim("tp") }, `got "tp"`)
	kit.Raises(t, mc.ErrIndex, func() { kit.Mesh(2).Slice(0, 2) }, "index 2 is out of range")
}
