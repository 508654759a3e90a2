package xla

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/device"
)

// CUDAPlugin is where the CUDA plugin lies in a folder of packages.
const CUDAPlugin = "jax_plugins/xla_cuda13/xla_cuda_plugin.so"

const pluginSetting = "MESHCAST_PJRT_PLUGIN"

// Packages returns the folders in which Python's packages may lie. Python replaces it with its own search path.
var Packages = packagesOfPython

// packagesOfPython serves Go and C programs: it asks the python3 on the PATH, which a virtual environment puts first.
func packagesOfPython() []string {
	output, _ := exec.Command("python3", "-P", "-c", `import sys; print(*sys.path, sep="\n")`).Output()
	return strings.Split(string(output), "\n")
}

// Open connects to XLA's CPU plugin, or to a GPU. An error says what to install.
func Open(gpu bool) (device.Backend, error) {
	if clib.Static {
		return nil, errors.New(
			"this program was built with the tag meshcast_static, which leaves out XLA; build it without the tag")
	}
	if path := clib.Setting(pluginSetting); path != "" {
		b, err := connectOnce(path)
		if err != nil {
			return nil, fmt.Errorf("%s names a plugin that does not work: %w", pluginSetting, err)
		}
		// The setting replaces the plugin of its own kind only.
		if gpu == (b.client.Platform != "cpu") {
			return b, nil
		}
	}
	extra, file := "xla", "xla_plugins/xla_cpu_pjrt/xla_cpu_pjrt.so"
	if gpu {
		extra, file = "cuda", CUDAPlugin
	}
	for _, folder := range Packages() {
		if _, err := os.Stat(filepath.Join(folder, file)); err == nil && filepath.IsAbs(folder) {
			return connectOnce(filepath.Join(folder, file))
		}
	}
	err := fmt.Errorf("XLA's plugin is not installed; in a clone of meshcast, run pip install \".[%s]\", or set %s to a PJRT plugin",
		extra, pluginSetting)
	if gpu {
		if _, missing := openDriver(); missing != nil {
			err = fmt.Errorf("%w. Also, %w", err, missing)
		}
	}
	return nil, err
}

// connections has a func() (*backend, error) for each path, since a plugin is initialised only once.
var connections sync.Map

func connectOnce(path string) (*backend, error) {
	once, _ := connections.LoadOrStore(path, sync.OnceValues(func() (*backend, error) { return connect(path) }))
	return once.(func() (*backend, error))()
}
