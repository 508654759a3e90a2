package clib

import (
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestGoAndCSeeOneEnvironment(t *testing.T) {
	t.Setenv("MESHCAST_TEST_SETTING", "a=b")
	require.Equal(t, "a=b", Setting("MESHCAST_TEST_SETTING"))
	require.Equal(t, variables(os.Environ()), variables(environ()))
}

func TestTheRuntimesVariablesAreReadAsItReadsThem(t *testing.T) {
	for text, want := range map[string]int64{
		"4096": 4096, "7B": 7, "3MiB": 3 << 20, "2TiB": 2 << 40,
		"": math.MaxInt64, "off": math.MaxInt64, "1GB": math.MaxInt64, "-1": math.MaxInt64, "99999999TiB": math.MaxInt64,
	} {
		require.Equal(t, want, memoryLimit(text), text)
	}
	for text, want := range map[string]int{"50": 50, "off": -1, "": 100, "many": 100} {
		require.Equal(t, want, gcPercent(text), text)
	}
}
