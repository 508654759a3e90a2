// Package handles gives Go objects ids that C and Python can hold. A stale or
// made-up id, or one of the wrong kind, raises an error.
package handles

import (
	"math"
	"math/rand/v2"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
)

// ID is a slot's index in its low half and the slot's generation in its high half. Zero is no object.
type ID = int64

// A slot's generation is odd while it holds an object. Readers take no lock:
// they check the generation after reading, and slots never move.
type slot struct {
	object     any
	generation atomic.Int32
}

const pageSlots = 1 << 14

var table struct {
	pages [1 << 14]atomic.Pointer[[pageSlots]slot]
	// The lock guards the rest. A slot is written only by whoever has it as a Vacancy.
	sync.Mutex
	used uint32
	free []uint32
}

func slotAt(index uint32) *slot {
	if page := index / pageSlots; int(page) < len(table.pages) && table.pages[page].Load() != nil {
		return &table.pages[page].Load()[index%pageSlots]
	}
	return nil
}

func after(generation int32) int32 { return (generation + 1) & math.MaxInt32 }

// Vacancy holds at most one empty slot, so that a call which releases one id and makes another takes no lock.
// The zero Vacancy holds none. Its user must Close it.
type Vacancy struct {
	slot  *slot
	index uint32
}

// Add returns a new id, which takes over the caller's hold on the object.
func Add(object any) ID { return new(Vacancy).Add(object) }

// Add is the function Add, in the vacant slot if there is one.
func (v *Vacancy) Add(object any) ID {
	if v.slot == nil {
		v.takeFree()
	}
	generation := after(v.slot.generation.Load())
	v.slot.object = object
	v.slot.generation.Store(generation)
	v.slot = nil
	return ID(generation)<<32 | ID(v.index)
}

// Close gives the vacant slot back.
func (v *Vacancy) Close() {
	if v.slot != nil {
		table.Lock()
		v.slot, table.free = nil, append(table.free, v.index)
		table.Unlock()
	}
}

func (v *Vacancy) takeFree() {
	table.Lock()
	if len(table.free) == 0 && !grow() {
		table.Unlock()
		fault.Raise(fault.Memory, "more than %d objects are alive", len(table.pages)*pageSlots)
	}
	v.index = table.free[len(table.free)-1]
	v.slot, table.free = slotAt(v.index), table.free[:len(table.free)-1]
	table.Unlock()
}

func grow() bool {
	if page := int(table.used / pageSlots); page == len(table.pages) {
		return false
	} else if table.used%pageSlots == 0 {
		table.pages[page].Store(new([pageSlots]slot))
	}
	// Starting anywhere keeps another runtime's ids from passing for ours.
	slotAt(table.used).generation.Store(rand.Int32() &^ 1)
	table.free = append(table.free, table.used)
	table.used++
	return true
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

func (s *slot) read(generation int32) (object any, isThere bool) {
	if s == nil || generation&1 == 0 || s.generation.Load() != generation {
		return nil, false
	}
	object = s.object
	return object, s.generation.Load() == generation
}

func find(id ID) any {
	if object, isThere := slotAt(uint32(id)).read(int32(id >> 32)); isThere {
		return object
	}
	panic(stale(id))
}

func stale(id ID) error { return fault.New(fault.Handle, "handle %#x was released, or never made", id) }

func (v *Vacancy) remove(id ID) any {
	v.Close()
	s, generation := slotAt(uint32(id)), int32(id>>32)
	if s == nil || generation&1 == 0 || !s.generation.CompareAndSwap(generation, after(generation)) {
		panic(stale(id))
	}
	object := s.object
	s.object, v.slot, v.index = nil, s, uint32(id)
	return object
}

// Get returns the object with the id, which must be a T. what names a T for the error.
func Get[T any](id ID, what string) T {
	object, ok := find(id).(T)
	if !ok {
		fault.Raise(fault.Handle, "handle %#x is not %s", id, what)
	}
	return object
}

// Release ends an id, and its hold on the object.
func Release(id ID) {
	var v Vacancy
	defer v.Close()
	v.Release(id)
}

// Release is the function Release, but keeps the id's slot.
func (v *Vacancy) Release(id ID) {
	switch held := v.remove(id).(type) {
	case *autograd.Tensor:
		held.Release()
	case interface{ Release() }:
		held.Release()
	}
}

// Count returns the number of live ids.
func Count() int {
	table.Lock()
	defer table.Unlock()
	return int(table.used) - len(table.free)
}

// TensorsBySlot returns the tensor of each live id, at the index in the id's low half, and nil elsewhere.
func TensorsBySlot() []*autograd.Tensor {
	table.Lock()
	defer table.Unlock()
	tensors := make([]*autograd.Tensor, table.used)
	for index := range table.used {
		s := slotAt(index)
		if object, isThere := s.read(s.generation.Load()); isThere {
			tensors[index], _ = object.(*autograd.Tensor)
		}
	}
	return tensors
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

// RootScope is the scope with id 0. A host language replaces it while it initialises.
var RootScope = autograd.Default

// MainScope is RootScope for a host's main thread, the only one that a signal interrupts.
var MainScope *autograd.Scope

// MainScopeID has an even generation, so no other object gets it.
const MainScopeID ID = 2 << 32

// Scope returns the scope with the id.
func Scope(id ID) *autograd.Scope {
	if id == 0 {
		return RootScope
	}
	if id == MainScopeID && MainScope != nil {
		return MainScope
	}
	return Get[*autograd.Scope](id, "a scope")
}
