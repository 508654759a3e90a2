package dist_test

import (
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/dist"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

// allocations returns how many objects and bytes work allocates, with nothing planned before it.
func allocations(work func()) (objects, bytes uint64) {
	var before, after runtime.MemStats
	mc.EmptyCache()
	runtime.ReadMemStats(&before)
	work()
	mc.Sync()
	runtime.ReadMemStats(&after)
	return after.Mallocs - before.Mallocs, after.TotalAlloc - before.TotalAlloc
}

func TestAReshapeAcrossRanksAllocatesLittleBesidesItsResult(t *testing.T) {
	const rows = 1 << 18
	dense := kit.Count(rows, 2)
	x := dense.Distribute(kit.Mesh(2), kit.S1)
	var flat *mc.Tensor
	_, bytes := allocations(func() { flat = x.Reshape(-1) })
	assert.Less(t, bytes, uint64(3*rows*2*8))
	require.True(t, slices.Equal(kit.Floats(dense), kit.Floats(flat)))
}

func TestAReshapeOnMetaTakesNoLongerForMoreElements(t *testing.T) {
	scope, trace := kit.Traced(t)
	mc.Zeros([]int{1 << 40, 6}, mc.OnDevice(mc.Meta)).In(scope).Distribute(kit.Mesh(2), kit.S1).Reshape(-1)
	// Each rank has half of every row, and keeps those of half of the rows.
	require.Equal(t, 4*3<<39, trace.Collectives()[0].Bytes)
}

func TestTenTimesTheRanksAllocateAtMostFifteenTimesAsMuch(t *testing.T) {
	matrix := func(mesh *mc.Mesh, p mc.Placement) *mc.Tensor {
		return kit.Count(256, 256).Distribute(mesh, kit.R).Reshard(mesh, p)
	}
	step := func(level int) func(mesh *mc.Mesh) func() {
		return func(mesh *mc.Mesh) func() {
			layer := mc.NewLinear(16, 16, true)
			optimizer := mc.NewOptimizer(mc.AdamW, mc.Parameters(layer), mc.AdamW.Defaults())
			optimizer.Shard(mc.NewShardingStage(level, mesh, "d0"))
			x := mc.Ones([]int{mesh.Size(), 16}).Distribute(mesh, kit.S0)
			return func() {
				layer.Forward(x).Sum().Backward()
				optimizer.Step()
			}
		}
	}
	on := func(p mc.Placement, work func(x *mc.Tensor, mesh *mc.Mesh)) func(mesh *mc.Mesh) func() {
		return func(mesh *mc.Mesh) func() {
			x := matrix(mesh, p)
			return func() { work(x, mesh) }
		}
	}
	for name, prepare := range map[string]func(mesh *mc.Mesh) func(){
		"slice":      on(kit.S0, func(x *mc.Tensor, _ *mc.Mesh) { x.At(mc.From(1).Step(2)) }),
		"flatten":    on(kit.S1, func(x *mc.Tensor, _ *mc.Mesh) { x.Reshape(-1) }),
		"all-to-all": on(kit.S0, func(x *mc.Tensor, mesh *mc.Mesh) { x.Reshard(mesh, kit.S1) }),
		"scatter":    on(kit.P, func(x *mc.Tensor, mesh *mc.Mesh) { x.Reshard(mesh, kit.S0) }),
		"other mesh": on(kit.S0, func(x *mc.Tensor, mesh *mc.Mesh) { x.Reshard(kit.Mesh(mesh.Size()+1), kit.S1) }),
		"stage 1":    step(1), "stage 2": step(2), "stage 3": step(3),
	} {
		few, _ := allocations(prepare(kit.Mesh(40)))
		many, _ := allocations(prepare(kit.Mesh(400)))
		assert.LessOrEqual(t, many, 15*few, name)
	}
}

func drawLayout(t *rapid.T, mesh *dist.Mesh, shape tensor.Shape) *dist.Spec {
	placements := make(dist.Placements, mesh.NDim())
	for dim := range placements {
		if axis := rapid.IntRange(-1, len(shape)-1).Draw(t, "axis"); axis >= 0 {
			placements[dim] = dist.Shard(axis)
		}
	}
	return dist.DenseSpec(tensor.Int64, shape).On(mesh, placements)
}

func holds(spec *dist.Spec, position, index int) bool {
	box := spec.Boxes()[position]
	for axis, n := range slices.Backward(spec.Shape) {
		if at := index%n - box.Corner[axis]; at < 0 || at >= box.Shape()[axis] {
			return false
		}
		index /= n
	}
	return true
}

// countedTraffic follows each element of a reshape to each rank that takes it, from the nearest that has it.
func countedTraffic(from, to *dist.Spec) (seen collectives) {
	shape := tensor.Shape(to.Mesh.Shape())
	between := func(a, b int) (dims []string) {
		for dim, n := range shape {
			if stride := shape[dim+1:].Size(); a/stride%n != b/stride%n {
				dims = append(dims, to.Mesh.DimNames()[dim])
			}
		}
		return dims
	}
	sent, received, along := make([]int, shape.Size()), make([]int, shape.Size()), map[string]bool{}
	for index := range to.Shape.Size() {
		var givers []int
		for position := range sent {
			if holds(from, position, index) {
				givers = append(givers, position)
			}
		}
		for taker := range received {
			if holds(to, taker, index) && !slices.Contains(givers, taker) {
				giver := slices.MinFunc(givers, func(a, b int) int { return len(between(a, taker)) - len(between(b, taker)) })
				sent[giver], received[taker] = sent[giver]+8, received[taker]+8
				for _, name := range between(giver, taker) {
					along[name] = true
				}
			}
		}
	}
	for name := range along {
		if len(along) > 1 {
			name = ""
		}
		seen = collectives{{Kind: dist.AllToAll, MeshDim: name, Bytes: max(slices.Max(sent), slices.Max(received))}}
	}
	return seen
}

func TestAReshapeMovesWhatFollowingEachElementSays(t *testing.T) {
	meshes := []*dist.Mesh{kit.Mesh(3), kit.Mesh(2, 3), kit.Mesh(2, 1, 2), kit.Mesh(2, 2, 3), kit.Mesh(13), kit.Mesh(2, 11)}
	shapes := []tensor.Shape{{420}, {210, 2}, {20, 21}, {21, 20}, {35, 12}, {5, 7, 12}, {14, 6, 5}, {2, 3, 7, 10}}
	rapid.Check(t, func(t *rapid.T) {
		for range 2 {
			mesh := rapid.SampledFrom(meshes).Draw(t, "mesh")
			from := drawLayout(t, mesh, rapid.SampledFrom(shapes).Draw(t, "from"))
			to := drawLayout(t, mesh, rapid.SampledFrom(shapes).Draw(t, "to"))
			dense := kit.Count(from.Shape...).AsType(mc.Int64)
			source := kit.Inner(dense.Distribute(mesh, from.Placements...)).Value()
			got, seen := exchange(to, 0, dist.FlatPiece(source, 0, 0, 420))
			require.Equal(t, mc.Values[int64](dense), got)
			require.Equal(t, countedTraffic(from, to), seen)
		}
	})
}

func TestManyRanksWithLittleDataMoveItBetweenAllLayouts(t *testing.T) {
	all := []dist.Range{{Count: 23, Step: 1}, {Count: 19, Step: 1}}
	for _, mesh := range []*dist.Mesh{kit.Mesh(21), kit.Mesh(2, 19)} {
		specs := matrixLayouts(mesh, 23, 19)
		for _, from := range specs {
			v := scatter(from)
			want := gathered[int64](scatter(from))
			for _, to := range specs {
				moved, _ := reshard(v.Clone(&tensor.Stream{}), to)
				require.NoError(t, checkShards(moved, to), "%v to %v", from, to)
				got, _ := exchange(to, 0, dist.Piece{Source: v, From: all, To: all})
				require.Equal(t, want, got, "%v to %v", from, to)
			}
		}
	}
}

func TestPlansAreBoundedInBytesCountedAndFreed(t *testing.T) {
	for _, test := range []struct {
		mesh   *mc.Mesh
		shapes int
	}{{kit.Mesh(8, 8, 8), 150}, {kit.Mesh(2), 2500}} {
		mc.EmptyCache()
		before := kit.LiveHeap()
		for n := range test.shapes {
			scope := mc.NewScope()
			x := mc.Ones([]int{n + 1, 3}).In(scope).Distribute(test.mesh, slices.Repeat(dist.Placements{kit.S0}, test.mesh.NDim())...)
			require.InDelta(t, 6*(n+1), x.Add(1).Sum().Item(), 0)
			scope.Close()
		}
		kept := kit.LiveHeap() - before - mc.ReadMemoryStats().Pooled
		assert.LessOrEqual(t, mc.CachedBytes(), 24<<20)
		assert.Less(t, kept, mc.CachedBytes())
		assert.Greater(t, kept, mc.CachedBytes()/4)
		mc.EmptyCache()
		assert.Zero(t, mc.CachedBytes())
		assert.Less(t, kit.LiveHeap()-before, 1<<20)
	}
}
