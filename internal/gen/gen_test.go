package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCommittedFilesMatchTheRecords(t *testing.T) {
	for path, want := range generate() {
		got, err := os.ReadFile(filepath.Join("..", "..", path))
		require.NoError(t, err)
		assert.True(t, string(got) == want, "%s is stale; run make generate", path)
	}
}
