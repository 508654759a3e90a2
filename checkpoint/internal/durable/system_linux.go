package durable

import (
	"os"

	"golang.org/x/sys/unix"
)

// startWriteback lets the disk work while the rest is copied, so that Sync has little left to wait for.
func startWriteback(file *os.File, offset, length int) {
	const worthwhile = 256 << 10
	if length >= worthwhile {
		_ = unix.SyncFileRange(int(file.Fd()), int64(offset), int64(length), unix.SYNC_FILE_RANGE_WRITE)
	}
}
