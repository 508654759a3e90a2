//go:build unix

package durable

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Lock keeps writers out of a folder and, if exclusive, readers too. It calls
// waiting, which may raise, until its turn comes. The lock ends with the process,
// and where the file system has no locks there is none.
func Lock(path string, exclusive bool, waiting func()) (unlock func()) {
	folder, err := os.Open(path)
	if err != nil {
		return func() {}
	}
	how := unix.LOCK_SH
	if exclusive {
		how = unix.LOCK_EX
	}
	for errors.Is(unix.Flock(int(folder.Fd()), how|unix.LOCK_NB), unix.EWOULDBLOCK) {
		waiting()
		time.Sleep(5 * time.Millisecond)
	}
	return func() {
		// Closing alone would leave the lock with any forked child.
		_ = unix.Flock(int(folder.Fd()), unix.LOCK_UN)
		_ = folder.Close()
	}
}
