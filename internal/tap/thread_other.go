//go:build !linux

package tap

import (
	"fmt"
	"runtime"
)

// threadID returns the goroutine's number, where there is no quick way to ask for the thread's.
func threadID() (id int) {
	header := make([]byte, 64)
	_, _ = fmt.Sscanf(string(header[:runtime.Stack(header, false)]), "goroutine %d", &id)
	return id
}
