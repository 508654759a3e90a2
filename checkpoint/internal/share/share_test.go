package share

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// randomState has parameters on a dp x tp mesh, and two moments of each that are also cut along dp.
func randomState(r *rand.Rand, movable bool) (tensors []Tensor) {
	dp, tp := 2+r.IntN(7), 1+r.IntN(2)
	ranks := make([]int, dp*tp)
	for i := range ranks {
		ranks[i] = i
	}
	mesh, longest := dist.NewMesh([]int{dp, tp}, ranks, []string{"dp", "tp"}), 8<<r.IntN(7)
	for i := range 1 + r.IntN(30) {
		spec := dist.DenseSpec(tensor.Float32, tensor.Shape{1 + r.IntN(longest), 1 + r.IntN(longest)})
		across := []dist.Placement{dist.Replicate(), dist.Shard(1)}[r.IntN(2)]
		tensors = append(tensors, Tensor{Name: fmt.Sprint("model.", i), Spec: spec.On(mesh, dist.Placements{dist.Replicate(), across})})
		for _, moment := range []string{"exp_avg", "exp_avg_sq"} {
			tensors = append(tensors, Tensor{fmt.Sprint("optimizer.state.model.", i, ".", moment), spec.On(mesh, dist.Placements{dist.Shard(0), across}), movable})
		}
	}
	return tensors
}

func TestEachElementIsWrittenOnceByARankThatHasOrGetsIt(t *testing.T) {
	for seed := range uint64(60) {
		tensors := randomState(rand.New(rand.NewPCG(seed, 0)), seed%2 == 0)
		_, pieces := Plan(tensors)
		sizes, byTensor := make([]int, len(tensors)), map[int][]Piece{}
		for _, p := range pieces {
			held := tensors[p.Tensor].Spec.Boxes()[p.Holder]
			for axis, length := range held.Shape() {
				start := p.Box.Corner[axis] - held.Corner[axis]
				require.True(t, start >= 0 && start+p.Box.Shape[axis] <= length, "seed %d", seed)
			}
			require.True(t, p.Holder == p.Writer || tensors[p.Tensor].Movable, "seed %d", seed)
			require.False(t, slices.ContainsFunc(byTensor[p.Tensor], func(q Piece) bool { return q.Box.Meets(p.Box) }), "seed %d", seed)
			sizes[p.Tensor], byTensor[p.Tensor] = sizes[p.Tensor]+p.Box.Size(), append(byTensor[p.Tensor], p)
		}
		for i, size := range sizes {
			require.Equal(t, tensors[i].Spec.Shape.Size(), size, "seed %d", seed)
		}
	}
}

func TestFilesOver100KBAreWithinATenthOfEachOther(t *testing.T) {
	large := 0
	for seed := range uint64(200) {
		tensors := randomState(rand.New(rand.NewPCG(seed, 1)), true)
		ranks, pieces := Plan(tensors)
		entries, sizes := map[int][]*safetensors.Entry{}, map[int]int{}
		for _, p := range pieces {
			name := fmt.Sprint(tensors[p.Tensor].Name, p.Box.Corner, p.Box.Shape)
			entries[p.Writer] = append(entries[p.Writer], &safetensors.Entry{Name: name, DType: tensor.Float32, Shape: p.Box.Shape})
		}
		for _, rank := range ranks {
			header, err := safetensors.Lay(entries[rank], nil)
			require.NoError(t, err)
			sizes[rank] = header.FileBytes
		}
		if sorted := slices.Sorted(maps.Values(sizes)); sorted[len(sorted)-1] > 100_000 {
			large++
			require.LessOrEqual(t, sorted[len(sorted)-1], sorted[0]*11/10, "seed %d: %v", seed, sizes)
		}
	}
	require.Greater(t, large, 50)
}
