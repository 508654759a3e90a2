package tensor

import (
	"testing"
	"unsafe"

	"github.com/stretchr/testify/require"
)

func TestARetainedTensorOutlivesItsStream(t *testing.T) {
	var s Stream
	defer s.Close()
	shape := Shape{5000}
	kept := s.Full(Float32, shape, IntScalar(1))
	kept.Retain()
	require.True(t, kept.HeldOnlyBy(2))
	s.Close()
	s.Full(Float32, shape, IntScalar(2))
	requireElements(t, kept, shape, func([]int) float64 { return 1 })
	kept.Release()
	require.Equal(t, kept.Pointer(), s.New(Float32, shape).Pointer())
}

func TestBorrowedMemoryIsGivenBackByItsLastHolder(t *testing.T) {
	var first, second Stream
	data, returns := []int16{1, 2, 3, 4}, 0
	d := first.Borrow(unsafe.Pointer(&data[1]), Int16, Shape{2, 2}, []int{-1, 2}, func() { returns++ })
	require.True(t, d.IsBorrowed())
	require.False(t, d.HeldOnlyBy(1))
	second.Hold(d)
	first.Close()
	require.Zero(t, returns)
	require.Equal(t, []int16{2, 4, 1, 3}, ToSlice[int16](d))
	second.Close()
	require.Equal(t, 1, returns)
}
