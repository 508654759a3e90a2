package tensor

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/kernel"
)

// Contiguous returns d if it is row-major, and otherwise a copy that is.
func (s *Stream) Contiguous(d Dense) Dense {
	if d.contiguous {
		return d
	}
	return s.Clone(d)
}

// Clone returns a row-major copy of d.
func (s *Stream) Clone(d Dense) Dense {
	out := s.New(d.dtype, d.shape)
	s.Copy(out, d)
	return out
}

var copyLoops = [...]kernel.Loop{1: copyLoop[uint8](), 2: copyLoop[uint16](), 4: copyLoop[uint32](), 8: copyLoop[uint64]()}

func copyLoop[T any]() kernel.Loop { return kernel.Unary(func(out, a []T) { copy(out, a) }) }

// Copy writes src, broadcast and cast, into dst. They must not overlap.
func (s *Stream) Copy(dst, src Dense) {
	loop := copyLoops[dst.dtype.Size()]
	if src.dtype != dst.dtype {
		loop = castLoops[dst.dtype][src.dtype]
	}
	s.Map(&Elementwise{Loop: loop, In: [3]DType{src.dtype}, Out: dst.dtype}, dst, src)
}

// stridedCopy moves n elements of the given size. Strides count elements.
func stridedCopy(size, n int, dst unsafe.Pointer, dstStride int, src unsafe.Pointer, srcStride int) {
	switch size {
	case 1:
		copyElements[uint8](n, dst, dstStride, src, srcStride)
	case 2:
		copyElements[uint16](n, dst, dstStride, src, srcStride)
	case 4:
		copyElements[uint32](n, dst, dstStride, src, srcStride)
	default:
		copyElements[uint64](n, dst, dstStride, src, srcStride)
	}
}

func copyElements[T uint8 | uint16 | uint32 | uint64](n int, dst unsafe.Pointer, dstStride int, src unsafe.Pointer, srcStride int) {
	size := int(unsafe.Sizeof(T(0)))
	switch {
	case dstStride == 1 && srcStride == 1:
		copy(kernel.Slice[T](dst, n), kernel.Slice[T](src, n))
	case dstStride == 1 && srcStride == 0 && n > 16:
		out := kernel.Slice[T](dst, n)
		for i := range out[:16] {
			out[i] = *(*T)(src)
		}
		for filled := 16; filled < n; filled *= 2 {
			copy(out[filled:], out[:filled])
		}
	default:
		for i := range n {
			*(*T)(unsafe.Add(dst, i*dstStride*size)) = *(*T)(unsafe.Add(src, i*srcStride*size))
		}
	}
}
