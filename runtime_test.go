package meshcast_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

func TestFusionJoinsLaunchesUnlessItIsOff(t *testing.T) {
	x := mc.Ones([]int{1 << 16})
	mc.Sync()
	for on, launches := range map[bool]int{true: 1, false: 2} {
		trace := mc.NewTrace()
		s := mc.NewScope(mc.Fusion(on), mc.Traced(trace))
		y := x.In(s).Add(x).Add(x)
		mc.Sync()
		require.Equal(t, launches, trace.Launches())
		require.InDelta(t, 3, y.Max().Item(), 0)
		s.Close()
	}
}

func TestMemoryCountsFollowAScope(t *testing.T) {
	const elements = 1 << 20
	x, s := mc.Ones([]int{elements}), mc.NewScope()
	mc.Sync()
	x.In(s).Add(x)
	require.GreaterOrEqual(t, mc.ReadMemoryStats().Live, 4*elements)
	s.Close()
	require.GreaterOrEqual(t, mc.ReadMemoryStats().Pooled, 4*elements)
	peak := mc.ReadMemoryStats().Peak
	mc.ResetPeakMemory()
	mc.EmptyCache()
	require.Less(t, mc.ReadMemoryStats().Peak, peak)
	require.Zero(t, mc.ReadMemoryStats().Pooled)
}

func TestThreadsAndProcesses(t *testing.T) {
	defer mc.SetNumThreads(mc.NumThreads())
	mc.SetNumThreads(3)
	require.Equal(t, 3, mc.NumThreads())
	require.Panics(t, func() { mc.SetNumThreads(0) })
	require.Equal(t, 1, mc.ProcessCount())
}
