//go:build unix

package durable

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

func namesIn(t *testing.T, folder string) []string {
	paths, err := filepath.Glob(filepath.Join(folder, "*"))
	require.NoError(t, err)
	return paths
}

func keepListed([]string) bool { return false }

func TestASweepTakesOnlyWhatNoWriterHolds(t *testing.T) {
	folder := t.TempDir()
	path := filepath.Join(folder, "weights")
	live := NewClaim(folder, path)
	file := live.Replacement(path)
	before := namesIn(t, folder)

	killed := NewClaim(folder, path)
	killed.Replacement(path).Sync()
	require.NoError(t, killed.file.Close())
	Sweep(folder, keepListed)
	require.Equal(t, before, namesIn(t, folder))

	file.Finish([]byte("whole"))
	live.Release()
	require.Equal(t, []string{path}, namesIn(t, folder))
}

func TestAListOutlastsItsWriterUntilItIsDealtWith(t *testing.T) {
	folder := t.TempDir()
	claim := NewClaim(folder, folder)
	claim.List([]string{"a", "b"})
	claim.Release()
	Sweep(folder, keepListed)
	var listed []string
	Sweep(folder, func(names []string) bool { listed = names; return true })
	require.Equal(t, []string{"a", "b"}, listed)
	require.Empty(t, namesIn(t, folder))
}

func TestAnotherMachinesFilesStayWhileTheyAreRecent(t *testing.T) {
	folder := t.TempDir()
	stem := filepath.Join(folder, ".meshcast-"+Token()+"-"+strings.Repeat("0", 8))
	paths := []string{stem + claimSuffix, stem + "-1.tmp"}
	for _, path := range paths {
		Create(path).Finish(nil)
	}
	for _, path := range paths {
		Sweep(folder, keepListed)
		require.Len(t, namesIn(t, folder), 2)
		require.NoError(t, os.Chtimes(path, time.Time{}, time.Now().Add(-2*time.Hour)))
	}
	Sweep(folder, keepListed)
	require.Empty(t, namesIn(t, folder))
}

func TestWindowsIsNotAskedToSyncAFolder(t *testing.T) {
	absent := filepath.Join(t.TempDir(), "absent")
	require.Panics(t, func() { syncFolder(absent, "linux") })
	require.NotPanics(t, func() { syncFolder(absent, "windows") })
}
