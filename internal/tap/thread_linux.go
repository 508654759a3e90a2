package tap

import "syscall"

// threadID tells a listening goroutine from all others, since it is locked to its thread.
func threadID() int { return syscall.Gettid() }
