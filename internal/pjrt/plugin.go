// Package pjrt binds the part of the PJRT C API that meshcast uses, without cgo.
//
// Each function of the API takes one struct, which starts with its size and an extension pointer. The fields
// that are used here are all one word wide, or padded to one, so a call is a list of words in the header's order.
package pjrt

import (
	"fmt"
	"runtime"
	"strings"
	"unsafe"

	"github.com/meshcast/meshcast/internal/clib"
)

// function is a position in PJRT_Api's table, which only ever grows at its end.
type function int

const (
	errorDestroy             function = 0
	errorMessage             function = 1
	errorGetCode             function = 2
	pluginInitialize         function = 3
	pluginAttributes         function = 4
	eventDestroy             function = 5
	eventAwait               function = 8
	clientCreate             function = 10
	clientPlatformName       function = 12
	clientPlatformVersion    function = 14
	clientDevices            function = 15
	clientAddressableDevices function = 16
	clientCompile            function = 20
	bufferFromHost           function = 22
	descriptionID            function = 23
	descriptionProcess       function = 24
	descriptionKind          function = 26
	deviceGetDescription     function = 29
	deviceHardwareID         function = 31
	executableDestroy        function = 40
	executableSerialize      function = 49
	loadedDestroy            function = 50
	loadedGetExecutable      function = 51
	loadedExecute            function = 55
	executableDeserialize    function = 56
	bufferDestroy            function = 58
	bufferToDevice           function = 69
	bufferToHost             function = 70
	bufferReadyEvent         function = 72
	topologyCreate           function = 82
	topologyDestroy          function = 83
	compileForTopology       function = 89
	executableMemoryStats    function = 96
	functionCount                     = 97
)

// table is PJRT_Api.
type table struct {
	size uintptr
	// These are the table's extension, and the size and the extension of its version.
	_         [3]uintptr
	major, _  int32
	functions [functionCount]uintptr
}

// Plugin is a loaded library. It stays loaded for good.
type Plugin struct{ api *table }

// Load opens and initialises the plugin at a path.
func Load(path string) (*Plugin, error) {
	library, err := clib.Load(path, false)
	if err != nil {
		return nil, err
	}
	entry := clib.Symbol(library, "GetPjrtApi")
	if entry == 0 {
		return nil, fmt.Errorf("%s has no GetPjrtApi, so it is not a PJRT plugin", path)
	}
	api := at[table](clib.Call(entry))
	if api == nil || api.major != 0 || api.size < unsafe.Sizeof(*api) {
		return nil, fmt.Errorf("%s does not speak version 0 of the PJRT C API", path)
	}
	p := &Plugin{api}
	_, err = p.call(pluginInitialize)
	return p, err
}

// arguments is a struct of the API. A plugin accepts one that is longer than it knows, if the rest is zero.
type arguments struct {
	size, _ uintptr
	words   [30]uintptr
}

func newArguments(words ...uintptr) *arguments {
	args := &arguments{size: unsafe.Sizeof(arguments{})}
	copy(args.words[:], words)
	return args
}

// Error is a failure that a plugin reported.
type Error struct {
	Message string
	// OutOfMemory is set if the device had no room.
	OutOfMemory bool
}

func (e *Error) Error() string { return e.Message }

// call runs a function, and returns its struct's fields, among which are its results.
func (p *Plugin) call(f function, words ...uintptr) ([]uintptr, error) {
	fields, failure := p.invoke(f, words...)
	if failure == 0 {
		return fields, nil
	}
	defer p.invoke(errorDestroy, failure)
	const resourceExhausted = 8
	message, _ := p.invoke(errorMessage, failure)
	code, _ := p.invoke(errorGetCode, failure)
	e := &Error{Message: text(message[1], message[2])}
	// The CPU plugin loses the code of a failure that it finds after Execute has returned.
	e.OutOfMemory = int32(code[1]) == resourceExhausted || strings.Contains(e.Message, "Out of memory")
	return fields, e
}

func (p *Plugin) invoke(f function, words ...uintptr) (fields []uintptr, failure uintptr) {
	args := newArguments(words...)
	failure = clib.Call(p.api.functions[f], uintptr(unsafe.Pointer(args)))
	return args.words[:], failure
}

// await waits for an event, and destroys it.
func (p *Plugin) await(event uintptr) error {
	defer p.invoke(eventDestroy, event)
	_, err := p.call(eventAwait, event)
	return err
}

// HasAttribute reports whether the plugin describes itself with that key.
func (p *Plugin) HasAttribute(name string) bool {
	fields, err := p.call(pluginAttributes)
	if err != nil {
		return false
	}
	for _, attribute := range unsafe.Slice(at[namedValue](fields[0]), fields[1]) {
		if text(attribute.name, attribute.nameSize) == name {
			return true
		}
	}
	return false
}

// at turns an address in the plugin's memory into a pointer.
func at[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

func text(address, size uintptr) string { return string(unsafe.Slice(at[byte](address), size)) }

// lender keeps Go's memory in place while a plugin has its address.
type lender struct{ runtime.Pinner }

func lend[T any](l *lender, items []T) uintptr {
	if len(items) == 0 {
		return 0
	}
	return l.address(unsafe.Pointer(&items[0]))
}

func (l *lender) address(pointer unsafe.Pointer) uintptr {
	l.Pin(pointer)
	return uintptr(pointer)
}

// program returns a PJRT_Program for StableHLO text.
func (l *lender) program(module string) uintptr {
	const format = "mlir"
	return l.arguments(lend(l, []byte(module)), uintptr(len(module)), lend(l, []byte(format)), uintptr(len(format)))
}

func (l *lender) arguments(words ...uintptr) uintptr {
	return l.address(unsafe.Pointer(newArguments(words...)))
}
