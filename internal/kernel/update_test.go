package kernel

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestUpdatesMatchThePortableLoopsAtEveryLength(t *testing.T) {
	adam := &Adam[float32]{Sign: -1, L2: 0.1, Keep: 0.99, MeanRate: 0.1, SquareKeep: 0.9, SquareRate: 0.1, RootScale: 3, Eps: 1e-3, StepSize: 0.2}
	descent := &Descent[float32]{Sign: -1, L2: 0.1, GradientRate: 0.2, VelocityRate: 0.3, Keep: 0.9, Gain: 0.7}
	for n := range 70 {
		run := func(set *UpdateSet[float32]) []float32 {
			random, all := rand.New(rand.NewPCG(1, 2)), make([]float32, 4*(n+1))
			for i := range all {
				all[i] = random.Float32()
			}
			part := func(i int) []float32 { return all[i*(n+1):][:n] }
			set.Adam(part(0), part(1), part(2), part(3), adam)
			set.Descend(part(0), part(1), descent)
			set.Momentum(part(0), part(1), part(2), descent)
			return append(all, float32(set.SumSquares(part(1))))
		}
		require.InDeltaSlice(t, run(portableUpdates[float32]()), run(Float32Updates), 1e-5)
	}
	require.InEpsilon(t, 2e60, Float32Updates.SumSquares([]float32{1e30, -1e30}), 1e-6)
}
