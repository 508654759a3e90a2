package xla

import (
	"container/list"
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/pjrt"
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
	if gpu && checkDriver() != nil {
		err = fmt.Errorf("%w. Also, %w", err, checkDriver())
	}
	return nil, err
}

func checkDriver() error {
	if _, err := clib.Load("libcuda.so.1", false); err != nil {
		return errors.New("no NVIDIA driver was found (libcuda.so.1); install one of version 580 or later, for CUDA 13")
	}
	return nil
}

// connections has a func() (*backend, error) for each path, since a plugin is initialised only once.
var connections sync.Map

func connectOnce(path string) (*backend, error) {
	once, _ := connections.LoadOrStore(path, sync.OnceValues(func() (*backend, error) { return connect(path) }))
	return once.(func() (*backend, error))()
}

func connect(path string) (*backend, error) {
	file, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	plugin, err := pjrt.Load(path)
	if err != nil {
		return nil, err
	}
	options := map[string]bool{}
	if plugin.HasAttribute("cuda_version") {
		if err := checkDriver(); err != nil {
			return nil, err
		}
		// Other libraries may share the card.
		options["preallocate"] = false
	}
	client, err := plugin.NewClient(options)
	if err != nil {
		return nil, fmt.Errorf("%s could not start: %w", path, err)
	}
	return &backend{
		client: client, options: compileOptions(path, client.Platform == "cpu"), disk: defaultDiskCache(), loaded: map[[sha256.Size]byte]*list.Element{},
		identity: fmt.Sprintln(path, file.Size(), file.ModTime().UnixNano(), client.Platform, client.Version, client.Kind,
			processorFeatures(), clib.Setting("XLA_FLAGS")),
	}, nil
}

// processorFeatures keeps machines that share a home folder from running each other's instructions.
func processorFeatures() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	return string(regexp.MustCompile(`(?m)^(flags|Features)\s*:.*$`).Find(info))
}

func compileOptions(plugin string, cpu bool) []byte {
	// Otherwise XLA drops a cast to 16 bits and back, which must round, and a maximum drops NaN.
	flags := map[string]any{"xla_allow_excess_precision": false, "xla_cpu_enable_fast_min_max": false}
	if cpu {
		// XNNPACK keeps an argument packed for as long as its address stays, and so would multiply by old weights.
		flags["xla_cpu_use_xnnpack"] = false
	}
	toolkit := filepath.Join(filepath.Dir(plugin), "..", "..", "nvidia", "cu13")
	if _, err := os.Stat(toolkit); err == nil {
		flags["xla_gpu_cuda_data_dir"] = toolkit
	}
	return pjrt.CompileOptions(flags)
}

// CompilerFor returns what compiles a module for a GPU that need not be there, with the options of a real run.
func CompilerFor(plugin, target string) (func(module string) error, error) {
	loaded, err := pjrt.Load(plugin)
	return func(module string) error { return loaded.CompileFor(target, module, compileOptions(plugin, false)) }, err
}
