//go:build cpython

package cpython

// #include "exchange.h"
import "C"

import (
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

var tensors, values = tensor.Internal(friend.Key{}), dist.Internal(friend.Key{})

// lending keeps a device's memory in place, and unwritten, while a consumer reads it.
type lending struct{ end func() }

func (l *lending) Release() { l.end() }

// mcpy_lend is mcpy_export for a dense tensor's memory on a unit of its device, or with fresh, for a copy there.
//
//export mcpy_lend
func mcpy_lend(scope, id C.mc_handle, unit, fresh C.int32_t, memory *C.mcpy_memory) (status C.mc_status) {
	defer report(&status)
	defer fault.Name("__dlpack__")
	host, v := handles.Scope(handles.ID(scope)), handles.Tensor(handles.ID(id)).Value()
	defer v.Release()
	c := host.Context("__dlpack__")
	defer c.Stream.Close()
	host.Block()
	c.Stream.Device = v.Device()
	lent, address, end := tensors.Lend(&c.Stream, v.Shard(0), int(unit), fresh != 0)
	describe(memory, lent, address, &lending{end})
	return C.MC_OK
}

// mcpy_borrow is mcpy_import for sharing memory, which is not empty, with a unit of the scope's default device.
//
//export mcpy_borrow
func mcpy_borrow(scope C.mc_handle, memory *C.mcpy_memory, unit C.int32_t, lender C.uintptr_t,
	result *C.mc_handle,
) (status C.mc_status) {
	defer report(&status)
	defer fault.Name("from_dlpack")
	taken := false
	defer func() {
		if !taken {
			dropLater(lender)
		}
	}()
	host := handles.Scope(handles.ID(scope))
	dtype, shape, strides := geometryOf(memory)
	if shape.Check("x"); slices.Contains(shape, 0) {
		fault.Raise(fault.Value, "x is empty, so it has no memory to share")
	}
	s := tensor.Stream{Device: host.Device}
	defer s.Close()
	// The address is not the host's, so Go must not take it for a pointer.
	address := *(*uintptr)(unsafe.Pointer(&memory.data))
	d := tensors.BorrowOnDevice(&s, int(unit), address, dtype, shape, strides, func() { dropLater(lender) })
	taken = true
	v := values.Build(&s, dist.DenseSpec(dtype, shape), func(int, dist.Box) tensor.Dense { return d })
	*result = C.mc_handle(handles.Add(host.Wrap(v)))
	return C.MC_OK
}
