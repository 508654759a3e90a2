package capi

// #include "meshcast.h"
import "C"

import (
	"fmt"
	"math"
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/api"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// maxTensors bounds the tensors in one call.
const maxTensors = math.MaxInt16

// tensorsOf reads an array of handles, in which 0 is nil.
func tensorsOf(name string, first *C.mc_handle, count C.int32_t) []*autograd.Tensor {
	return handles.Tensors(array(name, (*handles.ID)(first), int(count), maxTensors))
}

// give hands the caller's holds on the tensors to C.
func give(room []C.mc_handle, tensors []*autograd.Tensor) {
	for i, t := range tensors {
		room[i] = C.mc_handle(handles.AddTensor(t))
	}
}

//export mc_grad
func mc_grad(scope C.mc_handle, outputs, seeds *C.mc_handle, noutputs C.int32_t, inputs *C.mc_handle, ninputs, flags C.int32_t, grads *C.mc_handle) (status C.mc_status) {
	defer report("mc_grad", &status)
	roots, wanted := tensorsOf("outputs", outputs, noutputs), tensorsOf("inputs", inputs, ninputs)
	room := array("grads", grads, len(wanted), maxTensors)
	var weights []*autograd.Tensor
	if seeds != nil {
		weights = tensorsOf("seeds", seeds, noutputs)
	}
	if flags&C.MC_CREATE_GRAPH != 0 {
		flags |= C.MC_RETAIN_GRAPH
	}
	give(room, api.Grad(handles.Scope(handles.ID(scope)), roots, wanted, weights, int32(flags)))
	return C.MC_OK
}

//export mc_register_hook
func mc_register_hook(tensor C.mc_handle, call C.mc_callback, data unsafe.Pointer, destroy C.mc_destructor, hook *C.mc_handle) (status C.mc_status) {
	defer report("mc_register_hook", &status)
	hooked := &callback{userData: newUserData(data, destroy), role: "the hook", function: call, results: 1}
	defer hooked.Release()
	required("call", (*[0]byte)(call))
	required("hook", hook)
	*hook = C.mc_handle(handles.Add(api.RegisterHook(handles.Tensor(handles.ID(tensor)), hooked)))
	return C.MC_OK
}

// forward and backward add and remove the nil with which a Function divides its lists.
type (
	forward struct {
		*callback
		outputs int
	}
	backward struct{ *callback }
)

func (f forward) Call(s *autograd.Scope, args []*autograd.Tensor) []*autograd.Tensor {
	return slices.Insert(f.callback.Call(s, args), f.outputs, nil)
}

func (b backward) Call(s *autograd.Scope, args []*autograd.Tensor) []*autograd.Tensor {
	split := slices.Index(args, nil)
	return b.callback.Call(s, slices.Concat(args[:split], args[split+1:]))
}

//export mc_function_apply
func mc_function_apply(scope C.mc_handle, function *C.mc_function, inputs *C.mc_handle, ninputs C.int32_t, results *C.mc_handle) (status C.mc_status) {
	defer report("mc_function_apply", &status)
	data := newUserData(required("function", function).data, function.destroy)
	defer data.Release()
	required("forward", (*[0]byte)(function.forward))
	required("backward", (*[0]byte)(function.backward))
	if function.nresults < 1 || function.nsaved < 0 || function.nsaved > maxTensors {
		fault.Raise(fault.Value, "nresults must be at least 1 and nsaved 0 to %d, got %d and %d", maxTensors, function.nresults, function.nsaved)
	}
	room, args := array("results", results, int(function.nresults), maxTensors), tensorsOf("inputs", inputs, ninputs)
	fn := autograd.Function{
		Name:     C.GoString(required("name", function.name)),
		Forward:  forward{&callback{userData: data, role: "forward", function: function.forward, results: len(room) + int(function.nsaved)}, len(room)},
		Backward: backward{&callback{userData: data, role: "backward", function: function.backward, results: len(args)}},
	}
	for i := range args {
		fn.Inputs = append(fn.Inputs, fmt.Sprintf("inputs[%d]", i))
	}
	give(room, handles.Scope(handles.ID(scope)).ApplyFunction(fn, args))
	return C.MC_OK
}
