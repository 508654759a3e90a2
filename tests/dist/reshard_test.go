package dist_test

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/pool"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

type collectives []dist.Collective

func (c *collectives) Collective(next dist.Collective) { *c = append(*c, next) }

func (c collectives) sums() (count int) {
	for _, one := range c {
		if one.Kind == dist.AllReduce || one.Kind == dist.ReduceScatter {
			count++
		}
	}
	return count
}

func reshard(v *dist.Value, to *dist.Spec) (moved *dist.Value, seen collectives) {
	c := dist.Context{Observer: &seen}
	defer c.Stream.Close()
	moved = c.Reshard(v, to)
	return moved, seen
}

// matrixLayouts lists every layout of an int64 matrix on a mesh.
func matrixLayouts(mesh *dist.Mesh, shape ...int) (specs []*dist.Spec) {
	options := dist.Placements{kit.R, kit.S0, kit.S1, kit.P}
	for number := range 1 << (2 * mesh.NDim()) {
		placements := make(dist.Placements, mesh.NDim())
		for dim := range placements {
			placements[dim] = options[number>>(2*dim)%4]
		}
		specs = append(specs, dist.DenseSpec(tensor.Int64, shape).On(mesh, placements))
	}
	return specs
}

// piece works out a rank's elements from the chunk rule alone: the matrix holds 1, 2, 3 and so on.
// The ranks whose pieces add up to those elements share a group.
func piece(spec *dist.Spec, position int) (elements []int64, group string) {
	var held [2][]int
	for axis := range held {
		for i := range spec.Shape[axis] {
			held[axis] = append(held[axis], i)
		}
	}
	for dim, p := range spec.Placements {
		meshShape := spec.Mesh.Shape()
		ranks := meshShape[dim]
		coordinate := position / tensor.Shape(meshShape[dim+1:]).Size() % ranks
		if all := held[p.Axis()]; p.IsShard() {
			chunk := (len(all) + ranks - 1) / ranks
			held[p.Axis()] = all[min(coordinate*chunk, len(all)):min((coordinate+1)*chunk, len(all))]
		}
		if !p.IsPartial() {
			group += string(rune('0' + coordinate))
		}
	}
	for _, row := range held[0] {
		for _, column := range held[1] {
			elements = append(elements, int64(row*spec.Shape[1]+column+1))
		}
	}
	return elements, group
}

// scatter makes the matrix with unequal addends of mixed sign.
func scatter(spec *dist.Spec) *dist.Value {
	var s tensor.Stream
	defer s.Close()
	source, left := rand.New(rand.NewPCG(0, 0)), map[string]int64{}
	shards := map[int]tensor.Dense{}
	distinct := originals(spec)
	for _, position := range slices.Backward(distinct) {
		elements, group := piece(spec, position)
		isFirst := !slices.ContainsFunc(distinct, func(earlier int) bool {
			_, other := piece(spec, earlier)
			return earlier < position && other == group
		})
		share := source.Int64N(19) - 9
		if isFirst {
			share = 1 - left[group]
		}
		left[group] += share
		for i := range elements {
			elements[i] *= share
		}
		shards[position] = tensor.FromSlice(&s, elements, spec.Boxes()[position].Shape())
	}
	return dist.NewValue(spec, func(position int, _ dist.Box) tensor.Dense { return shards[original(spec, position)] })
}

// original returns the first position, in any process, with the same data.
func original(spec *dist.Spec, position int) int {
	for dim, p := range spec.Placements {
		shape := spec.Mesh.Shape()
		if stride := tensor.Shape(shape[dim+1:]).Size(); p.IsReplicate() {
			position -= position / stride % shape[dim] * stride
		}
	}
	return position
}

func originals(spec *dist.Spec) (positions []int) {
	for position := range spec.Boxes() {
		if original(spec, position) == position {
			positions = append(positions, position)
		}
	}
	return positions
}

