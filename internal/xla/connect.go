package xla

import (
	"cmp"
	"container/list"
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/pjrt"
	"github.com/meshcast/meshcast/internal/prim"
)

const countSetting, allocatorSetting = "MESHCAST_DEVICE_COUNT", "MESHCAST_CUDA_ALLOCATOR"

func connect(path string) (*backend, error) {
	file, err := os.Stat(path)
	if err != nil {
		return nil, err
	}
	wanted, err := wantedUnits()
	if err != nil {
		return nil, err
	}
	plugin, err := pjrt.Load(path)
	if err != nil {
		return nil, err
	}
	b := &backend{flags: compileFlags(path), disk: defaultDiskCache()}
	if plugin.HasAttribute("cuda_version") {
		err = b.connectGPUs(plugin, wanted)
	} else {
		err = b.connectCPUs(plugin, cmp.Or(wanted, forcedCPUs()))
	}
	if err != nil {
		return nil, fmt.Errorf("%s could not start: %w", path, err)
	}
	b.loaded.byKey, b.roster = map[[sha256.Size]byte]*list.Element{}, b.callRoll()
	b.identity = fmt.Sprintln(path, file.Size(), file.ModTime().UnixNano(), b.client.Platform, b.client.Version,
		b.client.Devices[0].Kind, processorFeatures(), clib.Setting("XLA_FLAGS"))
	return b, nil
}

// wantedUnits returns 0 if the user has not said.
func wantedUnits() (int, error) {
	text := clib.Setting(countSetting)
	count, err := strconv.Atoi(text)
	if text != "" && (err != nil || count < 1 || count > prim.MaxUnits) {
		return 0, fmt.Errorf("%s must be between 1 and %d, got %.40q", countSetting, prim.MaxUnits, text)
	}
	return count, nil
}

// forcedCPUs follows the flag by which JAX's users ask for several, and is otherwise 1.
func forcedCPUs() int {
	match := regexp.MustCompile(`--xla_force_host_platform_device_count=(\d+)`).
		FindStringSubmatch(clib.Setting("XLA_FLAGS"))
	if match == nil {
		return 1
	}
	count, _ := strconv.Atoi(match[1])
	return min(max(count, 1), prim.MaxUnits)
}

func (b *backend) connectCPUs(plugin *pjrt.Plugin, wanted int) (err error) {
	// The plugin makes this many unasked. Asked for any number, it prints a notice.
	const usual = 4
	options := map[string]any{}
	if wanted > usual {
		options["cpu_device_count"] = wanted
	}
	if b.client, err = plugin.NewClient(options, nil); err == nil {
		b.client.Devices = b.client.Devices[:min(wanted, len(b.client.Devices))]
		b.client.All = b.client.Devices
	}
	// XNNPACK keeps an argument packed for as long as its address stays, and so would multiply by old weights.
	b.flags["xla_cpu_use_xnnpack"] = false
	// These halve the time to compile.
	b.flags["xla_cpu_use_fusion_emitters"], b.flags["xla_cpu_parallel_codegen_split_count"] = false, 1
	return err
}

func (b *backend) connectGPUs(plugin *pjrt.Plugin, wanted int) (err error) {
	allocator := cmp.Or(clib.Setting(allocatorSetting), "cuda_async")
	if allocator != "cuda_async" && allocator != "bfc" {
		return fmt.Errorf("%s must be cuda_async or bfc, got %.40q", allocatorSetting, allocator)
	}
	if b.gpus, err = openDriver(); err != nil {
		return err
	}
	// Other libraries may share the card, so nothing is taken before it is needed.
	ordinals := ownGPUs(b.gpus.count, cmp.Or(wanted, job.Here.RanksPerProcess), job.IndexOnHost)
	options := map[string]any{"preallocate": false, "allocator": allocator, "visible_devices": ordinals}
	var store pjrt.Store
	if job.JoinsDevices() {
		options["node_id"], options["num_nodes"], store = job.Here.Index, job.Here.Count, job.Board{}
	}
	if b.client, err = plugin.NewClient(options, store); err != nil {
		return err
	}
	for _, d := range b.client.Devices {
		if d.Kind != b.client.Devices[0].Kind {
			return fmt.Errorf("a process's GPUs must be of one kind, but it has %s and %s; choose with CUDA_VISIBLE_DEVICES",
				b.client.Devices[0].Kind, d.Kind)
		}
	}
	for i := 0; allocator == "cuda_async" && err == nil && i < len(ordinals); i++ {
		err = b.gpus.keepFreed(ordinals[i])
	}
	return err
}

// ownGPUs deals out a host's GPUs to its processes. If there are too few, they share.
func ownGPUs(visible, wanted, process int) (ordinals []int) {
	each := min(wanted, visible, prim.MaxUnits)
	for i := range each {
		ordinals = append(ordinals, (process*each+i)%visible)
	}
	slices.Sort(ordinals)
	return ordinals
}

func (b *backend) callRoll() device.Roster {
	own := b.client.Devices
	r := device.Roster{Count: len(own), Description: fmt.Sprintf("%d of XLA's CPU devices", len(own))}
	r.Joined = len(own) == 1 && len(b.client.All) == job.Here.Count && job.JoinsDevices()
	r.First = slices.IndexFunc(b.client.All, func(d pjrt.Device) bool { return d.ID == own[0].ID })
	if b.gpus != nil {
		var ordinals []string
		// PJRT does not promise this, so the user must ask for it.
		r.RefusesAtOnce = clib.Setting("MESHCAST_RUN_AHEAD") == "1"
		for _, d := range own {
			ordinals = append(ordinals, strconv.Itoa(d.Ordinal))
		}
		r.Description = fmt.Sprintf("%s, GPU %s of the %d visible", own[0].Kind,
			strings.Join(ordinals, ", "), b.gpus.count)
	}
	r.Description += " (" + strings.Join(strings.Fields(b.client.Version), " ") + ")"
	return r
}

// processorFeatures keeps machines that share a home folder from running each other's instructions.
func processorFeatures() string {
	info, _ := os.ReadFile("/proc/cpuinfo")
	return string(regexp.MustCompile(`(?m)^(flags|Features)\s*:.*$`).Find(info))
}

func compileFlags(plugin string) map[string]any {
	// Otherwise XLA drops a cast to 16 bits and back, which must round, and a maximum drops NaN.
	flags := map[string]any{"xla_allow_excess_precision": false, "xla_cpu_enable_fast_min_max": false}
	toolkit := filepath.Join(filepath.Dir(plugin), "..", "..", "nvidia", "cu13")
	if _, err := os.Stat(toolkit); err == nil {
		flags["xla_gpu_cuda_data_dir"] = toolkit
	}
	return flags
}

// CompilerFor returns what compiles a program's text for GPUs that need not be there, with the options of a real run.
func CompilerFor(plugin, target string) (func(module string, members []int) error, error) {
	loaded, err := pjrt.Load(plugin)
	return func(module string, members []int) error {
		count := slices.Max(append([]int{0}, members...)) + 1
		return loaded.CompileFor(target, count, module, pjrt.CompileOptions(compileFlags(plugin), members))
	}, err
}
