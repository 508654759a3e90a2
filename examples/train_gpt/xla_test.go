//go:build xla

package main

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestXLAGivesTheEagerLosses(t *testing.T) {
	s := settings{text: "../../README.md", steps: 20, batch: 3, sample: 2, stage: 1}
	want, err := run(s, io.Discard)
	require.NoError(t, err)
	s.mesh, s.compile, s.device = "1x2", true, "xla_cpu"
	got, err := run(s, io.Discard)
	require.NoError(t, err)
	require.InEpsilonSlice(t, want, got, 1e-4)
}