// checkShards returns an error unless every rank of v holds its part of the matrix.
func checkShards(v *dist.Value, spec *dist.Spec) error {
	if !v.Spec.Equal(spec) {
		return fmt.Errorf("the result is %v", v.Spec)
	}
	sums, wanted := map[string][]int64{}, map[string][]int64{}
	for position := range spec.Boxes() {
		elements, group := piece(spec, position)
		got := tensor.ToSlice[int64](v.Shard(position))
		if len(got) != len(elements) {
			return fmt.Errorf("position %d holds %v in place of %v", position, got, elements)
		}
		for i, earlier := range sums[group] {
			got[i] += earlier
		}
		sums[group], wanted[group] = got, elements
	}
	for group, want := range wanted {
		if !slices.Equal(sums[group], want) {
			return fmt.Errorf("coordinates %s hold %v in place of %v", group, sums[group], want)
		}
	}
	return nil
}

func TestEveryPairOfLayoutsOnOneMesh(t *testing.T) {
	matrices := [][]int{{5, 7}, {1, 2}, {0, 2}}
	for _, meshShape := range [][]int{{1}, {2}, {3}, {4}, {2, 2}, {2, 3}, {1, 2}, {3, 1}, {2, 1, 2}, {2, 2, 2}} {
		mesh := kit.Mesh(meshShape...)
		if mesh.NDim() == 3 {
			matrices = matrices[:1]
		}
		for _, shape := range matrices {
			specs := matrixLayouts(mesh, shape...)
			for _, from := range kit.Sweep(specs, 4) {
				for _, to := range specs {
					checkPair(t, from, to)
				}
			}
		}
	}
}

func checkPair(t *testing.T, from, to *dist.Spec) {
	v := scatter(from)
	moved, seen := reshard(v, to)
	require.NoError(t, checkShards(moved, to), "%v to %v", from, to)
	require.NoError(t, checkShards(v, from), "the source of %v to %v", from, to)

	// Each pending sum that has to go is reduced once, and never again.
	sums, cuts := 0, 0
	for dim, ranks := range from.Mesh.Shape() {
		if ranks > 1 && from.Placements[dim].IsPartial() && !to.Placements[dim].IsPartial() {
			sums++
		}
		if ranks > 1 && from.Placements[dim].IsShard() {
			cuts++
		}
	}
	require.Equal(t, sums, seen.sums(), "%v to %v: %v", from, to, seen)
	if sums+cuts == 0 || from == to {
		require.Empty(t, seen, "%v to %v", from, to)
	}
	for _, c := range seen {
		require.Greater(t, from.Mesh.Shape()[from.Mesh.Dim(c.MeshDim)], 1, "%v to %v: %v", from, to, seen)
	}
	if sums > 0 {
		moved, seen = reshard(v, to)
		require.NoError(t, checkShards(moved, to), "%v to %v again", from, to)
		require.Zero(t, seen.sums(), "%v to %v again: %v", from, to, seen)
	}
}

func TestCollectiveOfEachChange(t *testing.T) {
	on := func(placements ...dist.Placement) *dist.Spec {
		return dist.DenseSpec(tensor.Int64, tensor.Shape{4, 6}).On(kit.Mesh(2, 2), placements)
	}
	const whole = 4 * 6 * 8
	along := func(kind dist.CollectiveKind, dim string, bytes int) dist.Collective {
		return dist.Collective{Kind: kind, MeshDim: dim, Bytes: bytes}
	}
	R, P, S0, S1 := kit.R, kit.P, kit.S0, kit.S1
	for _, c := range []struct {
		from, to *dist.Spec
		want     collectives
	}{
		{on(R, R), on(S0, S0), nil},
		{on(R, S0), on(P, P), nil},
		{on(S0, R), on(S0, S0), nil},
		{on(S0, R), on(R, R), collectives{along(dist.AllGather, "d0", whole)}},
		{on(R, S0), on(R, S1), collectives{along(dist.AllToAll, "d1", whole/2)}},
		{on(P, R), on(R, R), collectives{along(dist.AllReduce, "d0", whole)}},
		{on(S0, P), on(S0, S1), collectives{along(dist.ReduceScatter, "d1", whole/2)}},
		{on(S0, S0), on(R, R), collectives{along(dist.AllGather, "d1", whole/2), along(dist.AllGather, "d0", whole)}},
		{on(P, P), on(S0, S0), collectives{along(dist.ReduceScatter, "d0", whole), along(dist.ReduceScatter, "d1", whole/2)}},
	} {
		_, seen := reshard(scatter(c.from), c.to)
		require.Equal(t, c.want, seen, "%v to %v", c.from, c.to)
	}
}

