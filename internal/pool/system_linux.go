package pool

import (
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

const hugePageBytes = 2 << 20

func preferHugePages(data []byte) { advise(data, hugePageBytes, unix.MADV_HUGEPAGE) }

// Populate makes memory resident before the kernel copies into it. One call costs far less than a fault on each page.
func Populate(data []byte) {
	const worthwhile = 64 << 10
	if len(data) >= worthwhile {
		advise(data, os.Getpagesize(), unix.MADV_POPULATE_WRITE)
	}
}

// returnPages lowers resident memory at once; the collector would take minutes.
func returnPages(data []byte) { advise(data, os.Getpagesize(), unix.MADV_DONTNEED) }

// advise applies to the whole pages inside data. It is a hint, so it may fail.
func advise(data []byte, pageBytes, advice int) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(data)))) & (pageBytes - 1)
	if whole := (len(data) - skip) &^ (pageBytes - 1); whole > 0 {
		_ = unix.Madvise(data[skip:skip+whole], advice)
	}
}
