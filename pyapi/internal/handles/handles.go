// Package handles gives Go objects ids that C and Python can hold. A stale or
// made-up id, or one of the wrong kind, raises an error.
package handles

import (
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
)

// ID is a slot's index in its low half and the slot's generation in its high half. Zero is no object.
type ID = int64

type slot struct {
	object     any
	generation int32
}

var table struct {
	sync.Mutex
	slots []slot
	free  []uint32
}

// Add returns a new id, which takes over the caller's hold on the object.
func Add(object any) ID {
	table.Lock()
	var index uint32
	if last := len(table.free) - 1; last >= 0 {
		index, table.free = table.free[last], table.free[:last]
	} else {
		index, table.slots = uint32(len(table.slots)), append(table.slots, slot{})
	}
	s := &table.slots[index]
	s.object, s.generation = object, max(s.generation+1, 1)
	id := ID(s.generation)<<32 | ID(index)
	table.Unlock()
	return id
}

// AddTensor is Add that gives 0 for nil.
func AddTensor(t *autograd.Tensor) ID {
	if t == nil {
		return 0
	}
	return Add(t)
}

// AddTensors returns an id for each tensor.
func AddTensors(tensors []*autograd.Tensor) []ID {
	ids := make([]ID, len(tensors))
	for i, t := range tensors {
		ids[i] = AddTensor(t)
	}
	return ids
}

func find(id ID, remove bool) (object any) {
	table.Lock()
	if index := uint32(id); int(index) < len(table.slots) && ID(table.slots[index].generation) == id>>32 {
		if object = table.slots[index].object; remove && object != nil {
			table.slots[index].object, table.free = nil, append(table.free, index)
		}
	}
	table.Unlock()
	if object == nil {
		fault.Raise(fault.Handle, "handle %#x was released, or never made", id)
	}
	return object
}

// Get returns the object with the id, which must be a T. what names a T for the error.
func Get[T any](id ID, what string) T {
	object, ok := find(id, false).(T)
	if !ok {
		fault.Raise(fault.Handle, "handle %#x is not %s", id, what)
	}
	return object
}

// Release ends an id, and its hold on the object.
func Release(id ID) {
	if held, ok := find(id, true).(interface{ Release() }); ok {
		held.Release()
	}
}

// Count returns the number of live ids.
func Count() int {
	table.Lock()
	defer table.Unlock()
	return len(table.slots) - len(table.free)
}

// Tensor returns the tensor with the id.
func Tensor(id ID) *autograd.Tensor { return Get[*autograd.Tensor](id, "a tensor") }

// OptionalTensor is Tensor that gives nil for 0.
func OptionalTensor(id ID) *autograd.Tensor {
	if id == 0 {
		return nil
	}
	return Tensor(id)
}

// Tensors returns OptionalTensor of each id. It keeps a nil slice nil.
func Tensors(ids []ID) (tensors []*autograd.Tensor) {
	for _, id := range ids {
		tensors = append(tensors, OptionalTensor(id))
	}
	return tensors
}

// Callback returns the callback with the id, or nil for 0.
func Callback(id ID) autograd.Callback {
	if id == 0 {
		return nil
	}
	return Get[autograd.Callback](id, "a callback")
}

// RootScope is the scope with id 0. A host language replaces it while it initialises.
var RootScope = autograd.Default

// Scope returns the scope with the id.
func Scope(id ID) *autograd.Scope {
	if id == 0 {
		return RootScope
	}
	return Get[*autograd.Scope](id, "a scope")
}
