package thread

// ID tells a goroutine that is locked to its thread from all others.
// It is the goroutine's address, which takes no system call.
func ID() int
