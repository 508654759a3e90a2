package goapi

import (
	"context"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

type (
	lowercaseBlock struct{ up *mc.Linear }
	sharedPart     struct{ Head *mc.Linear }
	forwarder      interface{ Forward(*mc.Tensor) *mc.Tensor }
)

// hiding has a type of its own for each T, since a field is reported once.
type hiding[T any] struct {
	Shown  *mc.Linear
	hidden T
}

func warningFor[T any](shown *mc.Linear, hidden T) string {
	model := &hiding[T]{shown, hidden}
	return logged(func() {
		mc.Parameters(model)
		mc.StateDict(model)
	})
}

func TestALayerInAnUnexportedFieldIsReportedOnce(t *testing.T) {
	shown, layer := mc.NewLinear(2, 2, true), mc.NewLinear(2, 2, true)
	for i, warning := range []string{
		warningFor(shown, layer), warningFor(shown, *layer), warningFor(shown, []*mc.Linear{nil, layer}),
		warningFor(shown, map[string]*mc.Linear{"a": layer}), warningFor(shown, []forwarder{layer}), warningFor[any](shown, &lowercaseBlock{layer}),
		warningFor(shown, []lowercaseBlock{{layer}}), warningFor(shown, layer.Weight), warningFor(shown, &mc.Dropout{P: 0.5}),
	} {
		assert.Equal(t, 1, strings.Count(warning, "the field hidden of goapi.hiding["), i)
		assert.Contains(t, warning, "module_test.go", i)
	}
	embedding := &struct{ sharedPart }{sharedPart{layer}}
	assert.Contains(t, logged(func() { assert.Empty(t, mc.Parameters(embedding)) }), "the field sharedPart")
}

func TestLayersInAMapWithOtherKeysAreReported(t *testing.T) {
	type model struct {
		Layers  map[int]*mc.Linear
		Blocks  []map[[2]int]sharedPart
		Heads   map[int]forwarder
		Masks   map[int]*mc.Tensor
		Notes   map[int]any
		Empty   map[int]*mc.Linear
		Skipped map[int]*mc.Linear `mc:"-"`
	}
	layers := map[int]*mc.Linear{0: mc.NewLinear(2, 2, true)}
	m := &model{
		Layers: layers, Blocks: []map[[2]int]sharedPart{{{0, 1}: {layers[0]}}},
		Heads: map[int]forwarder{0: layers[0]}, Notes: map[int]any{0: "first"},
		Masks: map[int]*mc.Tensor{2: mc.Ones([]int{2})}, Skipped: layers,
	}
	warnings := logged(func() { assert.Empty(t, mc.Parameters(m)) })
	assert.Equal(t, 3, strings.Count(warnings, "in a map whose keys are not strings"))
	assert.Contains(t, warnings, "the field Heads")
	assert.Contains(t, warnings, "the field Layers")
	assert.Contains(t, warnings, "the field Blocks")
}

func TestOtherUnexportedFieldsAreNotReported(t *testing.T) {
	type model struct {
		Shown     *mc.Linear
		Children  []*model
		parent    *model
		same      forwarder
		absent    *mc.Linear
		mask      *mc.Tensor
		last      *mc.Tensor
		teacher   *mc.Linear `mc:"-"`
		optimizer *mc.Optimizer
		ctx       context.Context
	}
	m := &model{Shown: mc.NewLinear(2, 2, true), teacher: mc.NewLinear(2, 2, true), mask: mc.Ones([]int{2}), absent: nil, ctx: t.Context()}
	m.Children, m.same, m.last = []*model{{parent: m}}, m.Shown, m.Shown.Forward(m.mask)
	m.optimizer = mc.NewOptimizer(mc.SGD, mc.Parameters(m.teacher), mc.SGD.Defaults())
	assert.Empty(t, logged(func() { assert.Len(t, mc.Parameters(m), 2) }))
}

// Each weight is filled with one number, so a result tells which values it came from, and a torn weight shows.
func TestReloadingDuringCallsSwapsEachTensorWhole(t *testing.T) {
	const width = 256
	type model struct{ A, B *mc.Linear }
	filled := func(a, b float64) *model {
		layer := func(value float64) *mc.Linear {
			return &mc.Linear{Weight: mc.NewParameter(mc.Full([]int{width, width}, value/width))}
		}
		return &model{layer(a), layer(b)}
	}
	for _, mesh := range []*mc.Mesh{nil, mc.NewMesh([]int{2}, "tp")} {
		m, folder := filled(2, 3), t.TempDir()
		if mesh != nil {
			mc.Parallelize(m, mesh, "tp", mc.Plan{"a": mc.ColWiseParallel, "b": mc.RowWiseParallel})
		}
		require.NoError(t, mc.SaveState(mc.State{"model": m}, folder))
		forward := func(in []*mc.Tensor, _ []*mc.KVCache) []*mc.Tensor {
			return []*mc.Tensor{m.B.Forward(m.A.Forward(in[0]))}
		}
		compiled := mc.Compile(forward)
		call := func(isCompiled bool) float64 {
			scope := mc.NewScope(mc.NoGrad())
			defer scope.Close()
			x := mc.Ones([]int{12, width}).In(scope)
			y := forward([]*mc.Tensor{x}, nil)[0]
			if isCompiled {
				y = compiled.Call(x)[0]
			}
			assert.InDelta(t, y.Min().Item(), y.Max().Item(), 0)
			return y.Max().Item()
		}
		// A load also sets the random generator, and a capture that meets that gives up.
		call(true)
		var callers sync.WaitGroup
		var over atomic.Bool
		for caller := range 4 {
			callers.Go(func() {
				for !over.Load() {
					assert.Contains(t, []float64{2 * 3, 2 * 7, 5 * 3, 5 * 7}, call(caller%2 == 0))
				}
			})
		}
		for range 10 {
			assert.NoError(t, mc.LoadStateDict(m, mc.StateDict(filled(5, 7))))
			assert.Equal(t, []float64{35, 35}, []float64{call(false), call(true)})
			assert.NoError(t, mc.LoadState(mc.State{"model": m}, folder))
			assert.Equal(t, []float64{6, 6}, []float64{call(false), call(true)})
		}
		over.Store(true)
		callers.Wait()
		assert.Zero(t, compiled.EagerCalls())
		assert.Equal(t, 1, compiled.Captures())
		compiled.Reset()
	}
}

func TestTensorsThatShareANameAreRefusedWhereOneWouldBeLost(t *testing.T) {
	type adapted struct {
		*mc.Linear
		Weight *mc.Tensor
	}
	base, folder := mc.NewLinear(2, 2, false), t.TempDir()
	model := &adapted{base, mc.NewParameter(mc.Zeros([]int{2, 2}))}
	const want = `two tensors named "weight"`
	assert.Len(t, mc.Parameters(model), 2)
	assert.ErrorContains(t, mc.Try(func() { mc.StateDict(model) }), want)
	assert.ErrorContains(t, mc.LoadStateDict(model, mc.StateDict(base)), want)
	assert.ErrorContains(t, mc.SaveState(mc.State{"model": model}, folder), want)
	require.NoError(t, mc.SaveState(mc.State{"model": base}, folder))
	assert.ErrorContains(t, mc.LoadState(mc.State{"model": model}, folder), want)
	assert.Equal(t, []float32{0, 0, 0, 0}, mc.Values[float32](model.Weight))

	model.Weight = base.Weight
	assert.Len(t, mc.StateDict(model), 1)
}

func TestAModuleMayHaveAMapOrASliceThatHoldsItself(t *testing.T) {
	config, ring := map[string]any{"head": mc.NewLinear(1, 1, false)}, []any{nil, mc.NewLinear(1, 1, false)}
	config["root"], ring[0] = config, ring
	state := mc.StateDict(&struct{ Config, Ring any }{config, ring})
	assert.Equal(t, []string{"config.head.weight", "ring.1.weight"}, slices.Sorted(maps.Keys(state)))
}
