//go:build !linux

package pool

// Without a way to ask the system, only sizes that no machine has are refused.
func available(size int) bool { return size < 1<<42 }

func preferHugePages([]byte) {}

func returnPages([]byte) {}
