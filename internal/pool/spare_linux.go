package pool

import (
	"io/fs"
	"math"
	"os"
	"runtime/metrics"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	unlimited = math.MaxInt / 2
	// The Go heap takes address space in arenas of this size.
	arenaBytes = 64 << 20
)

// Spare returns how many more bytes can be allocated, within the machine's
// memory and the process's limits, and leave the runtime enough to carry on.
func Spare() int {
	root := os.DirFS("/")
	return min(min(machineRoom(root), cgroupRoom(root))-checkedBytes, heapRoom(addressRoom(root)))
}

// mappable asks the kernel, whose overcommit policy may be stricter than its counts.
func mappable(bytes int) bool {
	probe, err := unix.Mmap(-1, 0, bytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return err == nil && unix.Munmap(probe) == nil
}

// counts reads a file of "name number" lines. A number that stands alone has the name "".
func counts(root fs.FS, name string) map[string]int {
	all := map[string]int{}
	text, _ := fs.ReadFile(root, name)
	for line := range strings.Lines(string(text)) {
		fields := strings.Fields(line)
		for len(fields) < 2 {
			fields = append([]string{""}, fields...)
		}
		if n, err := strconv.Atoi(fields[1]); err == nil {
			all[fields[0]] = n
		}
	}
	return all
}

func machineRoom(root fs.FS) int {
	kib := counts(root, "proc/meminfo")
	if free, known := kib["MemAvailable:"]; known {
		return (free + kib["SwapFree:"]) << 10
	}
	return unlimited
}

func addressRoom(root fs.FS) int {
	room := unlimited
	for resource, used := range map[int]string{unix.RLIMIT_AS: "VmSize:", unix.RLIMIT_DATA: "VmData:"} {
		var limit unix.Rlimit
		if unix.Getrlimit(resource, &limit) == nil && limit.Cur < unlimited {
			room = min(room, int(limit.Cur)-counts(root, "proc/self/status")[used]<<10)
		}
	}
	return room
}

// heapRoom returns how much the Go heap can hold in that much more address
// space, less its own metadata and the stacks of new threads.
func heapRoom(address int) int {
	address -= address / 32
	samples := []metrics.Sample{
		{Name: "/memory/classes/heap/free:bytes"}, {Name: "/memory/classes/heap/released:bytes"},
	}
	metrics.Read(samples)
	// Go never gives address space back. What it has may be in pieces, so a large buffer must fit without it too.
	idle := int(samples[0].Value.Uint64()+samples[1].Value.Uint64()) - arenaBytes
	return max(address-3*arenaBytes, min(idle/2, max(address-arenaBytes-checkedBytes, checkedBytes)))
}
