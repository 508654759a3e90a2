package meshcast_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
)

// A process joins its job as it starts, so the test runs itself again.
func TestAJobThatCannotStartIsADistributedError(t *testing.T) {
	const missing = "no-such-libmpi.so"
	if filepath.Base(os.Getenv("MESHCAST_MPI_LIBRARY")) == missing {
		require.ErrorIs(t, mc.Barrier(), mc.ErrDistributed)
		return
	}
	child := exec.Command(os.Args[0], "-test.v", "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), "PMI_SIZE=2", "PMI_RANK=0", "MESHCAST_MPI_LIBRARY="+filepath.Join(t.TempDir(), missing))
	output, err := child.CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.Contains(t, string(output), "--- PASS: "+t.Name())
}
