package meshcast_test

import (
	"runtime"
	"sync"
	"testing"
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
