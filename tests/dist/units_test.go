//go:build xla

package dist_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/prim"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/internal/xla"
	"github.com/meshcast/meshcast/tensor"
)

// fourUnits opens the CPU plugin, since few machines have four GPUs. It returns the collectives that XLA is given.
func fourUnits(t *testing.T) *[]string {
	t.Setenv("MESHCAST_DEVICE_COUNT", "4")
	require.Equal(t, 4, tensor.Internal(friend.Key{}).Queue(tensor.XLACPU).Count)
	names := map[prim.Op]dist.CollectiveKind{
		prim.AllReduce: dist.AllReduce, prim.AllGather: dist.AllGather,
		prim.ReduceScatter: dist.ReduceScatter, prim.AllToAll: dist.AllToAll,
	}
	var seen []string
	xla.OnLoad = func(p *prim.Program) {
		if members := p.Members(); members != nil {
			// A GPU takes no other assignment.
			require.Len(t, members, members[len(members)-1]-members[0]+1)
			seen = append(seen, fmt.Sprint(names[p.Outputs[0].Op], p.Outputs[0].Attributes[1:]))
		}
	}
	t.Cleanup(func() { xla.OnLoad = nil })
	return &seen
}

func onDevice(v *dist.Value, device tensor.Device) *dist.Value {
	var c dist.Context
	defer c.Stream.Close()
	return dist.Internal(friend.Key{}).Transfer(&c, v, device)
}

func TestOnFourXLADevicesEachKindOfCollectiveIsXLAs(t *testing.T) {
	seen := fourUnits(t)
	line, grid := kit.Mesh(4), kit.Mesh(2, 2)
	for _, c := range []struct {
		mesh     *dist.Mesh
		from, to dist.Placements
		want     string
	}{
		{line, dist.Placements{kit.P}, dist.Placements{kit.R}, "all_reduce[0 1 2 3]"},
		{line, dist.Placements{kit.S0}, dist.Placements{kit.R}, "all_gather[0 1 2 3]"},
		{line, dist.Placements{kit.P}, dist.Placements{kit.S1}, "reduce_scatter[0 1 2 3]"},
		{line, dist.Placements{kit.S0}, dist.Placements{kit.S1}, "all_to_all[0 1 2 3]"},
		{grid, dist.Placements{kit.S0, kit.R}, dist.Placements{kit.R, kit.R}, "all_gather[0 2 1 3]"},
		{grid, dist.Placements{kit.P, kit.S1}, dist.Placements{kit.R, kit.S1}, "all_reduce[0 2 1 3]"},
		{kit.Mesh(8), dist.Placements{kit.P}, dist.Placements{kit.S0}, "reduce_scatter[0 1 2 3]"},
	} {
		spec := dist.DenseSpec(tensor.Int64, tensor.Shape{41, 37})
		// Every rank computes this, which puts each replica on its own unit.
		x := (*mc.Tensor)(kit.InnerScope(mc.NewScope()).Wrap(onDevice(scatter(spec.On(c.mesh, c.from)), tensor.XLACPU)))
		x = x.Add(x).Sub(x)
		mc.Sync()
		copies := xla.Counts.Copied.Load()
		*seen = nil
		moved, _ := reshard(kit.Inner(x).Value(), spec.On(c.mesh, c.to))
		require.NoError(t, checkShards(onDevice(moved, tensor.CPU), spec.On(c.mesh, c.to)))
		require.Equal(t, []string{c.want}, *seen)
		require.Equal(t, copies, xla.Counts.Copied.Load(), c.want)
	}
}

func TestOnFourXLADevicesEveryLayoutHasTheRightShards(t *testing.T) {
	fourUnits(t)
	source := rand.New(rand.NewPCG(1, 1))
	meshes := []*dist.Mesh{
		kit.Mesh(1), kit.Mesh(3), kit.Mesh(4), kit.Mesh(5), kit.Mesh(2, 2), kit.Mesh(2, 3), kit.Mesh(2, 2, 2),
		dist.NewMesh([]int{2, 2}, []int{3, 1, 0, 6}, nil), dist.NewMesh([]int{2}, []int{2, 3}, nil),
		dist.NewMesh([]int{3}, []int{3, 0, 1}, nil),
	}
	for _, mesh := range meshes {
		for _, shape := range [][]int{{5, 7}, {1, 2}, {0, 2}} {
			// One move in four may end on another mesh.
			for _, other := range []*dist.Mesh{mesh, mesh, mesh, meshes[source.IntN(len(meshes))]} {
				from, to := matrixLayouts(mesh, shape...), matrixLayouts(other, shape...)
				start, end := from[source.IntN(len(from))], to[source.IntN(len(to))]
				_, want := reshard(scatter(start), end)
				moved, got := reshard(onDevice(scatter(start), tensor.XLACPU), end)
				require.NoError(t, checkShards(onDevice(moved, tensor.CPU), end), "%v to %v", start, end)
				require.Equal(t, want, got, "%v to %v", start, end)
			}
		}
	}
}

func TestOnFourXLADevicesReductionsAreThoseOfTheCPU(t *testing.T) {
	fourUnits(t)
	// The first column's sum is lost if it is rounded to 16 bits on the way.
	rows := mc.FromSlice([]float64{256, 1, 0, 1, math.NaN(), 0, 1, 100, 1, -2, 100, 0}).Reshape(4, 3)
	for dtype := tensor.Bool; dtype <= tensor.Float64; dtype++ {
		results := func(device tensor.Device) string {
			x := rows.AsType(dtype).Reshard(kit.Mesh(4), kit.S0).ToDevice(device)
			all := []*mc.Tensor{x.Max(mc.WithAxis(0))}
			if dtype != tensor.Bool {
				sum := func() *mc.Tensor { return x.Sum(mc.WithAxis(0), mc.WithDType(dtype)) }
				all = append(all, sum().Reshard(kit.Mesh(4), kit.S0), sum().Reshard(kit.Mesh(4), kit.R))
			}
			text := ""
			for _, result := range all {
				text += fmt.Sprint(kit.Floats(result))
			}
			return text
		}
		require.Equal(t, results(tensor.CPU), results(tensor.XLACPU), dtype)
	}
}
