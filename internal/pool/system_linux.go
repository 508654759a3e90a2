package pool

import (
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePageBytes = 2 << 20

// available reports whether the system would map size more bytes and has the memory to back them.
func available(size int) bool {
	if free, known := freeBytes(); known && size > free {
		return false
	}
	// The Go heap grows in 64 MiB arenas, and its metadata grows with it.
	probe, err := unix.Mmap(-1, 0, size+size/32+128<<20, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return err == nil && unix.Munmap(probe) == nil
}

func freeBytes() (bytes int, known bool) {
	info, err := os.ReadFile("/proc/meminfo")
	if err != nil {
		return 0, false
	}
	for line := range strings.Lines(string(info)) {
		fields := strings.Fields(line)
		if len(fields) < 2 || (fields[0] != "MemAvailable:" && fields[0] != "SwapFree:") {
			continue
		}
		if kib, err := strconv.Atoi(fields[1]); err == nil {
			bytes += kib << 10
			known = known || fields[0] == "MemAvailable:"
		}
	}
	return bytes, known
}

func preferHugePages(data []byte) { advise(data, hugePageBytes, unix.MADV_HUGEPAGE) }

// returnPages lowers resident memory at once; the collector would take minutes.
func returnPages(data []byte) { advise(data, os.Getpagesize(), unix.MADV_DONTNEED) }

// advise applies to the whole pages inside data. It is a hint, so it may fail.
func advise(data []byte, pageBytes, advice int) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(data)))) & (pageBytes - 1)
	if whole := (len(data) - skip) &^ (pageBytes - 1); whole > 0 {
		_ = unix.Madvise(data[skip:skip+whole], advice)
	}
}
