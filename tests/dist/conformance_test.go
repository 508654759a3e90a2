package dist_test

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/pool"
	kit "github.com/meshcast/meshcast/internal/testkit"
	"github.com/meshcast/meshcast/tensor"
)

// The tests named TestConformance hold for every transport. They run here in one
// process, and tests/processes runs them again under mpiexec.

// meshesOfThisJob includes meshes that leave processes out, and ones whose ranks are not in order.
func meshesOfThisJob() (meshes []*dist.Mesh) {
	for _, m := range []struct{ shape, ranks []int }{
		{[]int{1}, []int{1}}, {[]int{2}, []int{0, 1}}, {[]int{2}, []int{1, 0}}, {[]int{2}, []int{2, 1}}, {[]int{3}, []int{0, 1, 2}},
		{[]int{4}, []int{0, 1, 2, 3}}, {[]int{4}, []int{3, 0, 2, 1}}, {[]int{2, 2}, []int{0, 1, 2, 3}}, {[]int{2, 2}, []int{0, 2, 3, 1}},
	} {
		if dist.HasRanks(slices.Max(m.ranks) + 1) {
			meshes = append(meshes, dist.NewMesh(m.shape, m.ranks, nil))
		}
	}
	return meshes
}

func gathered[T tensor.Element](v *dist.Value) []T {
	var c dist.Context
	defer c.Stream.Close()
	return tensor.ToSlice[T](c.Gather(v))
}

// requireMatrix checks what this process holds of scatter's matrix, and what it reads.
func requireMatrix(t *testing.T, v *dist.Value, spec *dist.Spec) {
	t.Helper()
	require.True(t, v.Spec.Equal(spec), "%v in place of %v", v.Spec, spec)
	if spec.IsDist() && !spec.IsPartial() {
		for _, position := range spec.Mesh.LocalPositions() {
			want, _ := piece(spec, position)
			require.True(t, slices.Equal(want, tensor.ToSlice[int64](v.Shard(position))), "position %d of %v", position, spec)
		}
	}
	if spec.IsDist() && len(spec.Mesh.LocalPositions()) == 0 {
		require.False(t, v.Shard(0).Valid(), "a process outside the mesh holds data")
	}
	want, _ := piece(spec.On(nil, nil), 0)
	require.True(t, slices.Equal(want, gathered[int64](v)), "the global value of %v", spec)
}

func TestConformanceOfEveryPairOfLayouts(t *testing.T) {
	for _, mesh := range meshesOfThisJob() {
		for _, shape := range [][]int{{5, 7}, {1, 2}, {0, 2}}[:5-2*mesh.NDim()] {
			specs := matrixLayouts(mesh, shape...)
			for _, from := range specs {
				for _, to := range specs {
					moved, _ := reshard(scatter(from), to)
					requireMatrix(t, moved, to)
				}
			}
		}
	}
}

// Large values take other paths, and their buffers are counted.
func TestConformanceOfLargeValuesWithinAndAcrossMeshes(t *testing.T) {
	var specs []*dist.Spec
	for _, mesh := range meshesOfThisJob() {
		specs = append(specs, matrixLayouts(mesh, 67, 45)...)
	}
	source, live := rand.New(rand.NewPCG(1, 1)), pool.Read().Live
	for round := range 150 {
		from, to := specs[source.IntN(len(specs))], specs[source.IntN(len(specs))]
		for round%2 == 0 && to.Mesh != from.Mesh {
			to = specs[source.IntN(len(specs))]
		}
		var c dist.Context
		v := scatter(from)
		moved := c.Wait(c.StartReshard(v, to))
		c.Stream.Close()
		requireMatrix(t, moved, to)
		v.Release()
		moved.Release()
	}
	// A sender does not wait for its mail, whose buffers are freed in the background once it has gone.
	require.Eventually(t, func() bool { return pool.Read().Live <= live }, 10*time.Second, time.Millisecond)
}

