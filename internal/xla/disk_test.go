package xla

import (
	"crypto/sha256"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAVersion1FileIsReadForItsOwnKeyOnly(t *testing.T) {
	fixture, err := os.ReadFile("testdata/version1.pjrt")
	require.NoError(t, err)
	c := &diskCache{folder: t.TempDir(), mostBytes: 1 << 20}
	key, other := sha256.Sum256([]byte("a program")), sha256.Sum256(nil)
	require.NoError(t, os.WriteFile(c.path(key), fixture, 0o600))
	require.NoError(t, os.WriteFile(c.path(other), fixture, 0o600))
	require.Equal(t, "an executable", string(c.read(key)))
	require.Nil(t, c.read(other))
}

func TestTheCacheKeepsWhatWasUsedLastAndRemovesOnlyItsOwnFiles(t *testing.T) {
	c, executable := &diskCache{folder: t.TempDir(), mostBytes: 3500}, make([]byte, 1000)
	foreign := filepath.Join(c.folder, "notes.txt")
	require.NoError(t, os.WriteFile(foreign, make([]byte, 5000), 0o600))
	for i := range byte(30) {
		key := [sha256.Size]byte{i}
		c.write(key, executable)
		// The clock of a file system is coarse.
		require.NoError(t, os.Chtimes(c.path(key), time.Time{}, time.Unix(int64(i)+1, 0)))
		require.NotNil(t, c.read([sha256.Size]byte{0}))
	}
	left, err := filepath.Glob(filepath.Join(c.folder, "*"))
	require.NoError(t, err)
	require.ElementsMatch(t, []string{foreign, c.path([32]byte{0}), c.path([32]byte{28}), c.path([32]byte{29})}, left)
}

func TestAFullCacheStaysInBoundsAndIsTrimmedOnlyNowAndThen(t *testing.T) {
	const fit = 640
	executable := make([]byte, 100)
	c := &diskCache{folder: t.TempDir(), mostBytes: int64(fit * len(encode([sha256.Size]byte{}, executable)))}
	trims, before := 0, 0
	for i := range fit + 100 {
		c.write([sha256.Size]byte{byte(i), byte(i >> 8)}, executable)
		files, err := os.ReadDir(c.folder)
		require.NoError(t, err)
		require.LessOrEqual(t, len(files), fit)
		if len(files) <= before {
			trims++
		}
		before = len(files)
	}
	require.InDelta(t, 10, trims, 1)
}
