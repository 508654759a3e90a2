package pool

import (
	"runtime"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/internal/fault"
)

func startEmpty(t *testing.T) {
	Empty()
	ResetPeak()
	require.Equal(t, Stats{}, Read())
}

func TestABufferIsReusedAndCounted(t *testing.T) {
	startEmpty(t)
	first, second := Get(8000), Get(8000)
	require.NotEqual(t, first.Pointer(), second.Pointer())
	Put(first)
	require.Equal(t, Stats{Live: 8000, Peak: 16000, Pooled: 8192}, Read())
	require.Same(t, first, Get(8100))
	require.Equal(t, Stats{Live: 16100, Peak: 16100}, Read())
	Put(first)
	Put(second)
	Empty()
	require.Equal(t, Stats{Peak: 16100}, Read())
}

func TestBuffersAreAlignedAndWasteLittle(t *testing.T) {
	for bytes := MinBytes; bytes < 1<<20; bytes += bytes / 17 {
		b := Get(bytes)
		require.Zero(t, uintptr(b.Pointer())%64)
		require.GreaterOrEqual(t, len(b.data), bytes)
		require.LessOrEqual(t, len(b.data), bytes+bytes/8)
		Put(b)
	}
}

func TestEverChangingSizesDoNotPileUp(t *testing.T) {
	startEmpty(t)
	for bytes := 4 << 20; bytes < 24<<20; bytes += bytes / 8 {
		Put(Get(bytes))
		require.LessOrEqual(t, Read().Pooled, 2*bytes+slackBytes)
	}
}

func TestAForgottenBufferIsWrittenOff(t *testing.T) {
	startEmpty(t)
	Get(1 << 20)
	require.Eventually(t, func() bool {
		runtime.GC()
		return Read() == Stats{Peak: 1 << 20}
	}, 20*time.Second, time.Millisecond)
}

func TestAnImpossibleSizeIsRefused(t *testing.T) {
	startEmpty(t)
	err := fault.Try(func() { Get(1 << 50) })
	require.ErrorIs(t, err, fault.Memory)
	require.ErrorContains(t, err, "cannot allocate 1125899906842624 bytes")
	require.Equal(t, Stats{}, Read())
}

func TestGoroutinesNeverShareABuffer(t *testing.T) {
	var users sync.WaitGroup
	for id := range byte(4) {
		users.Go(func() {
			for range 200 {
				b := Get(MinBytes)
				b.data[0] = id
				runtime.Gosched()
				assert.Equal(t, id, b.data[0])
				Put(b)
			}
		})
	}
	users.Wait()
	require.Zero(t, Read().Live)
}
