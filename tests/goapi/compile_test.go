package goapi

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/internal/testkit"
)

func TestAnOpOutsideTheScopeIsNotFrozen(t *testing.T) {
	w := mc.Ones([]int{2})
	model := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor { return []*mc.Tensor{in[0].Add(w.Mul(2))} })
	model.Call(mc.Ones([]int{2}))
	w.Update(5)
	assert.Equal(t, []float32{11, 11}, mc.Values[float32](model.Call(mc.Ones([]int{2}))[0]))
	assert.Contains(t, model.Explain(), "not by an op in its scope")
}

func TestACompiledCallFollowsTheTrainingMode(t *testing.T) {
	drop, x := &mc.Dropout{P: 1}, mc.Ones([]int{2})
	model := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor { return []*mc.Tensor{drop.Forward(in[0])} })
	assert.Equal(t, []float32{0, 0}, mc.Values[float32](model.Call(x)[0]))
	mc.SetTraining(drop, false)
	assert.Equal(t, []float32{1, 1}, mc.Values[float32](model.Call(x)[0]))
	drop.SetTraining(true)
	assert.Equal(t, []float32{0, 0}, mc.Values[float32](model.Call(x)[0]))
}

func TestACompiledDecoderIsOneOpAndCapturesOnce(t *testing.T) {
	const heads, width = 3, 12
	mesh, seeded := mc.NewMesh([]int{2}, "tp"), mc.WithGenerator(mc.NewGenerator(1))
	weight := func(out, in, axis int) *mc.Tensor {
		return mc.Randn([]int{out, in}, seeded).Mul(0.3).Distribute(mesh, mc.Shard(axis))
	}
	q, k, v, out := weight(width, width, 0), weight(width, width, 0), weight(width, width, 0), weight(width, width, 1)
	up, down, captures := weight(20, width, 0), weight(width, 20, 1), 0
	decode := func(in []*mc.Tensor, caches []*mc.KVCache) []*mc.Tensor {
		captures++
		x := in[0]
		normed := x.LayerNorm([]int{width})
		split := func(w *mc.Tensor) *mc.Tensor {
			return normed.Linear(w).Reshape(1, 1, heads, -1).PermuteDims(0, 2, 1, 3)
		}
		x = x.Add(caches[0].Attend(split(q), split(k), split(v)).Reshape(1, 1, width).Linear(out))
		return []*mc.Tensor{x.Add(x.LayerNorm([]int{width}).Linear(up).GELU().Linear(down))}
	}
	compiled, fused, eager := mc.Compile(decode), []*mc.KVCache{{}}, []*mc.KVCache{{}}
	const steps = 70
	for range steps {
		x := mc.Randn([]int{1, 1, width}, seeded)
		assert.InDeltaSlice(t, mc.Values[float32](decode([]*mc.Tensor{x}, eager)[0]), mc.Values[float32](compiled.CallWithCaches(fused, x)[0]), 1e-4)
	}
	assert.Equal(t, steps+1, captures)
	assert.Equal(t, map[string]int{"fused_multi_transformer": 1}, compiled.OpCounts(), compiled.Explain())
	assert.Equal(t, steps, fused[0].Len())
}

func TestATensorCarriesTheScopeThatItWasPutIn(t *testing.T) {
	scope := mc.NewScope()
	defer scope.Close()
	assert.Same(t, scope, mc.FromSlice([]float32{1}).In(scope).Add(1).Scope())
}

func TestResetHasTheNextCallCaptureAgain(t *testing.T) {
	x, captures := mc.Ones([]int{2}), 0
	model := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor {
		captures++
		return []*mc.Tensor{in[0].Add(1)}
	})
	model.Call(x)
	model.Call(x)
	model.Reset()
	assert.Equal(t, []float32{2, 2}, mc.Values[float32](model.Call(x)[0]))
	assert.Equal(t, 2, captures)
}

func TestATruncatedCacheForgetsItsLastTokens(t *testing.T) {
	var cache mc.KVCache
	// With zero queries and keys, attention is the mean of the values.
	mean := func(value float32) float64 {
		zero := mc.Zeros([]int{1, 1, 1, 1})
		return cache.Attend(zero, zero, mc.FromSlice([]float32{value}, 1, 1, 1, 1)).Item()
	}
	mean(2)
	mean(100)
	cache.Truncate(1)
	assert.Equal(t, []int64{1, 2}, mc.Values[int64](cache.Positions(mc.NewScope(), 2, 8)))
	assert.InDelta(t, 3, mean(4), 1e-6)
}

// descent returns a step of plain gradient descent on the chosen elements of w, whose loss is their sum.
func descent(w *mc.Tensor, rate float64) func([]*mc.Tensor) []*mc.Tensor {
	options := mc.SGD.Defaults()
	options.LR = rate
	optimizer := mc.NewOptimizer(mc.SGD, []*mc.Tensor{w}, options)
	return func(in []*mc.Tensor) []*mc.Tensor {
		optimizer.ZeroGrad()
		loss := w.Take(in[0]).Sum()
		loss.Backward()
		optimizer.Step()
		return []*mc.Tensor{loss}
	}
}

func TestAFailedStepChangesNothing(t *testing.T) {
	w := testkit.Vector(1, 2, 3).Distribute(testkit.Mesh(2), testkit.S0).RequireGrad()
	step := descent(w, 1)
	fast := mc.CompileStep(func(in []*mc.Tensor) []*mc.Tensor {
		return append(step(in), w.Detach().Take(in[1]))
	}).Strict()
	index := func(i int64) *mc.Tensor { return mc.FromSlice([]int64{i}, 1) }
	for _, want := range [][]float64{{1, 2, 3}, {1, 1, 3}, {1, 0, 3}} {
		testkit.Raises(t, mc.ErrIndex, func() { fast.Call(index(1), index(7)) }, "Take", "7")
		testkit.Holds(t, w, want, testkit.S0)
		require.Equal(t, want[1]-1, fast.Call(index(1), index(1))[1].Item())
	}
	require.Equal(t, 1, fast.Captures())
}

func TestAStepThatReadsRunsEagerly(t *testing.T) {
	w := testkit.Vector(1, 2).RequireGrad()
	step := descent(w, 1)
	reading := func(in []*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{w.Mul(step(in)[0].Item())} }
	fast, first := mc.CompileStep(reading), mc.FromSlice([]int64{0}, 1)
	fast.Call(first)
	fast.Call(first)
	require.Equal(t, 2, fast.EagerCalls())
	require.ErrorContains(t, mc.Try(func() { mc.CompileStep(reading).Strict().Call(first) }), "reads a value")
	testkit.Holds(t, w, []float64{-1, 2})
}

func TestAUsersKernelRunsInEachStepEvenOnWeightsAlone(t *testing.T) {
	w, runs := mc.Ones([]int{2}), 0
	kernel := func(in []*mc.Tensor) []*mc.Tensor {
		runs++
		return in
	}
	counted := mc.NewCustomOp(mc.CustomOpDef{Name: "counted", Inputs: []string{"w"}, Signature: "n->n", Kernel: kernel})
	model := mc.CompileStep(func(in []*mc.Tensor) []*mc.Tensor {
		return []*mc.Tensor{in[0].Add(counted.Call(w))}
	}).Strict()
	model.Call(mc.Ones([]int{2}))
	runs = 0
	for range 3 {
		assert.Equal(t, []float32{2, 2}, mc.Values[float32](model.Call(mc.Ones([]int{2}))[0]))
	}
	assert.Equal(t, 3, runs)
}
