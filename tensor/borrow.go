package tensor

import (
	"runtime"
	"sync"
	"unsafe"
)

// foreignLoan tells an owner, once, that its memory is no longer needed.
type foreignLoan struct {
	once     sync.Once
	giveBack func()
}

func (l *foreignLoan) end() { l.once.Do(l.giveBack) }

// Borrow wraps memory that someone else owns. Strides count elements, and nil
// means row-major. giveBack runs once, on any goroutine, when nothing holds the
// memory any more. Kernels never write to borrowed memory.
func (s *Stream) Borrow(data unsafe.Pointer, dtype DType, shape Shape, strides []int, giveBack func()) Dense {
	geometry := NewGeometry(dtype, shape)
	if strides != nil {
		geometry = stridedGeometry(dtype, shape, strides)
	}
	store := &storage{loan: &foreignLoan{giveBack: giveBack}}
	runtime.AddCleanup(store, (*foreignLoan).end, store.loan)
	s.own(store)
	return Dense{Geometry: geometry, base: data, store: store}
}
