package tensor

import (
	"encoding/binary"
	"slices"

	"github.com/meshcast/meshcast/internal/device"
	"github.com/meshcast/meshcast/internal/kernel"
)

// A shard on a device is a view of an array, or is empty, or repeats one element that the host has.
// Its outline is all of that but the array.

// Outline returns d without its array.
func (machinery) Outline(d Dense) Dense {
	d.store = nil
	return d
}

// AppendOutline adds an outline's strides, and its element or its place in its array, to a key.
// It returns nil if d has none.
func (machinery) AppendOutline(key []byte, d Dense) []byte {
	appendAll := func(numbers []int) {
		key = append(key, byte(len(numbers)))
		for _, n := range numbers {
			key = binary.AppendVarint(key, int64(n))
		}
	}
	appendAll(d.strides)
	switch {
	case d.IsBorrowed():
		return nil
	case d.isRemote():
		appendAll(d.store.remote.Shape)
		return binary.AppendVarint(append(key, 'a', byte(d.store.remote.DType)), int64(d.offset))
	case d.size == 0:
		return append(key, '0')
	case d.store != nil || d.size > 1 && slices.ContainsFunc(d.strides, func(stride int) bool { return stride != 0 }):
		return nil
	default:
		return append(append(key, 'e'), kernel.Slice[byte](d.Pointer(), d.dtype.Size())...)
	}
}

// Adopt returns all of an array, which the stream then owns.
func (machinery) Adopt(s *Stream, array *device.Array) Dense {
	return s.adopt(NewGeometry(DType(array.DType), array.Shape), array)
}

// Filled returns an outline as a view of a result of Adopt.
func (machinery) Filled(outline, whole Dense) Dense {
	outline.store = whole.store
	return outline
}
