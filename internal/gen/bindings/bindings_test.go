package main

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestCommittedFilesMatchTheDescription(t *testing.T) {
	const root = "../../.."
	files, err := generate(root)
	require.NoError(t, err)
	for path, want := range files {
		got, err := os.ReadFile(filepath.Join(root, path))
		require.NoError(t, err)
		assert.True(t, string(got) == want, "%s is stale; run make generate", path)
	}
}

func TestWhatCannotCrossIsRefused(t *testing.T) {
	for declaration, want := range map[string]string{
		"// F is.\nfunc F(m map[string]int) {}":    "map[string]int cannot cross to C",
		"// F is.\nfunc F(m [][]int) {}":           "[][]int cannot cross to C",
		"// F is.\nfunc F() (a, b int) { return }": "at most one result",
		"// F is.\nfunc F() int { return 0 }":      "with a name",
		"// F is.\nfunc F() (p []Path) { return }": "only an argument",
		"func F() {}": "needs a comment",
		"// F is.\nfunc F(r R) {}\ntype R struct{ A float32 }": "float32 cannot cross to C",
	} {
		folder := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(folder, "f.go"), []byte("// Part\n\npackage api\n"+declaration), 0o644))
		_, err := describe(folder)
		assert.ErrorContains(t, err, want, declaration)
	}
}

func TestTheTableKeepsItsOrderAndGrowsAtItsEnd(t *testing.T) {
	table := header{old: "X(b) X(gone) X(a)"}.table([]string{"a", "added", "b"})
	assert.Equal(t, []string{"b", "a", "added"}, captures(tableEntry, table))
}
