package testkit

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/stablehlo"
	"github.com/meshcast/meshcast/internal/xla"
)

// h100 has the figures that XLA's compiler needs of an H100 SXM.
const h100 = `platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
	cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
	threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
	block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
	registers_per_block_limit: 65536 registers_per_core_limit: 65536
	shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
	l2_cache_size: 52428800 device_memory_size: 80000000000 memory_bandwidth: 3350000000000
}`

// CompileForH100 also compiles, for an H100, each new program that XLA runs during the test. That needs no GPU,
// only the CUDA plugin and NVIDIA's compiler in the folder of packages that MESHCAST_TEST_CUDA names.
// It returns what gives the text of those programs so far.
func CompileForH100(t *testing.T) (text func() string) {
	t.Helper()
	compile, err := xla.CompilerFor(filepath.Join(os.Getenv("MESHCAST_TEST_CUDA"), xla.CUDAPlugin), h100)
	require.NoError(t, err)
	modules := map[string][]int{}
	xla.OnLoad = func(p *prim.Program) { modules[stablehlo.Module(p, true)] = p.Members() }
	t.Cleanup(func() {
		xla.OnLoad = nil
		require.NotEmpty(t, modules)
		for module, members := range modules {
			require.NoError(t, compile(module, members))
		}
		t.Logf("compiled %d programs", len(modules))
	})
	return func() string { return strings.Join(slices.Collect(maps.Keys(modules)), "\n") }
}
