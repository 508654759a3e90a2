package goapi

import (
	"os"
	"os/exec"
	"path/filepath"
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
