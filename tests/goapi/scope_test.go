package goapi

import (
	"runtime"
	"sync"
	"testing"
	"time"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

const megabyteOfFloats = 1 << 18

func TestAScopeFreesUnreachableResultsAndKeepsTheRest(t *testing.T) {
	compiled := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor {
		return []*mc.Tensor{in[0].Add(1)}
	})
	defer compiled.Reset()
	zeros := mc.Zeros([]int{4 * megabyteOfFloats})
	defer runtime.KeepAlive(zeros)
	for name, next := range map[string]func(x *mc.Tensor) *mc.Tensor{
		"eager":    func(x *mc.Tensor) *mc.Tensor { return x.Add(1) },
		"compiled": func(x *mc.Tensor) *mc.Tensor { return compiled.Call(x)[0] },
	} {
		mc.EmptyCache()
		before := mc.ReadMemoryStats().Live
		mc.ResetPeakMemory()
		scope := mc.NewScope(mc.NoGrad(), mc.Fusion(false))
		x := zeros.In(scope)
		held := map[int]*mc.Tensor{}
		for step := 1; step <= 100; step++ {
			if x = next(x); step%30 == 0 {
				held[step] = x.Reshape(2, -1)
			}
		}
		assert.Less(t, mc.ReadMemoryStats().Peak-before, 80<<20, name)
		for step, each := range held {
			require.InDelta(t, step, each.Min().Item(), 0)
			require.InDelta(t, step, each.Max().Item(), 0)
		}
		scope.Close()
		assert.LessOrEqual(t, mc.ReadMemoryStats().Live, before, name)
		kit.Raises(t, mc.ErrReleased, func() { held[30].Sum() }, "its scope was closed")
	}
}

func TestAFunctionThatMeshcastCallsFreesUnreachableResultsToo(t *testing.T) {
	body := func(in []*mc.Tensor) []*mc.Tensor {
		x := in[0]
		for x.Max().Item() < 50 {
			x = x.Add(1)
		}
		return []*mc.Tensor{x}
	}
	uncaptured := mc.Compile(func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor { return body(in) })
	for name, call := range map[string]func(x *mc.Tensor) []*mc.Tensor{
		"recompute": func(x *mc.Tensor) []*mc.Tensor { return mc.Recompute(body, x) },
		"compile":   func(x *mc.Tensor) []*mc.Tensor { return uncaptured.Call(x) },
	} {
		scope := mc.NewScope(mc.Fusion(false))
		x := mc.Zeros([]int{4 * megabyteOfFloats}).In(scope)
		before := mc.ReadMemoryStats().Live
		mc.ResetPeakMemory()
		require.InDelta(t, 50, call(x)[0].Min().Item(), 0)
		assert.Less(t, mc.ReadMemoryStats().Peak-before, 80<<20, name)
		scope.Close()
		assert.LessOrEqual(t, mc.ReadMemoryStats().Live, before, name)
	}
}

func TestBackwardReachesThroughResultsThatAScopeFreed(t *testing.T) {
	scope := mc.NewScope()
	defer scope.Close()
	w := mc.Ones([]int{4 * megabyteOfFloats}).In(scope)
	w.SetRequiresGrad(true)
	y := w
	for range 20 {
		y = y.Mul(w).Add(0)
	}
	y.Sum().Backward()
	require.InDelta(t, 21, w.Grad().Min().Item(), 0)
	require.InDelta(t, 21, w.Grad().Max().Item(), 0)
}

func TestGoroutinesMayWriteToResultsWhileTheirScopeFreesOthers(t *testing.T) {
	scope := mc.NewScope(mc.NoGrad(), mc.Fusion(false))
	defer scope.Close()
	var group sync.WaitGroup
	for range 3 {
		group.Go(func() {
			x := mc.Zeros([]int{megabyteOfFloats}).In(scope)
			for range 40 {
				x = x.Add(1)
				x.Update(x.Add(1))
			}
			assert.InDelta(t, 80, x.Min().Item(), 0)
			assert.InDelta(t, 80, x.Max().Item(), 0)
		})
	}
	group.Wait()
}

