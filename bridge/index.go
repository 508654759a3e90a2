package bridge

import (
	"encoding/binary"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Entries returns the entries of an argument of KindIndex, which is one entry or a list of them.
func (a Arg) Entries() List {
	if entries, ok := a.Object.(List); ok {
		return entries
	}
	return List{a}
}

// IsBasicIndex reports whether an argument of KindIndex holds no bool, mask or array of positions.
func (a Arg) IsBasicIndex() bool {
	for _, entry := range a.Entries() {
		if t, ok := entry.Object.(Tensor); ok && (t.Spec().NDim() > 0 || t.Spec().DType == tensor.Bool) {
			return false
		} else if entry.Scalar.DType() == tensor.Bool {
			return false
		}
	}
	return true
}

// bindIndex makes an operand of each tensor and integer, so that x[i] has one plan for every i.
func (c *Call) bindIndex(p *Param, a *Arg) {
	entries := a.Entries()
	c.Key = binary.AppendUvarint(c.Key, uint64(len(entries)))
	for i, entry := range entries {
		t, isTensor := entry.Object.(Tensor)
		if !isTensor && !entry.IsInt() {
			c.Key = entry.AppendKey(c.Key)
			continue
		}
		c.Key = append(c.Key, 't')
		o := Operand{Name: p.Name, Tensor: t, Scalar: entry.Scalar}
		if len(entries) > 1 {
			o.Element = i + 1
		}
		c.Operands = append(c.Operands, o)
	}
}

// checkIndex raises NumPy's kinds of error for an entry that cannot be an index.
func checkIndex(a Arg) bool {
	for _, entry := range a.Entries() {
		bounds, isSlice := entry.Object.(Slice)
		for _, bound := range bounds {
			if !bound.IsNone() && !bound.IsInt() {
				fault.Raise(fault.Type, "a slice in index must hold integers or None, got %v", bound)
			}
		}
		if !isSlice && !entry.IsNone() && !entry.IsInt() && entry.Scalar.DType() != tensor.Bool &&
			!is[Tensor](entry) && !is[Ellipsis](entry) {
			fault.Raise(fault.Index,
				"index must hold 64-bit integers, slices, None, ..., bools, or tensors of integers or bools, got %v",
				entry)
		}
	}
	return true
}

func isIntPairs(a Arg) bool {
	isInts := func(a Arg) bool { return listOf(a, Arg.IsInt) }
	return a.IsInt() || isInts(a) || listOf(a, isInts)
}
