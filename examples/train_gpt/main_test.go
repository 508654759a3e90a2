package main

import (
	"bytes"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestEveryMeshGivesTheDenseLosses(t *testing.T) {
	s := settings{steps: 6, batch: 3, sample: 2}
	want, err := run(s, io.Discard)
	require.NoError(t, err)
	require.Less(t, want[5], want[0])
	for s.stage = 1; s.stage <= 3; s.stage++ {
		s.mesh, s.sequenceParallel = "2x2", s.stage > 1
		for _, s.compile = range []bool{false, true} {
			got, err := run(s, io.Discard)
			require.NoError(t, err)
			require.InEpsilonSlice(t, want, got, 1e-4)
		}
	}
}

// stopper ends a run when it reports its third step.
type stopper struct{}

func (stopper) Write(line []byte) (int, error) {
	if bytes.Contains(line, []byte("] 3/")) {
		panic(stopper{})
	}
	return len(line), nil
}

func TestAStoppedRunResumesWithTheSameLosses(t *testing.T) {
	s := settings{steps: 5, batch: 2, sample: 1, mesh: "2", stage: 1, saveEvery: 2}
	want, err := run(s, io.Discard)
	require.NoError(t, err)
	for mesh, tolerance := range map[string]float64{"2": 0, "1x2": 1e-5} {
		s.mesh, s.checkpoint = "2", t.TempDir()
		require.PanicsWithValue(t, stopper{}, func() { _, _ = run(s, stopper{}) })
		s.mesh = mesh
		got, err := run(s, io.Discard)
		require.NoError(t, err)
		require.InEpsilonSlice(t, want[2:], got, tolerance)
	}
	files, err := filepath.Glob(filepath.Join(s.checkpoint, "rank-*"))
	require.NoError(t, err)
	require.NoError(t, os.Remove(files[0]))
	_, err = run(s, io.Discard)
	require.ErrorContains(t, err, "missing", "a damaged checkpoint is no first run")
}
