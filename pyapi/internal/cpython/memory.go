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
	describe(memory, e.data, uintptr(e.data.Pointer()), e)
	return C.MC_OK
}

func describe(memory *C.mcpy_memory, d tensor.Dense, address uintptr, keeper interface{ Release() }) {
	// The C memory is not initialised, so Go must not take its old contents for a pointer.
	*(*uintptr)(unsafe.Pointer(&memory.data)) = address
	memory.dtype, memory.ndim = C.mc_dtype(d.DType()), C.int32_t(d.NDim())
	for axis, n := range d.Shape() {
		memory.shape[axis], memory.strides[axis] = C.int64_t(n), C.int64_t(d.Strides()[axis]*d.DType().Size())
	}
	memory.keeper = C.mc_handle(handles.Add(keeper))
}

func geometryOf(memory *C.mcpy_memory) (dtype tensor.DType, shape tensor.Shape, strides []int) {
	dtype, shape, strides = tensor.DType(memory.dtype), make(tensor.Shape, memory.ndim), make([]int, memory.ndim)
	for axis := range shape {
		shape[axis], strides[axis] = int(memory.shape[axis]), int(memory.strides[axis])/dtype.Size()
	}
	return dtype, shape, strides
}

// Copies of this many bytes let other threads run.
const longCopy = 1 << 20

// mcpy_import copies memory into a tensor, or given a reference to its lender, shares it.
//
//export mcpy_import
func mcpy_import(scope C.mc_handle, memory *C.mcpy_memory, lender C.uintptr_t, result *C.mc_handle) (status C.mc_status) {
	defer report(&status)
	defer fault.Name("asarray")
	dtype, shape, strides := geometryOf(memory)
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
