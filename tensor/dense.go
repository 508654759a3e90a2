package tensor

import (
	"sync/atomic"
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/pool"
)

// Dense describes strided memory on this process. The zero Dense is no tensor.
type Dense struct {
	*Geometry
	base   unsafe.Pointer
	offset int
	// store is nil for small tensors, which the collector alone manages. For a
	// deferred result base is nil, and store finds the memory.
	store *storage
}

// storage counts the holders of a pooled or borrowed buffer.
type storage struct {
	holders atomic.Int32
	block   *pool.Block
	loan    *foreignLoan
	remote  *remote
	bytes   int
	// work is set until the contents are computed, and readers counts the holders that are queued work.
	work    atomic.Pointer[work]
	readers atomic.Int32
}

func (s *storage) retainIfHeld() bool {
	for holders := s.holders.Load(); holders > 0; holders = s.holders.Load() {
		if s.holders.CompareAndSwap(holders, holders+1) {
			return true
		}
	}
	return false
}

func (s *storage) release() {
	switch left := s.holders.Add(-1); {
	case left < 0:
		panic("tensor: storage released more often than retained")
	case left > 0:
	case s.work.Load() != nil:
		queue.Lock()
		defer queue.Unlock()
		queue.drop(s.work.Load())
	default:
		s.free()
	}
}

func (s *storage) free() {
	if s.block != nil {
		pool.Put(s.block)
	} else if s.loan != nil {
		s.loan.end()
	} else if s.remote != nil {
		s.remote.free()
	}
}

func (s *storage) computed() unsafe.Pointer {
	if s.remote != nil {
		panic("tensor: the host read the memory of a device")
	}
	if s.work.Load() != nil {
		(&Stream{}).Force(Dense{store: s})
	}
	return s.block.Pointer()
}

// Valid reports whether d is a tensor.
func (d Dense) Valid() bool { return d.Geometry != nil }

// Retain keeps d's memory out of the pool until Release.
func (d Dense) Retain() {
	if d.store != nil {
		d.store.holders.Add(1)
	}
}

// Release undoes one Retain.
func (d Dense) Release() {
	if d.store != nil {
		d.store.release()
	}
}

// IsBorrowed reports whether someone else owns d's memory, and may write to it.
func (d Dense) IsBorrowed() bool {
	return d.store != nil && (d.store.loan != nil || d.store.remote != nil && d.store.remote.borrowed)
}

// HeldOnlyBy reports whether d is a pooled, contiguous buffer with just that
// many holders. If they all agree, it may be written in place.
func (d Dense) HeldOnlyBy(holders int) bool {
	if d.store == nil || d.store.loan != nil || d.store.remote != nil || !d.contiguous {
		return false
	}
	if readers := d.store.readers.Load(); readers > 0 && int(d.store.holders.Load()-readers) == holders {
		queue.finishReaders(d.store)
	}
	return int(d.store.holders.Load()) == holders
}

// Pointer returns the address of the first element, which it computes if that was deferred.
func (d Dense) Pointer() unsafe.Pointer {
	if d.base == nil && d.store != nil && d.store.loan == nil {
		d.base = d.store.computed()
	}
	if d.size == 0 {
		return d.base
	}
	return unsafe.Add(d.base, d.offset*d.dtype.Size())
}

// Data returns the elements of d, which must be contiguous and hold elements of T's size.
func Data[T any](d Dense) []T {
	var zero T
	if !d.contiguous || int(unsafe.Sizeof(zero)) != d.dtype.Size() {
		panic("tensor: Data needs a contiguous tensor of a matching type")
	}
	return kernel.Slice[T](d.Pointer(), d.size)
}

// FromSlice copies row-major data, which must fill the shape, into a new tensor.
func FromSlice[T Element](s *Stream, data []T, shape Shape) Dense {
	d := s.New(DTypeOf[T](), shape)
	copy(Data[T](d), data)
	return d
}

// ToSlice returns a row-major copy of d's elements, converted to T.
func ToSlice[T Element](d Dense) []T {
	var s Stream
	defer s.Close()
	flat := Data[T](s.Contiguous(s.Cast(d, DTypeOf[T]())))
	return append(make([]T, 0, len(flat)), flat...)
}
