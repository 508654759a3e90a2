package capi

// #include "meshcast.h"
import "C"

import (
	"runtime"
	"unsafe"

	"github.com/meshcast/meshcast/pyapi/internal/wire"
)

func addressOf(pointer unsafe.Pointer) int64 { return int64(uintptr(pointer)) }

// pinnedValue returns the address of a copy of an argument, which would move with the stack.
func pinnedValue(pins *runtime.Pinner, value C.mc_value) int64 {
	return addressOf(pinned(pins, []C.mc_value{value}))
}

func giveList(first, count *C.int64_t, address int64) {
	*first, *count = C.int64_t(address), C.int64_t(wire.Count(address))
}

// giveCopy fills the caller's own struct, and frees the result.
func giveCopy(out *C.char, size int, address int64) {
	copy(unsafe.Slice(out, size), unsafe.Slice((*C.char)(wire.Pointer(address)), size))
	wire.Free(address)
}

//export mc_free
func mc_free(result unsafe.Pointer) (status C.mc_status) {
	defer report("mc_free", &status)
	wire.Free(addressOf(result))
	return C.MC_OK
}
