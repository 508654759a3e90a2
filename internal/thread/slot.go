package thread

import (
	"runtime"
	"sync"
	"sync/atomic"
)

// Slot has a value for each thread that has set one, which those that act for it share. The zero Slot is empty.
type Slot struct {
	count  atomic.Int32
	values sync.Map
}

// InUse reports whether any thread has a value. It is cheap enough for every op to ask before Get.
func (s *Slot) InUse() bool { return s.count.Load() > 0 }

// Get returns this thread's value, or nil.
func (s *Slot) Get() any {
	value, _ := s.values.Load(Owner())
	return value
}

// Set keeps this goroutine on its thread, and gives that a value, until it calls restore. Calls may nest.
func (s *Slot) Set(value any) (restore func()) {
	runtime.LockOSThread()
	owner := Owner()
	outer, isNested := s.values.Swap(owner, value)
	s.count.Add(1)
	return func() {
		s.count.Add(-1)
		if isNested {
			s.values.Store(owner, outer)
		} else {
			s.values.Delete(owner)
		}
		runtime.UnlockOSThread()
	}
}
