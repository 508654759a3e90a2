// Threads, memory and random numbers

package api

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/pyapi/internal/wire"
	"github.com/meshcast/meshcast/tensor"
)

// LiveHandles counts the handles that are alive and the results that are not yet freed, to find leaks.
func LiveHandles() (count int) { return handles.Count() + wire.Unfreed() }

// Sync computes every deferred result that is still held, and raises any fault that a device has found.
func Sync(scope Scope) { scope.Sync() }

// SetNumThreads sets how many threads one op may use.
func SetNumThreads(count int32) { parallel.SetThreads(int(count)) }

// NumThreads gives how many threads one op may use.
func NumThreads() (count int) { return parallel.Threads() }

// KernelSet names the instruction set of the kernels in use.
func KernelSet() (name string) { return kernel.Float32.Name }

// MemoryCounts counts the bytes of tensor buffers of 4 KiB or more.
type MemoryCounts struct {
	LiveBytes, PeakBytes, PooledBytes int
	// CachedBytes is an upper estimate of the plans, layouts and XLA programs that are kept.
	CachedBytes int
	Handles     int
	// UsesXLA says whether the rest, which is XLA's share, applies.
	UsesXLA                                             bool
	DeviceLiveBytes, DevicePeakBytes, DevicePooledBytes int
}

// MemoryStats counts this process's memory, on all devices.
func MemoryStats() (counts MemoryCounts) {
	all, devices := launch.Memory()
	return MemoryCounts{
		LiveBytes: all.Live, PeakBytes: all.Peak, PooledBytes: all.Pooled,
		CachedBytes: launch.CachedBytes(), Handles: handles.Count(),
		UsesXLA:         tensor.Internal(friend.Key{}).AnyDeviceIsOpen(),
		DeviceLiveBytes: devices.Live, DevicePeakBytes: devices.Peak, DevicePooledBytes: devices.Pooled,
	}
}

// RankMemoryStats counts what one of this process's ranks would hold on a device of its own.
func RankMemoryStats(rank int) (counts MemoryCounts) {
	live, peak := dist.Internal(friend.Key{}).RankMemory(rank)
	return MemoryCounts{LiveBytes: live, PeakBytes: peak, Handles: handles.Count()}
}

// ResetPeakMemory starts the peak again from the bytes that are live now.
func ResetPeakMemory() { pool.ResetPeak() }

// EmptyCache drops what is cached, and returns pooled buffers to the operating system or a GPU's driver.
func EmptyCache(scope Scope) { launch.EmptyCaches(&scope.Settings) }

// RequireMemory fails unless the caller could allocate that many more bytes.
func RequireMemory(nbytes int) { pool.Require(nbytes) }

// ManualSeed restarts the default generator.
func ManualSeed(seed uint64) { GeneratorSeed(random.Default, seed) }

// GeneratorNew makes a source of random tensors.
func GeneratorNew(seed uint64) (generator Generator) { return random.New(seed) }

// GeneratorSeed restarts a generator.
func GeneratorSeed(generator Generator, seed uint64) {
	tap.Refuse("the call makes or seeds a random generator")
	generator.Seek(random.Draw{Seed: seed})
}

// RandomPosition is a generator's seed, and how many draws it has made since that.
type RandomPosition struct{ Seed, Draws uint64 }

// GeneratorPosition gives that position.
func GeneratorPosition(generator Generator) (position RandomPosition) {
	tap.Refuse("the call copies a random generator")
	next := generator.Peek()
	return RandomPosition{next.Seed, next.Number}
}

// GeneratorSkip moves a generator past some draws.
func GeneratorSkip(generator Generator, draws uint64) {
	tap.Refuse("the call moves a random generator")
	generator.Take(draws)
}
