package kernel

import "unsafe"

//go:noescape
func prefetch(start unsafe.Pointer, bytes int)
