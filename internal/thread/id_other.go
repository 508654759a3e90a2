//go:build !linux && !amd64

package thread

import (
	"fmt"
	"runtime"
)

// ID returns the goroutine's number, where there is no quick way to ask for the thread's.
func ID() (id int) {
	header := make([]byte, 64)
	_, _ = fmt.Sscanf(string(header[:runtime.Stack(header, false)]), "goroutine %d", &id)
	return id
}
