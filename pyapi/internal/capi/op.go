package capi

// #include "meshcast.h"
import "C"

import (
	"math"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/api"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func unpackCall(name *C.char, args *C.mc_value, count C.int32_t) (*autograd.Op, []bridge.Arg) {
	op := handles.Op(C.GoString(required("op", name)))
	defer fault.Name(op.Name)
	return op, handles.Unpack(nil, unsafe.Pointer(args), len(array("args", args, int(count), math.MaxInt16)))
}

//export mc_apply
func mc_apply(scope C.mc_handle, name *C.char, args *C.mc_value, nargs C.int32_t, results *C.mc_handle, count *C.int32_t) (status C.mc_status) {
	defer report("mc_apply", &status)
	room := array("results", results, int(*required("count", count)), math.MaxInt32)
	op, unpacked := unpackCall(name, args, nargs)
	tensors := handles.Scope(handles.ID(scope)).Apply(nil, op, unpacked)
	if *count = C.int32_t(len(tensors)); len(tensors) > len(room) {
		autograd.ReleaseAll(tensors)
		fault.Raise(fault.Value, "results has room for %d tensors, but %s gives %d", len(room), op.Name, len(tensors))
	}
	for i, t := range tensors {
		room[i] = C.mc_handle(handles.Add(t))
	}
	return C.MC_OK
}

//export mc_apply_in_place
func mc_apply_in_place(scope C.mc_handle, name *C.char, args *C.mc_value, nargs C.int32_t) (status C.mc_status) {
	defer report("mc_apply_in_place", &status)
	handles.Scope(handles.ID(scope)).ApplyInPlace(unpackCall(name, args, nargs))
	return C.MC_OK
}

//export mc_set_requires_grad
func mc_set_requires_grad(tensor C.mc_handle, on C.int32_t) (status C.mc_status) {
	defer report("mc_set_requires_grad", &status)
	must(api.SetRequiresGrad(int64(tensor), on != 0))
	return C.MC_OK
}

//export mc_backward
func mc_backward(scope, output, seed C.mc_handle, retainGraph C.int32_t) (status C.mc_status) {
	defer report("mc_backward", &status)
	must(api.Backward(int64(scope), int64(output), int64(seed), retainGraph != 0, false))
	return C.MC_OK
}

//export mc_get_grad
func mc_get_grad(tensor C.mc_handle, grad *C.mc_handle) (status C.mc_status) {
	defer report("mc_get_grad", &status)
	required("grad", grad)
	*grad = C.mc_handle(must(api.GetGrad(int64(tensor))))
	return C.MC_OK
}
