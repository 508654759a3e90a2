package meshcast

import (
	"log"
	"sync"
	"sync/atomic"
	"time"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// Device is where a tensor's elements are, and where ops on it run. No result depends on it, beyond rounding.
// A tensor on the CPU that meets one on another device is copied there for that call.
//
// Methods:
//
//	Require()
//	String() string
type Device = tensor.Device

// The devices. MESHCAST_DEVICE names the one on which tensors are made by default, which is otherwise CPU.
const (
	// CPU runs meshcast's own kernels.
	CPU = tensor.CPU
	// Meta has shapes and layouts, but no elements.
	Meta = tensor.Meta
	// XLACPU runs on XLA's CPU plugin just what CUDA runs on a GPU.
	XLACPU = tensor.XLACPU
	// CUDA is an NVIDIA GPU, through XLA.
	CUDA = tensor.CUDA
)

// Devices lists the devices that work here.
func Devices() []Device { return tensor.Devices() }

// ParseDevice returns the device with a name such as "cuda". If it does not work here, the error says what to install.
func ParseDevice(name string) (device Device, err error) {
	err = Try(func() {
		device = tensor.ParseDevice(name)
		device.Require()
	})
	return device, err
}

// DefaultDevice returns where tensors are made.
func DefaultDevice() Device { return autograd.Default.Device }

// SetDefaultDevice says where layers, creators and FromSlice make their tensors from now on.
// Like MESHCAST_DEVICE it is for the whole program, so no other goroutine may be using meshcast meanwhile.
func SetDefaultDevice(device Device) {
	device.Require()
	autograd.Default.Device = device
}

// Device returns where t's elements are.
func (t *Tensor) Device() Device { return t.inner().Device() }

// ToDevice returns t on a device. Gradients flow through it.
func (t *Tensor) ToDevice(device Device) *Tensor { return apply(ref.ToDevice, nil, t, device.String()) }

// GPUOptions are opt-ins for speed on a GPU. Both are off, unless MESHCAST_TF32 or MESHCAST_FLASH_ATTENTION is 1.
type GPUOptions struct {
	// TF32 lets float32 products round their operands to 10 bits of mantissa, and so use the tensor cores.
	TF32 bool
	// FlashAttention has cuDNN compute the attentions that it can: those of 16-bit floats with no dropout,
	// no mask but the causal one, and a width that is a multiple of 8, up to 128.
	FlashAttention bool
}

// SetGPUOptions sets the options of the whole process, for the ops that are called from now on.
func SetGPUOptions(options GPUOptions) {
	prim.TF32.Store(options.TF32)
	prim.FlashAttention.Store(options.FlashAttention)
}

// ReadGPUOptions returns the options that are in force.
func ReadGPUOptions() GPUOptions {
	return GPUOptions{TF32: prim.TF32.Load(), FlashAttention: prim.FlashAttention.Load()}
}

// SetNumThreads sets how many threads one op may use. No result depends on it.
func SetNumThreads(n int) { parallel.SetThreads(n) }

// NumThreads returns how many threads one op may use.
func NumThreads() int { return parallel.Threads() }

// MemoryStats counts the bytes in tensor buffers of 4 KiB or more.
//
// Fields:
//
//	Live, Peak, Pooled int
type MemoryStats = pool.Stats

// ReadMemoryStats returns the counts, on all devices together, after a Sync.
func ReadMemoryStats() MemoryStats {
	Sync()
	overall, _ := launch.Memory()
	return overall
}

// ReadDeviceMemoryStats is ReadMemoryStats for the devices other than the CPU.
// The peak includes their programs' temporaries.
func ReadDeviceMemoryStats() MemoryStats {
	Sync()
	_, devices := launch.Memory()
	return devices
}

// ReadRankMemoryStats returns what a rank of this process would hold on a device of its own, meta tensors
// included. Replicas and dense tensors count on every rank. Pooled is 0.
func ReadRankMemoryStats(rank int) MemoryStats {
	Sync()
	live, peak := dist.Internal(friend.Key{}).RankMemory(rank)
	return MemoryStats{Live: live, Peak: peak}
}

// ResetPeakMemory starts the peak again from the bytes that are live now.
func ResetPeakMemory() { pool.ResetPeak() }

// CachedBytes returns an upper estimate of the plans, layouts and XLA programs that are kept for later calls.
func CachedBytes() int { return launch.CachedBytes() }

// EmptyCache drops what CachedBytes counts, and returns pooled buffers to the operating system or a GPU's driver.
func EmptyCache() { launch.EmptyCaches(&autograd.Default.Settings) }

// Sync computes every deferred result that is still held. A trace counts deferred work once it has run.
func Sync() { autograd.Default.Sync() }

// Main runs a program's main function so that it also works under a launcher, where
// it then waits for the other processes and exits. Go runs no library's code when
// main returns, and a launcher kills the job when one process leaves without notice.
func Main(main func()) {
	insideMain.Store(true)
	main()
	if job.Here.Count > 1 {
		Exit(0)
	}
}

// Exit is os.Exit for a program that may run under a launcher. A status other than 0 ends the whole job.
func Exit(status int) { job.Exit(status) }

var insideMain atomic.Bool

var warnOutsideMain = sync.OnceFunc(func() {
	if job.Here.Count > 1 && job.Here.Index == 0 && !insideMain.Load() {
		log.Print("meshcast: under a launcher, wrap the body of main in meshcast.Main; " +
			"otherwise the first process to finish gets the others killed")
	}
})

// ProcessIndex returns this process's number in the job, which is 0 without a launcher.
func ProcessIndex() int { return dist.ProcessIndex() }

// ProcessCount returns the number of processes in the job, which is 1 without a launcher.
func ProcessCount() int { return dist.ProcessCount() }

// Barrier returns once every process has called it, from any line.
func Barrier() error {
	return fault.Try(func() {
		defer fault.Name("barrier")
		autograd.Default.Context("barrier").Barrier()
	})
}

// SetTimeout sets how long a collective waits for another process. It starts at ten minutes.
func SetTimeout(timeout time.Duration) { dist.SetTimeout(timeout) }
