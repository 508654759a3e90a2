package capi

// #include "outcall.h"
import "C"

import (
	"runtime"
	"slices"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// userData counts the holders of a callback's data. Its maker is the first.
type userData struct {
	pointer unsafe.Pointer
	destroy C.mc_destructor
	holders atomic.Int32
}

func newUserData(pointer unsafe.Pointer, destroy C.mc_destructor) *userData {
	d := &userData{pointer: pointer, destroy: destroy}
	d.holders.Store(1)
	return d
}

func (d *userData) Retain() { d.holders.Add(1) }

func (d *userData) Release() {
	if d.holders.Add(-1) == 0 {
		C.mcgo_destroy(d.destroy, d.pointer)
	}
}

// callback is an autograd.Callback written in C.
type callback struct {
	*userData
	// role names the callback in an error.
	role     string
	function C.mc_callback
	results  int
	// mustFill says that no result may stay 0.
	mustFill bool
	// An op's backward is also given these.
	op         any
	attributes []float64
}

func (c *callback) Call(s *autograd.Scope, args []*autograd.Tensor) []*autograd.Tensor {
	argIDs, resultIDs := handles.AddTensors(args), make([]handles.ID, c.results)
	lent := append(slices.Clone(argIDs), handles.Add(s))
	call := C.mc_call{data: c.pointer, scope: C.mc_handle(lent[len(args)]), nargs: C.int32_t(len(args)), nresults: C.int32_t(c.results)}
	if c.op != nil {
		lent = append(lent, handles.Add(c.op))
		call.op = C.mc_handle(lent[len(lent)-1])
	}
	defer func() {
		// A result may be an argument, appear twice, or be no handle at all.
		for _, id := range slices.Concat(resultIDs, lent) {
			_ = fault.Try(func() {
				if slices.Contains(lent, id) || handles.OptionalTensor(id) != nil {
					handles.Release(id)
				}
			})
		}
	}()
	var pinner runtime.Pinner
	defer pinner.Unpin()
	call.args, call.results = (*C.mc_handle)(pinned(&pinner, argIDs)), (*C.mc_handle)(pinned(&pinner, resultIDs))
	call.attributes = (*C.double)(pinned(&pinner, c.attributes))
	callOut(c.role, func() C.mc_status { return C.mcgo_call(c.function, &call) })

	if unset := slices.Index(resultIDs, 0); c.mustFill && unset >= 0 {
		fault.Raise(fault.Value, "%s left result %d unset", c.role, unset)
	}
	results := handles.Tensors(resultIDs)
	for i, t := range results {
		results[i] = s.Alias(t)
	}
	return results
}

// AsGradient makes this a native.Callback.
func (c *callback) AsGradient() autograd.Callback {
	lenient := *c
	lenient.mustFill = false
	return &lenient
}

// pinned returns a slice's memory in a form that C may be given inside a struct.
func pinned[T any](pinner *runtime.Pinner, items []T) unsafe.Pointer {
	if len(items) == 0 {
		return nil
	}
	pinner.Pin(&items[0])
	return unsafe.Pointer(&items[0])
}

// callOut runs the user's C code, and raises its failure.
func callOut(role string, run func() C.mc_status) {
	// The message is the thread's own.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	status := run()
	if status == C.MC_OK {
		return
	}
	kind, message := fault.Kind(status), C.GoString(C.mc_last_error())
	if status < C.MC_ERROR_TYPE || status > C.MC_ERROR_DEVICE {
		kind = fault.Callback
	}
	if message == "" {
		fault.Raise(kind, "%s failed with status %d", role, status)
	}
	fault.Raise(kind, "%s failed: %s", role, message)
}

//export mc_callback_new
func mc_callback_new(call C.mc_callback, data unsafe.Pointer, destroy C.mc_destructor, nresults C.int32_t, result *C.mc_handle) (status C.mc_status) {
	defer report("mc_callback_new", &status)
	made := &callback{userData: newUserData(data, destroy), role: "the callback", function: call, results: int(nresults), mustFill: true}
	defer made.Release()
	required("call", (*[0]byte)(call))
	required("callback", result)
	if nresults < 0 || nresults > maxTensors {
		fault.Raise(fault.Value, "nresults must be 0 to %d, got %d", maxTensors, nresults)
	}
	made.Retain()
	*result = C.mc_handle(handles.Add(made))
	return C.MC_OK
}
