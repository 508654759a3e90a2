//go:build h100

package main

import (
	"io"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/internal/testkit"
)

func TestTrainingAndSamplingCompileForAnH100(t *testing.T) {
	testkit.CompileForH100(t)
	_, err := run(settings{text: "../../README.md", steps: 2, batch: 3, sample: 1, compile: true, device: "xla_cpu"}, io.Discard)
	require.NoError(t, err)
}
