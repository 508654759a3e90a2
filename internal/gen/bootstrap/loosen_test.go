package main

import (
	"os/exec"
	"testing"

	"github.com/stretchr/testify/require"
)

const newOps = `package ops

import (
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
)

func init() {
	register(&record{
		Name: "brand_new", Define: func(d *def) {
			d.Grad(0, 0, func(c *call) *handle { return op.BrandNew(c, op.NewPair(c, c.Grad)[1], op.WithNovelty(1)) })
			d.Expand(func(c *call) *handle { return op.Exp(c, c.Tensor(0), "one more parameter", ref.BrandNew) })
		},
	})
	register(&record{Name: "new_pair", Results: 2})
}
`

func TestOpsCompileWhileTheyCallWhatIsNotYetGenerated(t *testing.T) {
	if testing.Short() {
		t.Skip("it compiles package ops")
	}
	const root = "../../.."
	sources, err := readSources(root)
	require.NoError(t, err)
	sources["ops/new.go"] = newOps
	loose, err := loosen(sources)
	require.NoError(t, err)
	overlay, err := writeOverlay(t.TempDir(), loose)
	require.NoError(t, err)
	build := exec.Command("go", "build", "-overlay", overlay, "./ops")
	build.Dir = root
	output, err := build.CombinedOutput()
	require.NoError(t, err, "%s", output)
}
