package api

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

// SetNumThreads sets how many threads one op may use.
func SetNumThreads(n int64) (ok bool, err error) {
	defer guard(&err)
	parallel.SetThreads(int(n))
	return true, nil
}

// NumThreads returns how many threads one op may use.
func NumThreads() (n int64, err error) { return int64(parallel.Threads()), nil }

// KernelSet names the instruction set of the kernels in use.
func KernelSet() (name string, err error) { return kernel.Float32.Name, nil }

// MemoryStats returns the byte counts of tensors and the number of live ids.
func MemoryStats() (stats string, err error) {
	defer guard(&err)
	bytes, devices := launch.Memory()
	counts := map[string]int{"live_bytes": bytes.Live, "peak_bytes": bytes.Peak, "pooled_bytes": bytes.Pooled, "handles": handles.Count()}
	if tensor.Internal(friend.Key{}).AnyDeviceIsOpen() {
		counts["device_live_bytes"], counts["device_peak_bytes"], counts["device_pooled_bytes"] = devices.Live, devices.Peak, devices.Pooled
	}
	return encode(counts), nil
}

// RankMemoryStats is MemoryStats for what a rank would hold on a device of its own.
func RankMemoryStats(rank int64) (stats string, err error) {
	defer guard(&err)
	live, peak := dist.Internal(friend.Key{}).RankMemory(int(rank))
	return encode(map[string]int{"live_bytes": live, "peak_bytes": peak, "pooled_bytes": 0, "handles": handles.Count()}), nil
}

// ResetPeakMemory starts the peak again from the bytes that are live now.
func ResetPeakMemory() (ok bool, err error) {
	pool.ResetPeak()
	return true, nil
}

// EmptyCache returns pooled buffers to the operating system.
func EmptyCache(scope int64) (ok bool, err error) {
	defer guard(&err)
	launch.EmptyCaches(&handles.Scope(scope).Settings)
	return true, nil
}

// RequireMemory fails, in op's name, unless Python could allocate that many more bytes.
func RequireMemory(op string, bytes int64) (ok bool, err error) {
	defer guard(&err)
	defer fault.Name(op)
	pool.Require(int(bytes))
	return true, nil
}

// NewGenerator returns the id of a generator. The seed's bits are taken as unsigned.
func NewGenerator(seed int64) (generator int64, err error) {
	return handles.Add(random.New(uint64(seed))), nil
}

// SeedGenerator restarts a generator, or with id 0, the default one.
func SeedGenerator(generator, seed int64) (ok bool, err error) {
	defer guard(&err)
	tap.Refuse("the call makes or seeds a random generator")
	generatorOf(generator).Seek(random.Draw{Seed: uint64(seed)})
	return true, nil
}

func generatorOf(id int64) *random.Generator {
	if id == 0 {
		return random.Default
	}
	return handles.Get[*random.Generator](id, "a generator")
}
