//go:build !linux

package pool

// Spare cannot ask the system here, so only sizes that no machine has are refused.
func Spare() int { return 1 << 42 }

func mappable(int) bool { return true }

func preferHugePages([]byte) {}

// Populate leaves the pages to be faulted in here.
func Populate([]byte) {}

func returnPages([]byte) {}
