package tensor

import (
	"slices"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/kernel"
)

// deferredIncrement queues x + 1, and calls visit for each tile. The caller holds the result, and no longer x.
func deferredIncrement(x Dense, visit func()) Dense {
	s := Stream{Launch: &Launch{}}
	defer s.Close()
	defer x.Release()
	increment := kernel.Unary(func(out, a []float32) {
		visit()
		for i, v := range a {
			out[i] = v + 1
		}
	})
	y := s.Compute(&Elementwise{Loop: increment, In: [3]DType{Float32}, Out: Float32}, x.Geometry, x)
	y.Retain()
	return y
}

func heldZeros(n int) Dense {
	var s Stream
	defer s.Close()
	d := s.Zeros(Float32, Shape{n})
	d.Retain()
	return d
}

func TestAnInterruptedPassGoesOnWhereItStopped(t *testing.T) {
	const n = 40 * taskElements
	x := heldZeros(n)
	buffer := x.Pointer()
	var interrupt atomic.Bool
	y := deferredIncrement(x, func() { interrupt.Store(true) })
	defer y.Release()

	require.ErrorIs(t, fault.Try((&Stream{Interrupt: &interrupt}).Sync), fault.Interrupted)
	require.True(t, y.IsDeferred())
	assert.True(t, slices.Equal(slices.Repeat([]float32{1}, n), ToSlice[float32](y)), "an element was skipped or done twice")
	assert.Equal(t, buffer, y.Pointer(), "the dead input's buffer is reused")
}

func TestGoroutinesShareTheQueue(t *testing.T) {
	shared := deferredIncrement(heldZeros(taskElements*2), func() {})
	defer shared.Release()
	var workers sync.WaitGroup
	for steps := range 8 {
		workers.Go(func() {
			shared.Retain()
			x := shared
			for range steps * 20 {
				x.Retain()
				deferredIncrement(x, func() {}).Release()
				x = deferredIncrement(x, func() {})
			}
			defer x.Release()
			assert.Equal(t, []float32{float32(1 + steps*20)}, slices.Compact(ToSlice[float32](x)))
		})
	}
	workers.Wait()
	assert.False(t, AnyDeferred())
}
