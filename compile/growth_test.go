package compile_test

import (
	"math/rand/v2"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/compile"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/testkit"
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
		x = x.Add(mixed.PermuteDims(0, 2, 1, 3).Reshape(1, -1, width).Linear(out))
		return x.Add(x.LayerNorm([]int{width}).Linear(up).GELU().Linear(down))
	}
}

// serveRandomLengths returns a compiled layer after many calls, and the heap's growth over them.
// Spare inputs, which the layer ignores, make another kind of call.
func serveRandomLengths(t *testing.T, spareInputs func(tokens int) int) (model *mc.Compiled, growth int) {
	t.Helper()
	const lengths = 24
	layer := newLayer(mc.Float32)
	model = mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor { return []*mc.Tensor{layer(in[0], nil)} })
	t.Cleanup(model.Reset)
	call := func(tokens int) {
		model.Call(slices.Repeat([]*mc.Tensor{mc.Ones([]int{1, tokens, width})}, 1+spareInputs(tokens))...)
	}
	for i := range 2 * lengths {
		call(1 + i%lengths)
		call(1 + i%lengths)
	}
	before, random := testkit.LiveHeap(), rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		call(1 + random.IntN(lengths))
	}
	require.Equal(t, map[string]int{"fused_multi_transformer": 1}, model.OpCounts())
	return model, testkit.LiveHeap() - before
}

func TestProgramsThatMadeRoomForOthersLeaveNothingOnTheHeap(t *testing.T) {
	model, growth := serveRandomLengths(t, func(tokens int) int { return tokens })
	require.Greater(t, model.Captures(), 500)
	assert.Less(t, growth, 1<<20)
}

func TestOneProgramServesAllLengthsWithAFlatHeap(t *testing.T) {
	model, growth := serveRandomLengths(t, func(int) int { return 0 })
	assert.Equal(t, 1, model.Captures())
	assert.Less(t, growth, 1<<20)
	before := testkit.LiveHeap()
	for range 20 {
		model.Reset()
		for tokens := 1; tokens <= 24; tokens++ {
			model.Call(mc.Ones([]int{1, tokens, width}))
		}
	}
	model.Reset()
	assert.Less(t, testkit.LiveHeap()-before, 1<<20)
}

func TestAClonedCacheGrowsApart(t *testing.T) {
	layer, cache, fresh := newLayer(mc.Float32), &mc.KVCache{}, &mc.KVCache{}
	prompt, next := mc.Randn([]int{1, 3, width}), mc.Randn([]int{1, 1, width})
	layer(prompt, cache)
	layer(prompt, fresh)
	twin := cache.Clone()
	layer(next.Mul(2), cache)
	assert.Zero(t, layer(next, fresh).Sub(layer(next, twin)).Abs().Sum().Item())
	assert.Equal(t, []int{4, 4}, []int{cache.Len(), twin.Len()})
}

// allocationsOfCapture measures the work of a capture without a clock.
func allocationsOfCapture(t *testing.T, depth int, dtype mc.DType, cached bool) float64 {
	t.Helper()
	var layers []func(*mc.Tensor, *mc.KVCache) *mc.Tensor
	var caches []*mc.KVCache
	for range depth {
		layers, caches = append(layers, newLayer(dtype)), append(caches, &mc.KVCache{})
	}
	model := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor {
		x := in[0]
		for i, layer := range layers {
			if cached {
				x = layer(x.AsType(dtype), caches[i])
			} else {
				x = layer(x.AsType(dtype), nil)
			}
		}
		return []*mc.Tensor{x}
	})
	defer model.Reset()
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	model.CallWithCaches(caches, mc.Ones([]int{1, 3, width}).AsType(dtype))
	runtime.ReadMemStats(&after)
	require.Equal(t, 1, model.OpCounts()["fused_multi_transformer"], model.Explain())
	return float64(after.Mallocs - before.Mallocs)
}

func TestCaptureIsLinearInTheLayers(t *testing.T) {
	for _, dtype := range []mc.DType{mc.Float32, mc.Float64} {
		for _, cached := range []bool{false, true} {
			deep, shallow := allocationsOfCapture(t, 200, dtype, cached), allocationsOfCapture(t, 20, dtype, cached)
			assert.Less(t, deep/shallow, 12.0, "%v, cached: %v", dtype, cached)
		}
	}
}

func TestAnInterruptStopsThePassesAndKeepsNoProgram(t *testing.T) {
	s, interrupt := autograd.Default.Nest(), true
	s.Interrupt = new(atomic.Bool)
	double := compile.Function{Body: autograd.Func(func(in []*autograd.Tensor) []*autograd.Tensor {
		defer s.Interrupt.Store(interrupt)
		return []*autograd.Tensor{in[0].Scope().Op("add", in[0], in[0])}
	})}
	var compiled compile.Compiled
	defer compiled.Release()
	call := func() { compiled.Call(s, double, compile.Inputs{Tensors: []*autograd.Tensor{s.Op("ones", 2)}}) }
	require.ErrorIs(t, fault.Try(call), fault.Interrupted)
	assert.Zero(t, compiled.Captures())
	interrupt = false
	s.Interrupt.Store(false)
	call()
	assert.Equal(t, map[string]int{"add": 1}, compiled.OpCounts())
}