func TestConformanceOfEveryDType(t *testing.T) {
	for _, mesh := range meshesOfThisJob() {
		for _, dtype := range tensor.DTypes() {
			for _, n := range []int{5, 16_501} {
				var s tensor.Stream
				addend := func(position, i int) float64 { return float64(i * (position + 1) % 7 / 3) }
				spec := dist.DenseSpec(dtype, tensor.Shape{n}).On(mesh, slices.Repeat(dist.Placements{kit.P}, mesh.NDim()))
				want, addends := make([]float64, n), make([][]float64, mesh.Size())
				for position := range addends {
					for i := range want {
						addends[position] = append(addends[position], addend(position, i))
						if want[i] += addend(position, i); dtype == tensor.Bool {
							want[i] = min(want[i], 1)
						}
					}
				}
				for _, p := range []dist.Placement{kit.R, kit.S0} {
					v := dist.NewValue(spec, func(position int, _ dist.Box) tensor.Dense {
						return s.Cast(tensor.FromSlice(&s, addends[position], spec.Shape), dtype)
					})
					moved, _ := reshard(v, spec.On(mesh, slices.Repeat(dist.Placements{p}, mesh.NDim())))
					require.True(t, slices.Equal(want, gathered[float64](moved)), "%v to %v", spec, p)
				}
				s.Close()
			}
		}
	}
}

func TestConformanceOfHalfSumsThatAreRoundedOnce(t *testing.T) {
	if !dist.HasRanks(3) {
		return
	}
	spec := dist.DenseSpec(tensor.BFloat16, tensor.Shape{1}).On(kit.Mesh(3), dist.Placements{kit.P})
	v := dist.NewValue(spec, func(position int, _ dist.Box) tensor.Dense {
		return tensor.IntScalar([]int64{256, 1, 1}[position]).Dense(tensor.BFloat16).Broadcast(spec.Shape)
	})
	require.Equal(t, []float64{258}, gathered[float64](v))
}

func TestConformanceOfBytesBetweenProcesses(t *testing.T) {
	var c dist.Context
	of := func(process int) []byte { return bytes.Repeat([]byte{byte(process)}, process*3<<20) }
	all := c.AllGatherBytes("samples", of(dist.ProcessIndex()))
	require.Len(t, all, dist.ProcessCount())
	for process, got := range all {
		require.True(t, bytes.Equal(of(process), got))
	}
}

// Processes wait for each other through files here, and so never call meshcast meanwhile.
func TestConformanceOfReshardsThatProgressInTheBackground(t *testing.T) {
	var c dist.Context
	defer c.Stream.Close()
	folder := string(c.AllGatherBytes("a folder", []byte(t.TempDir()))[0])
	defer c.Barrier()
	mark := func(name string) { require.NoError(t, os.WriteFile(filepath.Join(folder, name), nil, 0o600)) }
	await := func(name string) {
		require.Eventually(t, func() bool { _, err := os.Stat(filepath.Join(folder, name)); return err == nil }, time.Minute, time.Millisecond)
	}
	specs, me := matrixLayouts(kit.Mesh(2), 700, 800), dist.ProcessIndex()
	sum, pieces := scatter(specs[3]), scatter(specs[1])
	if me > 0 {
		await("started")
	}
	first, second := c.StartReshard(sum, specs[1]), c.StartReshard(pieces, specs[0])
	c.StartReshard(pieces, specs[2]).Discard()
	if me == 0 {
		mark("started")
		for other := 1; other < dist.ProcessCount(); other++ {
			await(fmt.Sprint("finished", other))
		}
	}
	whole, scattered := c.Wait(second), c.Wait(first)
	mark(fmt.Sprint("finished", me))
	requireMatrix(t, whole, specs[0])
	requireMatrix(t, scattered, specs[1])
	_, seen := reshard(sum, specs[1])
	require.Empty(t, seen, "the sum was kept")
}

// MPI installs handlers that would turn this into a crash.
func TestConformanceOfSignalHandlers(t *testing.T) {
	var missing *dist.Spec
	require.Panics(t, func() { _ = missing.NDim() })
}