func TestAPlanDoesNotKeepItsOpAlive(t *testing.T) {
	applied := func() weak.Pointer[autograd.Op] {
		op := &autograd.Op{Name: "same", Params: []bridge.Param{{Name: "x"}}, Define: func(d *autograd.Def) {
			d.Expand(func(c *autograd.Call) *autograd.Tensor { return c.Tensor(0) })
		}}
		autograd.Default.Apply(nil, op, []bridge.Arg{{Object: kit.Inner(kit.Count(2))}})
		return weak.Make(op)
	}()
	runtime.GC()
	require.Nil(t, applied.Value())
}

func TestALongLivedScopeHoldsNoKindOfDeadResult(t *testing.T) {
	mesh, shape := mc.NewMesh([]int{2}, "dp"), []int{1, 1, 1, 4 * megabyteOfFloats}
	w := mc.Ones(shape).RequireGrad()
	plusOne := func(in []*mc.Tensor) []*mc.Tensor { return []*mc.Tensor{in[0].Add(1)} }
	function := mc.Function{
		Forward:  func(in []*mc.Tensor) (results, saved []*mc.Tensor) { return plusOne(in), nil },
		Backward: func(grads, _ []*mc.Tensor) []*mc.Tensor { return grads },
	}
	custom := mc.NewCustomOp(mc.CustomOpDef{Name: "plus_one", Inputs: []string{"x"}, Kernel: plusOne})
	for name, produce := range map[string]func(x *mc.Tensor){
		"kept":       func(x *mc.Tensor) { x.Add(1).Keep() },
		"a leaf":     func(x *mc.Tensor) { x.Add(1).RequireGrad().Square().Sum().Backward() },
		"a graph":    func(x *mc.Tensor) { x.Mul(w).Exp() },
		"a view":     func(x *mc.Tensor) { x.Add(1).At(0) },
		"a write":    func(x *mc.Tensor) { x.Add(1).AddInPlace(1) },
		"a hook":     func(x *mc.Tensor) { x.Mul(w).RegisterHook(func(*mc.Tensor) *mc.Tensor { return nil }) },
		"Grad":       func(x *mc.Tensor) { mc.Grad([]*mc.Tensor{x.Mul(w).Sum()}, []*mc.Tensor{w}) },
		"a Function": func(x *mc.Tensor) { function.Apply(x) },
		"a CustomOp": func(x *mc.Tensor) { custom.Call(x) },
		"Recompute":  func(x *mc.Tensor) { mc.Recompute(plusOne, x.Mul(w)) },
		"a creator":  func(x *mc.Tensor) { x.OnesLike(mc.OnDevice(mc.CPU)) },
		"LocalMap": func(x *mc.Tensor) {
			mc.LocalMap{Fn: plusOne, Out: [][]mc.Placement{{mc.Shard(3)}}}.Apply(x.Reshard(mesh, mc.Shard(3)))
		},
		"FromLocal":  func(x *mc.Tensor) { y := x.Add(1); mc.FromLocal(map[int]*mc.Tensor{0: y, 1: y}, mesh, mc.Shard(0)) },
		"ShardBatch": func(x *mc.Tensor) { x.Add(1).ShardBatch(mesh, "dp") },
	} {
		scope := mc.NewScope(mc.Fusion(false))
		x := mc.Ones(shape).In(scope)
		before := mc.ReadMemoryStats().Live
		for range 40 {
			produce(x)
		}
		// Holding all would take 160 MiB or more. The collector frees some results a little after it has found them.
		assert.Eventually(t, func() bool {
			runtime.GC()
			return mc.ReadMemoryStats().Live-before < 64<<20
		}, 2*time.Second, time.Millisecond, name)
		require.InDelta(t, 1, x.Max().Item(), 0)
		scope.Close()
	}
}

// The wait between sweeps follows the size of the heap, so dead results that counted towards that would make it ever longer.
func TestManySmallResultsAreFreedAtASteadyPace(t *testing.T) {
	scope := mc.NewScope()
	defer scope.Close()
	x := mc.Ones([]int{4}).RequireGrad().In(scope)
	untilFreed := func() (results int) {
		for first := weak.Make(x.Mul(x)); results%1000 != 0 || first.Value() != nil; results++ {
			x.Mul(x)
		}
		return results
	}
	first := untilFreed()
	assert.Less(t, untilFreed(), first*3/2)
}
