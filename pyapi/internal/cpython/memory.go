//go:build cpython

package cpython

// #include "exchange.h"
import "C"

import (
	"runtime"
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

// export keeps a tensor's memory in place, and unwritten, while a consumer reads it.
type export struct {
	data   tensor.Dense
	pinner runtime.Pinner
}

func (e *export) Release() {
	e.pinner.Unpin()
	e.data.Release()
}

//export mcpy_export
func mcpy_export(scope, id C.mc_handle, rowMajor C.int32_t, memory *C.mcpy_memory) (status C.mc_status) {
	defer report(&status)
	global := handles.Scope(handles.ID(scope)).Read("numpy", handles.Tensor(handles.ID(id)))
	defer global.Release()
	var s tensor.Stream
	defer s.Close()
	e := &export{data: global}
	if rowMajor != 0 {
		e.data = s.Contiguous(global)
	}
	e.data.Retain()
	e.pinner.Pin(e.data.Pointer())
	// The C memory is not initialised, so Go must not take its old contents for a pointer.
	*(*uintptr)(unsafe.Pointer(&memory.data)) = uintptr(e.data.Pointer())
	memory.dtype, memory.ndim = C.mc_dtype(e.data.DType()), C.int32_t(e.data.NDim())
	for axis, n := range e.data.Shape() {
		memory.shape[axis], memory.strides[axis] = C.int64_t(n), C.int64_t(e.data.Strides()[axis]*e.data.DType().Size())
	}
	memory.keeper = C.mc_handle(handles.Add(e))
	return C.MC_OK
}

// Copies of this many bytes let other threads run.
const longCopy = 1 << 20

// mcpy_import copies memory into a tensor, or given a reference to its lender, shares it.
//
//export mcpy_import
func mcpy_import(scope C.mc_handle, memory *C.mcpy_memory, lender C.uintptr_t, result *C.mc_handle) (status C.mc_status) {
	defer report(&status)
	defer fault.Name("asarray")
	dtype, shape, strides := tensor.DType(memory.dtype), make(tensor.Shape, memory.ndim), make([]int, memory.ndim)
	for axis := range shape {
		shape[axis], strides[axis] = int(memory.shape[axis]), int(memory.strides[axis])/dtype.Size()
	}
	host := handles.Scope(handles.ID(scope))
	s := tensor.Stream{Interrupt: host.Interrupt}
	defer s.Close()
	d := s.Borrow(memory.data, dtype, shape, strides, func() {
		if lender != 0 {
			dropLater(lender)
		}
	})
	shape.Check("obj")
	if lender != 0 {
		// Its owner may write to it, so a capture must not take it for a constant.
		*result = C.mc_handle(handles.Add(host.FromDense(d)))
		return C.MC_OK
	}
	if d.Bytes() >= longCopy {
		host.Block()
	}
	*result = C.mc_handle(handles.Add(host.Constant(s.Clone(d))))
	return C.MC_OK
}