func TestEveryPairOfLayoutsAcrossMeshes(t *testing.T) {
	grid := kit.Mesh(2, 2)
	meshes := []*dist.Mesh{grid, grid.Slice(0, 1), grid.Slice(1, 0), dist.NewMesh([]int{3}, []int{7, 5, 6}, nil), kit.Mesh(1), kit.Mesh(4)}
	specs := []*dist.Spec{dist.DenseSpec(tensor.Int64, tensor.Shape{5, 2})}
	for _, mesh := range meshes {
		specs = append(specs, matrixLayouts(mesh, 5, 2)...)
	}
	for _, from := range specs {
		for _, to := range specs {
			moved, seen := reshard(scatter(from), to)
			require.NoError(t, checkShards(moved, to), "%v to %v", from, to)
			if !from.IsDist() {
				require.Empty(t, seen)
			}
		}
	}
}

func TestOnlyRanksThatLackDataReceive(t *testing.T) {
	grid, matrix := kit.Mesh(2, 2), dist.DenseSpec(tensor.Int64, tensor.Shape{4, 2})
	v := scatter(matrix.On(grid, dist.Placements{kit.R, kit.S0}))
	_, seen := reshard(v, matrix.On(grid.Slice(0, 1), dist.Placements{kit.S0}))
	require.Empty(t, seen)
	_, seen = reshard(v, matrix.On(grid.Slice(1, 1), dist.Placements{kit.S0}))
	require.Equal(t, collectives{{Kind: dist.SendRecv, Bytes: 32}}, seen)
}

func TestReplicaBecomesAPendingSumOnCoordinateZero(t *testing.T) {
	specs := matrixLayouts(kit.Mesh(2), 1, 2)
	moved, _ := reshard(scatter(specs[0]), specs[3])
	require.Equal(t, []int64{1, 2}, tensor.ToSlice[int64](moved.Shard(0)))
	require.Equal(t, []int64{0, 0}, tensor.ToSlice[int64](moved.Shard(1)))
}

// Kept sums make a reshard depend on earlier ones, so this moves old values again as well as new ones.
func TestAnySequenceOfReshardsKeepsTheValueAndFreesItsBuffers(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		live := pool.Read().Live
		shape := rapid.SliceOfN(rapid.SampledFrom([]int{0, 1, 2, 5, 7, 40}), 2, 2).Draw(t, "shape")
		var specs []*dist.Spec
		for range 2 {
			mesh := kit.Mesh(rapid.SliceOfN(rapid.IntRange(1, 3), 1, 3).Draw(t, "mesh")...)
			specs = append(specs, matrixLayouts(mesh, shape...)...)
		}
		drawSpec := func() *dist.Spec { return specs[rapid.IntRange(0, len(specs)-1).Draw(t, "layout")] }
		values := []*dist.Value{scatter(drawSpec())}
		for range 8 {
			from, to := values[rapid.IntRange(0, len(values)-1).Draw(t, "source")], drawSpec()
			moved, _ := reshard(from, to)
			require.NoError(t, checkShards(moved, to), "%v to %v", from.Spec, to)
			values = append(values, moved)
		}
		for _, v := range values {
			v.Release()
		}
		require.LessOrEqual(t, pool.Read().Live, live)
	})
}
