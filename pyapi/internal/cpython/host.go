//go:build cpython

package cpython

// #include <stdlib.h>
// #include "exchange.h"
import "C"

import (
	"runtime"
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func init() {
	handles.RootScope = autograd.Default.Nest()
	handles.RootScope.Host = python{}
	handles.MainScope = handles.RootScope.Nest()
	// A signal handler can set only a word of C's.
	handles.MainScope.Interrupt = (*atomic.Bool)(unsafe.Pointer(&C.mcpy_interrupted))
	paceCollector()
}

// mcpy_unless_default trades a scope that has the root's settings for 0, so that a thread holds nothing between blocks.
//
//export mcpy_unless_default
func mcpy_unless_default(scope C.mc_handle) C.mc_handle {
	s, root := handles.Scope(handles.ID(scope)), handles.RootScope
	isChanged := s.NoGrad != root.NoGrad || s.Policy != root.Policy || s.NoFusion != root.NoFusion || s.Device != root.Device
	if isChanged || s.Autocast != 0 || s.Traces != nil || s.Creation != nil || s.Recorder != nil {
		return scope
	}
	handles.Release(handles.ID(scope))
	return 0
}

// python is the interpreter, as the casting layer sees it.
type python struct{}

// check passes on an exception, which the C side keeps until the call returns.
func check(raised C.int32_t) {
	if raised != 0 {
		fault.Raise(fault.Callback, "Python raised an exception")
	}
}

func (python) Site() bridge.Site {
	var file [1024]C.char
	var line C.int32_t
	check(C.mcpy_site(&file[0], C.int32_t(len(file)), &line))
	return bridge.Site{File: C.GoString(&file[0]), Line: int(line)}
}

func (python) Warn(message string) {
	text := C.CString(message)
	defer C.free(unsafe.Pointer(text))
	check(C.mcpy_warn(text))
}

func (python) Block() { check(C.mcpy_let_others_run()) }

func dropLater(object C.uintptr_t) { C.mcpy_drop_later(object) }

// callback holds one reference to a Python function, which takes a tuple of tensors and returns a sequence of them.
type callback struct {
	function C.uintptr_t
	holders  atomic.Int32
	// forgotten drops the reference if a holder never releases the callback.
	forgotten runtime.Cleanup
}

//export mcpy_callback
func mcpy_callback(function C.uintptr_t) C.mc_handle {
	c := &callback{function: function}
	c.holders.Store(1)
	liveCallbacks.Add(1)
	newCallbacks.Add(1)
	c.forgotten = runtime.AddCleanup(c, dropCallback, function)
	return C.mc_handle(handles.Add(c))
}

func dropCallback(function C.uintptr_t) {
	liveCallbacks.Add(-1)
	dropLater(function)
}

func (c *callback) Retain() { c.holders.Add(1) }

func (c *callback) Release() {
	if c.holders.Add(-1) == 0 {
		c.forgotten.Stop()
		dropCallback(c.function)
		runtime.KeepAlive(c)
	}
}

func (c *callback) Call(s *autograd.Scope, args []*autograd.Tensor) []*autograd.Tensor {
	var results *C.mc_handle
	var count C.int32_t
	var keeper C.uintptr_t
	ids := handles.AddTensors(args)
	check(C.mcpy_invoke(c.function, C.mc_handle(handles.Add(s)), (*C.mc_handle)(unsafe.SliceData(ids)), C.int32_t(len(ids)), &results, &count, &keeper))
	runtime.KeepAlive(c)
	defer dropLater(keeper)
	defer C.free(unsafe.Pointer(results))
	tensors := handles.Tensors(unsafe.Slice((*handles.ID)(results), count))
	for i, t := range tensors {
		tensors[i] = s.Alias(t)
	}
	return tensors
}
