package ops

import (
	"iter"

	"github.com/meshcast/meshcast/tensor"
)

// A loop that cannot be cut into tasks looks for an interrupt after this many elements.
const pollElements = 1 << 16

// interruptibly ranges over a row, for such a loop.
func interruptibly[T any](s *tensor.Stream, row []T) iter.Seq2[int, T] {
	return func(yield func(int, T) bool) {
		for i, element := range row {
			if i&(pollElements-1) == pollElements-1 {
				s.CheckInterrupt()
			}
			if !yield(i, element) {
				return
			}
		}
	}
}
