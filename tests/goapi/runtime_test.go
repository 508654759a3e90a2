package goapi

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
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

// A process joins its job as it starts, so the test runs itself again.
func TestAJobThatCannotStartIsADistributedError(t *testing.T) {
	const missing = "no-such-libmpi.so"
	if filepath.Base(os.Getenv("MESHCAST_MPI_LIBRARY")) == missing {
		require.ErrorIs(t, mc.Barrier(), mc.ErrDistributed)
		return
	}
	child := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "PMI_SIZE=2", "PMI_RANK=0", "MESHCAST_MPI_LIBRARY="+filepath.Join(t.TempDir(), missing))
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
}

func TestAutocastRunsAProductIn16Bits(t *testing.T) {
	scope := mc.NewScope(mc.Autocast(mc.BFloat16))
	defer scope.Close()
	// The first element needs nine bits, and bfloat16 has eight.
	x, w := mc.FromSlice([]float32{257, 2}, 1, 2), mc.FromSlice([]float32{1, 0}, 2, 1)
	narrow := x.In(scope).MatMul(w)
	require.Equal(t, []any{mc.BFloat16, 256.0}, []any{narrow.DType(), narrow.Item()})
	require.InDelta(t, 257, x.In(scope.Nest(mc.Autocast(0))).MatMul(w).Item(), 0)
	require.ErrorIs(t, mc.Try(func() { mc.Autocast(mc.Float32) }), mc.ErrType)
}

func TestARankCountsOnlyItsOwnShard(t *testing.T) {
	const elements = 1 << 30
	scope := mc.NewScope()
	defer scope.Close()
	x := mc.Zeros([]int{elements}, mc.OnDevice(mc.Meta), mc.On(mc.NewMesh([]int{2}), mc.Shard(0))).In(scope).Add(1)
	defer runtime.KeepAlive(x)
	before := mc.ReadRankMemoryStats(1).Live
	y := x.Add(1)
	defer runtime.KeepAlive(y)
	// The collector may free what earlier tests have left.
	require.InEpsilon(t, 4*elements/2, mc.ReadRankMemoryStats(1).Live-before, 0.1)
	require.ErrorIs(t, mc.Try(func() { mc.ReadRankMemoryStats(-1) }), mc.ErrValue)
}
