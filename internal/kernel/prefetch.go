package kernel

import "unsafe"

// Prefetch starts to bring data into the cache, for a loop whose reads the processor cannot foresee.
func Prefetch[T any](data []T) {
	if len(data) > 0 {
		prefetch(unsafe.Pointer(&data[0]), len(data)*int(unsafe.Sizeof(data[0])))
	}
}
