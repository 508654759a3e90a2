//go:build cpython

// Package cpython is the meshcast._c module. It stands in front of the same Go
// entry points as gopy's module, for op calls, buffers and callbacks: gopy's
// classes cost eight times as much a call, and its callbacks cannot carry an exception.
//
// It needs the cpython build tag, and Python's headers in CGO_CFLAGS.
package cpython

// #cgo CFLAGS: -std=gnu11 -I${SRCDIR}/../../include -DMC_IMPLEMENTATION
// #cgo linux LDFLAGS: -Wl,--unresolved-symbols=ignore-in-object-files
// #cgo darwin LDFLAGS: -Wl,-undefined,dynamic_lookup
// #include <stdlib.h>
// #include "exchange.h"
import "C"

import (
	"sync"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/capi"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

// report is deferred by every function that C calls, and turns a panic into its status.
func report(status *C.mc_status) {
	if r := recover(); r != nil {
		*status = C.mc_status(capi.Fail(r))
	}
}

//export mcpy_release
func mcpy_release(ids *C.mc_handle, count C.int32_t) {
	for _, id := range unsafe.Slice(ids, count) {
		// A destructor has nobody to tell that someone released its handle behind its back.
		_ = fault.Try(func() { handles.Release(handles.ID(id)) })
	}
}

// opIDs holds one id for each op that Python has asked for, for good.
var opIDs sync.Map

//export mcpy_find_op
func mcpy_find_op(name *C.char, result *C.mc_handle) (status C.mc_status) {
	defer report(&status)
	op := handles.Op(C.GoString(name))
	id, known := opIDs.Load(op)
	if !known {
		id = handles.Add(op)
		opIDs.Store(op, id)
	}
	*result = C.mc_handle(id.(handles.ID))
	return C.MC_OK
}

//export mcpy_apply
func mcpy_apply(call *C.mcpy_call) (status C.mc_status) {
	defer report(&status)
	var vacancy handles.Vacancy
	defer vacancy.Close()
	for _, id := range unsafe.Slice(call.releases, call.nreleases) {
		vacancy.Release(handles.ID(id))
	}
	scope, op := handles.Scope(handles.ID(call.scope)), handles.Get[*autograd.Op](handles.ID(call.op), "an op")
	if memoryIsShort.Load() {
		requireRoomForSmallObjects(op.Name)
	}
	var argsRoom [4]bridge.Arg
	args := handles.Unpack(argsRoom[:0], unsafe.Pointer(call.args), int(call.nargs))
	if call.in_place != 0 {
		write(call, scope, op, args)
		return C.MC_OK
	}
	var resultsRoom [1]*autograd.Tensor
	results := scope.Apply(resultsRoom[:0], op, args)
	if op.View {
		autograd.MarkViews(op, args, results)
	}
	if call.count = C.int32_t(len(results)); len(results) == 1 {
		if op.View || !results[0].IsSmall() {
			call.is_large = 1
		}
		call.result = C.mc_handle(vacancy.Add(results[0]))
		return C.MC_OK
	}
	call.results = (*C.mc_handle)(C.malloc(C.size_t(len(results)) * C.sizeof_mc_handle))
	copy(unsafe.Slice((*handles.ID)(call.results), len(results)), handles.AddTensors(results))
	return C.MC_OK
}

// write runs an op in place, under the rule for views.
func write(call *C.mcpy_call, scope *autograd.Scope, op *autograd.Op, args []bridge.Arg) {
	if op.View {
		// It changes no element, so the base misses nothing.
		scope.ApplyInPlace(op, args)
		return
	}
	if call.in_place != C.MCPY_AUGMENTED && len(args) > 0 {
		autograd.RefuseWriteToView(op, args)
	}
	scope.ApplyInPlace(op, args)
	if args[0].Object.(*autograd.Tensor).NoteAugmented() {
		call.is_changed_view = 1
	}
}

//export mcpy_has_unread_write
func mcpy_has_unread_write(view C.mc_handle, unread *C.int32_t) (status C.mc_status) {
	defer report(&status)
	if handles.Tensor(handles.ID(view)).HasUnreadWrite() {
		*unread = 1
	}
	return C.MC_OK
}
