package ops

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// span is count positions along an axis, from start, step apart.
type span struct{ start, count, step int }

func wholeSpan(n int) span { return span{0, n, 1} }

// resolveSlice clamps a slice to an axis of length n, as Python does.
func resolveSlice(s bridge.Slice, n int) span {
	step := 1
	if !s[2].IsNone() {
		step = max(min(s[2].Scalar.Int(), tensor.MaxElements), -tensor.MaxElements)
	}
	if step == 0 {
		fault.Raise(fault.Value, "the step of a slice must not be zero")
	}
	ends, low, high := [2]int{0, n}, 0, n
	if step < 0 {
		ends, low, high = [2]int{n - 1, -1}, -1, n-1
	}
	for i := range ends {
		if bound := s[i].Scalar.Int(); bound < 0 {
			ends[i] = max(bound+n, low)
		} else if !s[i].IsNone() {
			ends[i] = min(bound, high)
		}
	}
	switch count := stepsBefore(ends[1]-ends[0], step); count {
	case 0:
		return span{0, 0, 1}
	case 1:
		return span{ends[0], 1, 1}
	default:
		return span{ends[0], count, step}
	}
}

// stepsBefore counts the steps, from 0, that fall short of a distance.
func stepsBefore(distance, step int) int {
	if step < 0 {
		distance, step = -distance, -step
	}
	return (max(distance, 0) + step - 1) / step
}

// slice returns the index entry that selects the span.
func (s span) slice() bridge.Slice {
	entry := bridge.Slice{bridge.Pack(s.start), {}, bridge.Pack(s.step)}
	if stop := s.start + s.count*s.step; stop >= 0 {
		entry[1] = bridge.Pack(stop)
	}
	return entry
}

// within returns the part of the span in a chunk of an axis, counted from the
// chunk's corner, and how many of the span's positions come before that part.
func (s span) within(corner, length int) (part span, skipped int) {
	near, far := corner, corner+length
	if s.step < 0 {
		near, far = far-1, near-1
	}
	skipped = min(stepsBefore(near-s.start, s.step), s.count)
	if count := min(stepsBefore(far-s.start, s.step), s.count) - skipped; count > 0 {
		return span{s.start + skipped*s.step - corner, count, s.step}, skipped
	}
	return span{0, 0, 1}, skipped
}

// of returns a view of the span of d's axis.
func (s span) of(d tensor.Dense, axis int) tensor.Dense {
	if s == wholeSpan(d.Shape()[axis]) {
		return d
	}
	return d.Slice(axis, s.start, s.count, s.step)
}

// along returns an index that applies one entry to an axis.
func along(axis int, entry any) []any {
	index := make([]any, axis, axis+1)
	for i := range index {
		index[i] = bridge.Slice{}
	}
	return append(index, entry)
}

// checkedIndex checks an index into an axis of length n, and counts it from the start.
func checkedIndex(index, axis, n int) int {
	if index < -n || index >= n {
		panic(badIndex(index, axis, n))
	}
	if index < 0 {
		return index + n
	}
	return index
}

type termKind int

const (
	sliceTerm termKind = iota
	newAxisTerm
	// ellipsisTerm comes before the slices that it stands for, and separates arrays even if there are none.
	ellipsisTerm
	integerTerm
	arrayTerm
	maskTerm
	boolTerm
)

// term is one entry of an index, matched with the axes of x.
type term struct {
	kind termKind
	// axis is the first axis of x that the term applies to.
	axis int
	// operand is set for an integer, an array or a mask.
	operand int
	// span is set for a slice. That of a bool or a new axis covers an axis of length 1 that x lacks.
	span
}

// parseIndex matches the index attribute with all the axes of operand 0. Its operands start at the given one.
func parseIndex(d *def, operand int) (terms []term, basic bool) {
	x, entries := d.In(0), d.Attr("index").Entries()
	given, widths, used, ellipses := make([]term, len(entries)), make([]int, len(entries)), 0, 0
	for i, entry := range entries {
		given[i], widths[i] = termOf(d, entry, operand)
		used += widths[i]
		if given[i].operand > 0 {
			operand++
		} else if given[i].kind == ellipsisTerm {
			ellipses++
		}
	}
	if ellipses > 1 {
		fault.Raise(fault.Index, "index may have one ellipsis, got %d", ellipses)
	}
	if used > x.NDim() {
		fault.Raise(fault.Index, "index names %d axes, but x has shape %v", used, x.Shape)
	}
	if ellipses == 0 {
		given = append(given, term{kind: ellipsisTerm})
		widths = append(widths, 0)
	}
	axis, basic := 0, true
	for i, t := range given {
		t.axis, axis = axis, axis+widths[i]
		if t.kind == sliceTerm {
			t.span = resolveSlice(entries[i].Object.(bridge.Slice), x.Shape[t.axis])
		}
		covered := x.Shape[t.axis:axis]
		if t.kind == maskTerm && !slices.EqualFunc(d.In(t.operand).Shape, covered, masks) {
			fault.Raise(fault.Index, "%s is a mask of shape %v, but the axes of x from %d have shape %v",
				d.Label(t.operand), d.In(t.operand).Shape, t.axis, covered)
		}
		terms = append(terms, t)
		basic = basic && t.kind <= integerTerm
		for ; t.kind == ellipsisTerm && axis < t.axis+x.NDim()-used; axis++ {
			terms = append(terms, term{kind: sliceTerm, axis: axis, span: wholeSpan(x.Shape[axis])})
		}
	}
	return terms, basic
}

// masks reports whether a mask's axis fits an axis of x. As in the array API standard, an empty one fits any.
func masks(length, covered int) bool { return length == covered || length == 0 }

// termOf returns an entry's term, and how many axes of x it names.
func termOf(d *def, entry bridge.Arg, operand int) (t term, width int) {
	switch entry.Object.(type) {
	case bridge.Slice:
		return term{kind: sliceTerm}, 1
	case bridge.Ellipsis:
		return term{kind: ellipsisTerm}, 0
	case bridge.Tensor:
		in := d.In(operand)
		if in.DType == tensor.Bool {
			return term{kind: maskTerm, operand: operand}, in.NDim()
		}
		if !in.DType.IsInteger() {
			fault.Raise(fault.Index, "%s must have an integer or bool dtype, got %v; cast it with astype",
				d.Label(operand), in.DType)
		}
		return term{kind: arrayTerm, operand: operand}, 1
	}
	switch {
	case entry.IsNone():
		return term{kind: newAxisTerm, span: wholeSpan(1)}, 0
	case entry.IsInt():
		return term{kind: integerTerm, operand: operand}, 1
	default:
		return term{kind: boolTerm, span: wholeSpan(entry.Scalar.Int())}, 0
	}
}

// savedIndex returns a function with which a gradient formula rebuilds the index attribute.
func savedIndex(d *def, first int) func(c *call) []any {
	entries := d.Attr("index").Entries()
	fixed, operands := make([]any, len(entries)), []int{}
	for i, entry := range entries {
		if _, isTensor := entry.Object.(bridge.Tensor); isTensor || entry.IsInt() {
			operands = append(operands, i)
		} else {
			fixed[i] = entry
		}
	}
	return func(c *call) []any {
		index := append([]any{}, fixed...)
		for n, i := range operands {
			index[i] = c.In(first + n)
		}
		return index
	}
}

func badIndex(index any, axis, n int) *fault.Error {
	return fault.New(fault.Index, "index %d is out of range for axis %d with size %d", index, axis, n)
}
