package pipeline

import (
	"encoding/binary"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// An op keeps rows apart if it can run with them sharded and move nothing. So its sharding rule, which every op has,
// answers for it, unless its kernel also asks which rows it has.

// rowAxis says where the batch's rows lie in a tensor.
// The axis has some groups, in each of which every row has an equal run.
// The count of rows is the batch's, unless a mask has picked among them.
type rowAxis struct {
	axis, groups, count int
	isPicked            bool
}

func (r rowAxis) isEven(rows int) bool { return r.groups == 1 && r.count == rows && !r.isPicked }

// rowAxes returns where the rows are in each result of a call, or nil if it mixes them.
func (c *call) rowAxes(s *autograd.Scope, args []bridge.Arg) []rowAxis {
	first := c.facts[0]
	switch {
	case c.is(ref.Reshape, ref.Flatten):
		return first.reshaped(c.operands[0].Spec().Shape, c.results[0].Spec().Shape)
	case c.mask() != nil:
		by := c.facts[1]
		if first.role == byRow && first.axis < c.mask().Spec().NDim() &&
			(by.role == fixed && !by.isAbsent || by.rowAxis == first.rowAxis) {
			return []rowAxis{{groups: 1, count: c.results[0].Spec().Shape[0], isPicked: true}}
		}
		return nil
	case c.is(ref.Copy):
		return c.copied()
	case c.fillsByMask():
		return []rowAxis{first.rowAxis}
	case c.is(ref.SetItem) && first.role == fixed:
		return c.filledByRow(s, args)
	case c.is(ref.Concat) && first.role == byRow && c.isAlong(first.axis):
		return c.joined()
	case c.is(ref.Split) && c.isAlong(first.axis):
		return c.parted()
	case c.readsPositions():
		return c.indexed(s)
	default:
		return c.probe(s, args).axes
	}
}

func (r rowAxis) reshaped(from, to tensor.Shape) []rowAxis {
	before := from[:r.axis].Size() * r.groups
	for axis, n := range to {
		outer := to[:axis].Size()
		if outer == 0 || before%outer != 0 {
			break
		}
		r.axis, r.groups = axis, before/outer
		if n == r.groups*r.count || r.groups*r.count > 0 && n%(r.groups*r.count) == 0 {
			return []rowAxis{r}
		}
	}
	return nil
}

// copied allows for a source that is broadcast.
func (c *call) copied() []rowAxis {
	to, from := c.operands[0].Spec().Shape, c.operands[len(c.operands)-1].Spec().Shape
	if len(c.facts) < 2 || c.facts[1].role != byRow {
		return []rowAxis{c.facts[0].rowAxis}
	}
	rows := c.facts[1].rowAxis
	rows.axis += len(to) - len(from)
	if rows.axis < 0 || to[rows.axis] != from[c.facts[1].axis] {
		return nil
	}
	return []rowAxis{rows}
}

// fillsByMask reports whether a call writes a number wherever the rows' own mask says.
func (c *call) fillsByMask() bool {
	index := c.index()
	return c.is(ref.SetItem) && len(index) == 1 && len(c.operands) == 2 && index[0].Object == any(c.operands[1]) &&
		c.operands[1].Spec().DType == tensor.Bool && !c.has(fixed) && c.facts[0].rowAxis == c.facts[1].rowAxis
}

// filledByRow is for a write of rows into a tensor that was only made with the batch's size.
func (c *call) filledByRow(s *autograd.Scope, args []bridge.Arg) []rowAxis {
	value, shape := c.facts[1], c.operands[0].Spec().Shape
	if value.role != byRow || value.axis != 0 || value.isPicked || len(shape) == 0 ||
		shape[0] != c.operands[1].Spec().Shape[0] {
		return nil
	}
	supposed := *c
	supposed.facts = append([]fact{value}, c.facts[1:]...)
	return supposed.rowAxes(s, args)
}

func (c *call) isAlong(axis int) bool {
	given, ndim := c.argument("axis"), c.operands[0].Spec().NDim()
	return given.IsInt() && (given.Scalar.Int()+ndim)%ndim == axis
}

// joined makes a group of each operand's rows, as where the chosen and the rejected answers go
// through a model together.
func (c *call) joined() []rowAxis {
	rows, length := c.facts[0].rowAxis, c.operands[0].Spec().Shape[c.facts[0].axis]
	for i, f := range c.facts {
		if f.role != byRow || f.rowAxis != rows || c.operands[i].Spec().Shape[rows.axis] != length ||
			rows.isPicked && i > 0 {
			return nil
		}
	}
	rows.groups *= len(c.facts)
	return []rowAxis{rows}
}

// parted undoes that.
func (c *call) parted() []rowAxis {
	rows, parts := c.facts[0].rowAxis, c.argument("indices_or_sections")
	if !parts.IsInt() || rows.groups%parts.Scalar.Int() != 0 {
		return nil
	}
	rows.groups /= parts.Scalar.Int()
	return slices.Repeat([]rowAxis{rows}, parts.Scalar.Int())
}

// indexed knows the indices into the rows' own axis that take the same from every row.
// It returns nil for any other call.
func (c *call) indexed(s *autograd.Scope) []rowAxis {
	rows, index := c.facts[0].rowAxis, c.index()
	if !c.is(ref.GetItem) || c.facts[0].role != byRow || rows.axis != 0 || rows.isPicked || c.results == nil {
		return nil
	}
	length := c.operands[0].Spec().Shape[0]
	if slice, isSlice := index[0].Object.(bridge.Slice); isSlice && len(c.operands) == 1 {
		return rows.sliced(slice, length)
	}
	if len(c.operands) < 2 || index[0].Object != any(c.operands[1]) ||
		c.facts[1].role != fixed || c.facts[1].isAbsent || !c.isAbsent {
		return nil
	}
	numbers := c.operands[1].Spec()
	if numbers.NDim() == 0 || numbers.Shape[0] != length || numbers.Shape.Size() != length {
		return nil
	}
	for i, t := range c.operands[1:] {
		f, spec := c.facts[i+1], t.Spec()
		if spec.DType == tensor.Bool || spec.NDim() > numbers.NDim() ||
			f.role == byRow && (f.rowAxis != rows || spec.NDim() != numbers.NDim()) {
			return nil
		}
	}
	c.numbersRows = fault.Try(func() { requireRange(s, c.operands[1], c.mixer()) }) == nil
	if !c.numbersRows {
		return nil
	}
	return []rowAxis{rows}
}

// sliced allows for whole groups, and for a step that divides each row's run.
func (r rowAxis) sliced(slice bridge.Slice, length int) []rowAxis {
	bounds := [3]int{0, length, 1}
	for i, a := range slice {
		if a.IsInt() {
			bounds[i] = a.Scalar.Int()
		} else if !a.IsNone() {
			return nil
		}
		if i < 2 && bounds[i] < 0 {
			bounds[i] = max(bounds[i]+length, 0)
		}
	}
	start, stop, step, group := bounds[0], min(bounds[1], length), bounds[2], length/r.groups
	if step < 1 || start >= stop || group/r.count%step != 0 || start%group >= step || stop%group != 0 {
		return nil
	}
	r.groups = stop/group - start/group
	return []rowAxis{r}
}

func (c *call) index() bridge.List {
	if i := len(c.op.Params) - 1; c.op.Params[i].Kind == bridge.KindIndex && i < len(c.args) {
		if list, isList := c.args[i].Object.(bridge.List); isList {
			return list
		}
		return bridge.List{c.args[i]}
	}
	return nil
}

// mask returns the index of a call that picks by one tensor of bools, or nil.
func (c *call) mask() *autograd.Tensor {
	if index := c.index(); c.is(ref.GetItem) && len(index) == 1 &&
		len(c.operands) == 2 && index[0].Object == any(c.operands[1]) &&
		c.operands[1].Spec().DType == tensor.Bool {
		return c.operands[1]
	}
	return nil
}

// readsPositions reports whether the result for a row depends on which row it is.
func (c *call) readsPositions() bool {
	for i, f := range c.facts {
		if f.role == byRow && f.axis >= c.operands[i].Spec().NDim()-2 &&
			c.is(ref.Tril, ref.Triu, ref.ScaledDotProductAttention) {
			return true
		}
	}
	if c.is(ref.Band, ref.Progression, ref.LinspaceLike) {
		return true
	}
	if c.facts[0].role != byRow {
		return false
	}
	shape, rows := c.operands[0].Spec().Shape, c.facts[0].axis
	if index := c.index(); index != nil {
		return !passesOver(index, shape, rows)
	}
	axis := c.argument("axis")
	hasIndices := c.effects()&autograd.MayRaise != 0 && len(c.operands) > 1
	return hasIndices && parameterAt(c.op, "axis") >= 0 &&
		(axis.IsNone() || axis.Scalar.DType() != 0 && (axis.Scalar.Int()+len(shape))%len(shape) == rows)
}

// passesOver reports whether an index takes all of an axis as it is.
func passesOver(index bridge.List, shape tensor.Shape, axis int) bool {
	spans, named := make([]int, len(index)), 0
	for i, entry := range index {
		t, isTensor := entry.Object.(*autograd.Tensor)
		switch _, isEllipsis := entry.Object.(bridge.Ellipsis); {
		case isTensor && t.Spec().DType == tensor.Bool:
			spans[i] = t.Spec().NDim()
		case !isEllipsis && !entry.IsNone() && entry.Scalar.DType() != tensor.Bool:
			spans[i] = 1
		}
		named += spans[i]
	}
	for i, entry := range index {
		_, isEllipsis := entry.Object.(bridge.Ellipsis)
		if isEllipsis {
			spans[i] = len(shape) - named
		}
		if axis >= spans[i] {
			axis, shape = axis-spans[i], slices.Concat(shape[spans[i]:], shape[:spans[i]])
			continue
		}
		slice, isSlice := entry.Object.(bridge.Slice)
		is := func(a bridge.Arg, holds func(int) bool) bool {
			return a.IsNone() || a.Scalar.DType() != 0 && holds(a.Scalar.Int())
		}
		return isEllipsis || isSlice && is(slice[0], func(n int) bool { return n == 0 }) &&
			is(slice[1], func(n int) bool { return n >= shape[0] }) && is(slice[2], func(n int) bool { return n == 1 })
	}
	return true
}

// finding is what a call does with its rows sharded.
type finding struct {
	// axes is nil if it mixes them. With sumsRows, all that it does is to add them up.
	axes     []rowAxis
	shapes   []tensor.Shape
	sumsRows bool
}

var findings dist.Cache[finding]

// probe runs a call on meta, with its rows sharded over a mesh that divides them.
func (c *call) probe(s *autograd.Scope, args []bridge.Arg) *finding {
	key := dist.Key{Owner: tape.IdentityOf(c.op), Extra: bridge.Arg{Object: bridge.List(args)}.AppendKey(nil)}
	var rows *rowAxis
	length := 0
	for i, f := range c.facts {
		spec, axis := c.operands[i].Spec(), -1
		if f.role == byRow {
			axis = f.axis
			if rows != nil && (rows.groups != f.groups || rows.count != f.count || rows.isPicked != f.isPicked) {
				return &finding{}
			}
			rows, length = &f.rowAxis, max(length, spec.Shape[axis])
		}
		key.Specs, key.Extra = append(key.Specs, spec.On(nil, nil)), binary.AppendVarint(key.Extra, int64(axis))
	}
	key.Extra = binary.AppendVarint(binary.AppendVarint(key.Extra, int64(rows.groups)), int64(rows.count))
	if rows.isPicked {
		key.Extra = append(key.Extra, 'p')
	}
	found := findings.Get(&key)
	if found == nil {
		found = &finding{}
		// Whatever keeps the op from running so would keep the rows from being known to stay apart.
		unseen(func() { _ = fault.Try(func() { c.runSharded(s, args, *rows, length, found) }) })
		findings.Put(&key, found)
	}
	return found
}

func (c *call) runSharded(s *autograd.Scope, args []bridge.Arg, rows rowAxis, length int, found *finding) {
	c.isProbing = true
	defer func() { c.isProbing = false }()
	quiet, trace, mesh := silenced(s), &bridge.Trace{}, values.Imagine(leastFactor(rows.count))
	defer quiet.Close()
	quiet.NoGrad, quiet.Creation, quiet.Traces = true, noDraws, []*bridge.Trace{trace}
	results := tape.Undirected(quiet, c.op, mapTensors(args, func(i int, t *autograd.Tensor) *autograd.Tensor {
		placements := dist.Placements{dist.Replicate()}
		if c.facts[i].role == byRow {
			placements[0] = dist.Shard(c.facts[i].axis)
		}
		return quiet.Wrap(values.Absent(t.Spec().On(mesh, placements), nil))
	}), nil)
	moves, isApart := trace.Collectives(), true
	var axes []rowAxis
	for _, t := range results {
		spec := t.Spec()
		found.shapes = append(found.shapes, spec.Shape)
		rows.axis = slices.IndexFunc(autograd.Sequence(spec.NDim()), spec.IsSharded)
		// A longer axis repeats each row's run.
		isApart = isApart && rows.axis >= 0 &&
			(spec.Shape[rows.axis] == length || c.is(ref.Repeat) && rows.groups == 1 && !rows.isPicked)
		axes = append(axes, rows)
	}
	if isApart && len(moves) == 0 {
		found.axes = axes
	}
	spec := results[0].Spec()
	found.sumsRows = len(moves) == 0 && spec.IsPartial() ||
		len(moves) == 1 && spec.NDim() == 0 && moves[0].Kind == dist.AllReduce
}

// leastFactor returns a small number of ranks, which divides n if any does.
func leastFactor(n int) int {
	for factor := 2; factor <= min(n, 1<<10); factor++ {
		if n%factor == 0 {
			return factor
		}
	}
	return 2
}
