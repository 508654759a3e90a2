package meshcast

import (
	"iter"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op/ref"
	_ "github.com/meshcast/meshcast/ops" // Registers the built-in ops.
)

// Index is one entry of an index, with NumPy's meaning: an integer, a [Span], [NewAxis],
// [Ellipsis], a bool, a []int, a []bool, or a *Tensor of integers or bools.
type Index = any

// Span is a slice of an axis, as start:stop:step is in Python. Negative positions count from the end.
type Span struct{ bounds bridge.Slice }

// All selects a whole axis.
func All() Span { return Span{} }

// Range selects from start up to stop.
func Range(start, stop int) Span { return Span{bridge.Slice{bridge.Pack(start), bridge.Pack(stop)}} }

// From selects from start to the end.
func From(start int) Span { return Span{bridge.Slice{bridge.Pack(start)}} }

// To selects from the beginning up to stop.
func To(stop int) Span { return Span{bridge.Slice{1: bridge.Pack(stop)}} }

// Step returns s with a step. A negative one goes backwards.
func (s Span) Step(step int) Span {
	s.bounds[2] = bridge.Pack(step)
	return s
}

// Marker is an entry of an index that selects nothing.
type Marker int8

const (
	// NewAxis adds an axis of length 1.
	NewAxis Marker = iota
	// Ellipsis stands for all the axes that the other entries leave out.
	Ellipsis
)

func packIndex(index []Index) bridge.List {
	entries := make(bridge.List, len(index))
	for i, entry := range index {
		switch e := entry.(type) {
		case Span:
			entries[i].Object = e.bounds
		case Marker:
			if e == Ellipsis {
				entries[i].Object = bridge.Ellipsis{}
			}
		case []int:
			positions := make([]int64, len(e))
			for j, position := range e {
				positions[j] = int64(position)
			}
			entries[i] = pack(FromSlice(positions))
		case []bool:
			entries[i] = pack(FromSlice(e))
		case *Tensor:
			entries[i].Object = e.inner()
		default:
			entries[i] = pack(entry)
		}
	}
	return entries
}

// At returns t[index...].
func (t *Tensor) At(index ...Index) *Tensor {
	part := apply(ref.GetItem, nil, t, packIndex(index))
	t.inner().NoteSlice(part.inner())
	return part
}

// Set is t[index...] = value. Of several writes to one element, the last wins. Like
// every write, it changes no other tensor, keeps t's layout, and returns t.
func (t *Tensor) Set(value Operand, index ...Index) *Tensor {
	op := ref.SetItem
	args := bind(op, nil, t, value, packIndex(index))
	autograd.ScopeOf(args).ApplyInPlace(op, args)
	return t
}

// Rows iterates over the slices of t along its first axis.
func (t *Tensor) Rows() iter.Seq2[int, *Tensor] {
	if t.NDim() == 0 {
		panic(&Error{Kind: fault.Type, Op: "Rows", Message: "a 0-d tensor has no rows"})
	}
	return func(yield func(int, *Tensor) bool) {
		for i := range t.Shape()[0] {
			if !yield(i, t.At(i)) {
				return
			}
		}
	}
}

// Split cuts t along an axis into a number of equal parts. Options: [WithAxis].
func (t *Tensor) Split(parts int, options ...Option) []*Tensor {
	return applyAll(ref.Split, options, t, parts)
}
