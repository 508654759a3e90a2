// Package printing writes a tensor's values as text, for Go's fmt.
package printing

import (
	"fmt"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/tensor"
)

// A tensor with more than mostShown elements shows only some at each end of each axis.
const mostShown, shownAtEachEnd = 1000, 3

// Values formats each element that is shown. It never communicates, and returns "" if there are none to show.
func Values(t *autograd.Tensor, format string) string {
	v := t.Value()
	defer v.Release()
	atEachEnd := endsToShow(v.Spec.Shape)
	if atEachEnd == 0 || v.Device() == tensor.Meta || !v.IsAtHand() {
		return ""
	}
	// A scope's tensors are worth printing also after its context is done.
	s := t.Scope().Nest()
	s.Interrupt = nil
	c := s.Context("printing")
	defer c.Stream.Close()
	return formatBlock(c.ReadAtHand(v), 0, atEachEnd, format)
}

// endsToShow returns how many positions at each end of each axis stay within mostShown elements, which may be none.
func endsToShow(shape tensor.Shape) int {
	if slices.Contains(shape, 0) {
		return 0
	}
	for _, atEachEnd := range []int{mostShown, shownAtEachEnd, 1} {
		shown := 1
		for _, length := range shape {
			shown *= min(length, 2*atEachEnd)
		}
		if shown <= mostShown {
			return atEachEnd
		}
	}
	return 0
}

// formatBlock takes a view in which the axes before the given one have length 1.
func formatBlock(d tensor.Dense, axis, atEachEnd int, format string) string {
	if axis == len(d.Shape()) {
		return fmt.Sprintf(format, onlyElement(d))
	}
	var parts []string
	for i, length := 0, d.Shape()[axis]; i < length; i++ {
		if i == atEachEnd && length > 2*atEachEnd {
			parts = append(parts, "...")
			i = length - atEachEnd
		}
		parts = append(parts, formatBlock(d.Slice(axis, i, 1, 1), axis+1, atEachEnd, format))
	}
	return "[" + strings.Join(parts, " ") + "]"
}

func onlyElement(d tensor.Dense) any {
	switch dtype := d.DType(); {
	case dtype == tensor.Bool:
		return tensor.ToSlice[bool](d)[0]
	case dtype == tensor.Uint64:
		return tensor.ToSlice[uint64](d)[0]
	case dtype == tensor.Float64:
		return tensor.ToSlice[float64](d)[0]
	case dtype.IsFloat():
		return tensor.ToSlice[float32](d)[0]
	}
	return tensor.ToSlice[int64](d)[0]
}
