//go:build xla

package checkpoint_test

import (
	"fmt"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/testkit"
)

const shardBytes = 4 << 20

type weights struct{ All []*mc.Tensor }

// newWeights returns tensors of four shards each, cut along either axis.
func newWeights(device mc.Device) *weights {
	w := &weights{}
	for i := range 4 {
		whole := mc.Full([]int{2048, 2048}, float32(i), mc.OnDevice(mc.CPU))
		w.All = append(w.All, mc.NewParameter(whole.Distribute(testkit.Mesh(4), mc.Shard(i%2)).ToDevice(device)))
	}
	return w
}

// hostPeak returns the most that the host held during work, beyond what it held before.
func hostPeak(t *testing.T, work func() error) int {
	t.Helper()
	mc.Sync()
	pool.ResetPeak()
	before := pool.Read().Live
	require.NoError(t, work())
	return pool.Read().Peak - before
}

func TestXLAFilesPassThroughTheHostShardByShard(t *testing.T) {
	folder, file := t.TempDir(), filepath.Join(t.TempDir(), "file")
	model, dense := newWeights(testkit.XLA()), map[string]*mc.Tensor{}
	for name, w := range mc.StateDict(newWeights(mc.CPU)) {
		dense[name] = w.Unshard()
	}
	mc.SetDefaultDevice(testkit.XLA())
	defer mc.SetDefaultDevice(mc.CPU)
	hollow := newWeights(mc.Meta)
	for i, work := range []func() error{
		func() error { return mc.SaveState(mc.State{"model": model}, folder) },
		func() error { return mc.Save(mc.StateDict(model), file) },
		func() error { return mc.LoadState(mc.State{"model": model}, folder) },
		func() error { return mc.LoadState(mc.State{"model": hollow}, folder) },
		func() error { return mc.LoadStateDict(model, dense) },
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) { require.LessOrEqual(t, hostPeak(t, work), 3*shardBytes/2) })
	}
	require.Equal(t, testkit.XLA(), hollow.All[3].Device())
	// A dense tensor is its own shard.
	require.LessOrEqual(t, hostPeak(t, func() error { _, err := mc.Load(file); return err }), 5*shardBytes)
}
