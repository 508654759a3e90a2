// Package processes tests jobs of several processes. Its Python tests start them.
package processes

import (
	"flag"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/customop"
	"github.com/meshcast/meshcast/internal/sample"
)

var (
	part  = flag.Int("part", 0, "which part of the ops' cases to check")
	parts = flag.Int("parts", 100, "how many parts the cases are dealt into")
)

func TestMain(m *testing.M) { mc.Main(func() { mc.Exit(m.Run()) }) }

// TestOpsOnTheMeshesOfThisJob gives the op checker every so many of the records' cases.
func TestOpsOnTheMeshesOfThisJob(t *testing.T) {
	number := 0
	for _, op := range autograd.Ops() {
		for _, c := range sample.Cases(op) {
			if number++; number%*parts != *part {
				continue
			}
			inputs := c.Inputs(autograd.Default)
			for _, in := range inputs {
				in.SetRequiresGrad(in.Spec().DType.IsFloat() && op.Name != "detach")
			}
			require.NoError(t, customop.Check(autograd.Default, c.String(), c, inputs))
		}
	}
	require.Greater(t, number, *parts)
}
