package goapi

import (
	"context"
	"fmt"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

func TestAxesChangeInPlaceWithTheirPlacementsAndGradient(t *testing.T) {
	w := mc.FromSlice([]float32{1, 2, 3}, 3, 1)
	w.SetRequiresGrad(true)
	x := w.Reshard(mc.NewMesh([]int{2}), mc.Shard(0))
	require.Same(t, x, x.UnsqueezeInPlace(0).SqueezeInPlace(mc.WithAxis(-1)))
	require.EqualValues(t, []int{1, 3}, x.Shape())
	require.EqualValues(t, []mc.Placement{mc.Shard(1)}, x.Placements())
	x.Mul(x).Sum().Backward()
	require.EqualValues(t, []int{3, 1}, w.Grad().Shape())
	require.Equal(t, []float32{2, 4, 6}, mc.Values[float32](w.Grad()))
}

func TestPrintingShowsValues(t *testing.T) {
	x, mesh := mc.FromSlice([]float32{1, 2.5, -3, 0.1, 5, 6}, 3, 2), mc.NewMesh([]int{2}, "dp")
	trace := mc.NewTrace()
	ctx, cancel := context.WithCancel(t.Context())
	scope, closed := mc.NewScope(mc.Traced(trace), mc.WithContext(ctx)), mc.NewScope()
	sharded := x.Distribute(mesh, mc.Shard(0)).In(scope)
	pending, deferred, released := sharded.Sum(mc.WithAxis(0)), mc.Arange(1<<20).In(scope).Add(1), x.In(closed)
	closed.Close()
	cancel()
	for want, got := range map[string]any{
		"Tensor([[1 2.5] [-3 0.1] [5 6]], float32 (3, 2))":                              x,
		"Tensor([[1 -3 5] [2.5 0.1 6]], float32 (2, 3))":                                x.SwapAxes(0, 1),
		"Tensor([[1 2.5] [-3 0.1] [5 6]], float32 (3, 2) as [Shard(0)] on mesh [0, 1])": sharded,
		"Tensor([1 2 3 ... 1048574 1048575 1048576], int64 (1048576,))":                 deferred,
		"Tensor(0.1, float64 ())":                                                       mc.Scalar(0.1),
		"Tensor([true false], bool (2,))":                                               mc.FromSlice([]bool{true, false}),
		"Tensor(18446744073709551615, uint64 ())":                                       mc.Scalar[uint64](math.MaxUint64),
		"Tensor([1.5 +Inf NaN], bfloat16 (3,))":                                         mc.FromSlice([]float64{1.5, math.Inf(1), math.NaN()}).AsType(mc.BFloat16),
		"Tensor(float32 (0, 2))":                                                        mc.Zeros([]int{0, 2}),
		"Tensor(float32 (2,))":                                                          mc.Zeros([]int{2}, mc.OnDevice(mc.Meta)),
		"Tensor(released)":                                                              released,
		"<nil>":                                                                         (*mc.Tensor)(nil),
		pending.String():                                                                pending,
	} {
		assert.Equal(t, want, fmt.Sprintf("%v", got))
	}
	assert.Empty(t, trace.Collectives())
	assert.Equal(t, "Tensor([1.00 2.50], float32 (2,)) Tensor(float32 (2,))", fmt.Sprintf("%.2f %[1]s", x.At(0)))
	for dims := 1; dims <= 20; dims++ {
		assert.Less(t, len(fmt.Sprint(mc.Scalar(1.0).BroadcastTo(slices.Repeat([]int{max(2, 40/dims)}, dims)...))), 10000)
	}
}
