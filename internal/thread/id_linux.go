//go:build !amd64

package thread

import "syscall"

// ID tells a goroutine that is locked to its thread from all others.
func ID() int { return syscall.Gettid() }
