package capi

// #include "meshcast.h"
import "C"

import (
	"math"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func unpackCall(name *C.char, args *C.mc_value, count C.int32_t) (*autograd.Op, []bridge.Arg) {
	op := handles.Op(C.GoString(required("op", name)))
	defer fault.Name(op.Name)
	return op, handles.Unpack(nil, unsafe.Pointer(args), len(array("args", args, int(count), math.MaxInt16)))
}

// giveResults checks the room for results, and then runs an op that fills it.
func giveResults(results *C.mc_handle, count *C.int32_t, run func() []*autograd.Tensor) {
	room := array("results", results, int(*required("count", count)), math.MaxInt32)
	tensors := run()
	if *count = C.int32_t(len(tensors)); len(tensors) > len(room) {
		autograd.ReleaseAll(tensors)
		fault.Raise(fault.Value, "there is room for %d results, but the op gives %d", len(room), len(tensors))
	}
	give(room, tensors)
}

func applyByName(scope C.mc_handle, name *C.char, args *C.mc_value, nargs C.int32_t) []*autograd.Tensor {
	op, unpacked := unpackCall(name, args, nargs)
	return handles.Scope(handles.ID(scope)).Apply(nil, op, unpacked)
}

//export mc_apply
func mc_apply(scope C.mc_handle, name *C.char, args *C.mc_value, nargs C.int32_t, results *C.mc_handle, count *C.int32_t) (status C.mc_status) {
	defer report("mc_apply", &status)
	giveResults(results, count, func() []*autograd.Tensor { return applyByName(scope, name, args, nargs) })
	return C.MC_OK
}

//export mc_apply_one
func mc_apply_one(scope C.mc_handle, name *C.char, args *C.mc_value, nargs C.int32_t, result *C.mc_handle) (status C.mc_status) {
	defer report("mc_apply_one", &status)
	count := C.int32_t(1)
	giveResults(required("result", result), &count, func() []*autograd.Tensor { return applyByName(scope, name, args, nargs) })
	if count == 0 {
		fault.Raise(fault.Value, "the op gives no result; use mc_apply")
	}
	return C.MC_OK
}

//export mc_apply_in_place
func mc_apply_in_place(scope C.mc_handle, name *C.char, args *C.mc_value, nargs C.int32_t) (status C.mc_status) {
	defer report("mc_apply_in_place", &status)
	handles.Scope(handles.ID(scope)).ApplyInPlace(unpackCall(name, args, nargs))
	return C.MC_OK
}
