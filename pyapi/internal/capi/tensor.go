package capi

// #include "meshcast.h"
import "C"

import (
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
	"github.com/meshcast/meshcast/tensor"
)

func bytesOf(d tensor.Dense) []byte { return unsafe.Slice((*byte)(d.Pointer()), d.Bytes()) }

//export mc_tensor_new
func mc_tensor_new(dtype C.mc_dtype, shape *C.int64_t, ndim C.int32_t, data unsafe.Pointer, result *C.mc_handle) (status C.mc_status) {
	defer report("mc_tensor_new", &status)
	required("tensor", result)
	lengths := tensor.Shape(ints("shape", shape, int(ndim), tensor.MaxDims))
	lengths.Check("shape")
	var s tensor.Stream
	defer s.Close()
	d := s.New(handles.DType(int64(dtype)), lengths)
	copy(bytesOf(d), array("data", (*byte)(data), d.Bytes(), d.Bytes()))
	if d.DType() == tensor.Bool {
		// Any byte but 0 is true in C.
		s.Combine(tensor.Min, d, d, tensor.BoolScalar(true).Dense(tensor.Bool))
	}
	*result = C.mc_handle(handles.Add(handles.RootScope.FromDense(d)))
	return C.MC_OK
}

func flag(on bool) C.int32_t {
	if on {
		return 1
	}
	return 0
}

func writeShape(room []C.int64_t, shape []int) {
	for axis, n := range shape {
		room[axis] = C.int64_t(n)
	}
}

func infoOf(t *autograd.Tensor) C.mc_tensor_info {
	spec := t.Spec()
	info := C.mc_tensor_info{dtype: C.mc_dtype(spec.DType), ndim: C.int32_t(spec.NDim()), is_dist: flag(spec.IsDist()), requires_grad: flag(t.RequiresGrad())}
	writeShape(info.shape[:], spec.Shape)
	return info
}

//export mc_tensor_describe
func mc_tensor_describe(handle C.mc_handle, info *C.mc_tensor_info) (status C.mc_status) {
	defer report("mc_tensor_describe", &status)
	*required("info", info) = infoOf(handles.Tensor(handles.ID(handle)))
	return C.MC_OK
}

//export mc_tensor_read
func mc_tensor_read(scope, handle C.mc_handle, data unsafe.Pointer, bytes C.int64_t) (status C.mc_status) {
	defer report("mc_tensor_read", &status)
	t := handles.Tensor(handles.ID(handle))
	if want := t.Spec().Bytes(); int(bytes) != want {
		fault.Raise(fault.Value, "bytes must be %d for a tensor of %v, got %d", want, t.Spec(), bytes)
	}
	out := array("data", (*byte)(data), int(bytes), int(bytes))
	global := handles.Scope(handles.ID(scope)).Read("mc_tensor_read", t)
	defer global.Release()
	var s tensor.Stream
	defer s.Close()
	copy(out, bytesOf(s.Contiguous(global)))
	return C.MC_OK
}

//export mc_mesh_new
func mc_mesh_new(shape *C.int64_t, ndim C.int32_t, ranks *C.int64_t, names **C.char, result *C.mc_handle) (status C.mc_status) {
	defer report("mc_mesh_new", &status)
	required("mesh", result)
	var dimNames []string
	if names != nil {
		for _, name := range array("names", names, int(ndim), dist.MaxMeshDims) {
			dimNames = append(dimNames, C.GoString(required("each name", name)))
		}
	}
	// The shape must be good before it says how many ranks to read.
	mesh := dist.NewMesh(ints("shape", shape, int(ndim), dist.MaxMeshDims), nil, dimNames)
	if ranks != nil {
		mesh = dist.NewMesh(mesh.Shape(), ints("ranks", ranks, mesh.Size(), dist.MaxRanks), dimNames)
	}
	*result = C.mc_handle(handles.Add(mesh))
	return C.MC_OK
}
