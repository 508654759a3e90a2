//go:build !amd64

package kernel

import "unsafe"

func prefetch(unsafe.Pointer, int) {}
