package parallel

import (
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/internal/fault"
)

func useThreads(t *testing.T, n int) {
	before := Threads()
	t.Cleanup(func() { SetThreads(before) })
	SetThreads(n)
}

func TestEveryTaskRunsOnce(t *testing.T) {
	for _, threads := range []int{1, 2, 5} {
		useThreads(t, threads)
		for _, n := range []int{0, 1, 2, 3, 1000} {
			runs := make([]int, n)
			For(n, func(task int) { runs[task]++ })
			for _, count := range runs {
				require.Equal(t, 1, count)
			}
		}
	}
}

func TestTasksRunAtTheSameTime(t *testing.T) {
	useThreads(t, 3)
	for range 3 {
		var arrived sync.WaitGroup
		arrived.Add(3)
		For(3, func(int) {
			arrived.Done()
			arrived.Wait()
		})
		// The next round has to wake parked workers.
		time.Sleep(10 * spinTime)
	}
}

func TestLoweringTheThreadCountIdlesWorkers(t *testing.T) {
	useThreads(t, 6)
	For(6, func(int) {})
	SetThreads(2)
	var running atomic.Int32
	For(40, func(int) {
		assert.LessOrEqual(t, running.Add(1), int32(2))
		time.Sleep(100 * time.Microsecond)
		running.Add(-1)
	})
}

func TestLoopsNestAndStartFromManyGoroutines(t *testing.T) {
	useThreads(t, 3)
	var total atomic.Int64
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			For(5, func(int) { For(6, func(int) { For(7, func(task int) { total.Add(int64(task)) }) }) })
		})
	}
	callers.Wait()
	require.EqualValues(t, 8*5*6*21, total.Load())
}

func TestAPanicReachesTheCallerAfterRunningTasksEnd(t *testing.T) {
	useThreads(t, 4)
	for _, failing := range []int{0, 10, 19} {
		var running atomic.Int32
		require.PanicsWithValue(t, "broken", func() {
			For(20, func(task int) {
				running.Add(1)
				defer running.Add(-1)
				time.Sleep(100 * time.Microsecond)
				For(2, func(int) {
					if task == failing {
						panic("broken")
					}
				})
			})
		})
		require.Zero(t, running.Load())
	}
}

func TestTasksAfterAPanicAreSkipped(t *testing.T) {
	useThreads(t, 2)
	var started atomic.Int32
	require.Panics(t, func() {
		For(100, func(int) {
			started.Add(1)
			panic("broken")
		})
	})
	require.LessOrEqual(t, started.Load(), int32(2))
}

func TestSpinningGivesUp(t *testing.T) {
	require.False(t, spin(func() bool { return false }))
}

func TestABadThreadCountChangesNothing(t *testing.T) {
	useThreads(t, 3)
	for _, n := range []int{-1, 0, maxThreads + 1} {
		err := fault.Try(func() { SetThreads(n) })
		require.ErrorIs(t, err, fault.Value)
		require.ErrorContains(t, err, "set_num_threads: n must be between 1 and 1024")
		require.Equal(t, 3, Threads())
	}
}
