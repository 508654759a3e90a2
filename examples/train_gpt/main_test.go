package main

import (
	"io"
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
		got, err := run(s, io.Discard)
		require.NoError(t, err)
		require.InEpsilonSlice(t, want, got, 1e-4)
	}
}
