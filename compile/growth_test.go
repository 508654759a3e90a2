package compile_test

import (
	"math/rand/v2"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

const heads, width = 2, 8

// newLayer returns a small pre-norm transformer layer, which attends through the cache if it is given one.
func newLayer(dtype mc.DType) func(x *mc.Tensor, cache *mc.KVCache) *mc.Tensor {
	weight := func() *mc.Tensor { return mc.Randn([]int{width, width}).Mul(0.1).AsType(dtype) }
	q, k, v, out, up, down := weight(), weight(), weight(), weight(), weight(), weight()
	return func(x *mc.Tensor, cache *mc.KVCache) *mc.Tensor {
		normed := x.LayerNorm([]int{width})
		split := func(w *mc.Tensor) *mc.Tensor {
			return normed.Linear(w).Reshape(1, -1, heads, width/heads).PermuteDims(0, 2, 1, 3)
		}
		var mixed *mc.Tensor
		if cache == nil {
			mixed = split(q).ScaledDotProductAttention(split(k), split(v))
		} else {
			mixed = cache.Attend(split(q), split(k), split(v))
		}
		x = x.Add(mixed.PermuteDims(0, 2, 1, 3).Reshape(1, -1, width).Linear(out).AsType(dtype))
		return x.Add(x.LayerNorm([]int{width}).Linear(up).GELU().Linear(down))
	}
}

func liveHeap() int {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return int(stats.HeapAlloc)
}

func TestProgramsThatMadeRoomForOthersLeaveNothingOnTheHeap(t *testing.T) {
	const lengths = 24
	layer := newLayer(mc.Float32)
	model := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor { return []*mc.Tensor{layer(in[0], nil)} })
	defer model.Reset()
	call := func(tokens int) { model.Call(mc.Ones([]int{1, tokens, width})) }
	for i := range 2 * lengths {
		call(1 + i%lengths)
		call(1 + i%lengths)
	}
	before, random := liveHeap(), rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		call(1 + random.IntN(lengths))
	}
	require.Equal(t, map[string]int{"fused_multi_transformer": 1}, model.OpCounts())
	require.Greater(t, model.Captures(), 500)
	assert.Less(t, liveHeap()-before, 1<<20)
}
