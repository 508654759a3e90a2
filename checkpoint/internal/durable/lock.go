package durable

import (
	"os"
	"time"
)

// Lock keeps writers out of a folder and, if exclusive, readers too. It calls
// waiting, which may raise, until its turn comes. The lock ends with the process,
// and where the file system has no locks there is none.
func Lock(path string, exclusive bool, waiting func()) (unlock func()) {
	folder, err := os.Open(path)
	if err != nil {
		return func() {}
	}
	for {
		if _, busy := tryLock(folder, exclusive); !busy {
			return func() { unlockAndClose(folder) }
		}
		waiting()
		time.Sleep(5 * time.Millisecond)
	}
}
