package autograd

import (
	"strings"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
)

// Tensors are values, so a write to a view never reaches its base. In a host
// language whose users expect that it does, these checks keep it from being lost in silence.

// ties links a tensor to those that it was cut from, and that were cut from it. Its lock guards them.
type ties struct {
	lineage *lineage
	// unread is set from a write until the next use.
	unread bool
	// slices has the latest few that were cut from the tensor.
	slices [4]*Tensor
	next   int
}

// lineage lists the tensors that a view was made from, nearest first. It holds none of them, and never changes.
type lineage struct {
	base *Tensor
	// index is what base was indexed with, or None.
	index bridge.Arg
	older *lineage
	// argument marks a callback's own handle on its caller's tensor. It may be written, if it is then used.
	argument bool
	// dequantized says that the base is the blocks of a quantised weight.
	dequantized bool
}

// held returns the first entry whose base somebody still holds.
func (o *lineage) held() *lineage {
	for o != nil && o.base.sharers.Load() < 0 {
		o = o.older
	}
	return o
}

func (t *Tensor) lineage() *lineage {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.ties == nil {
		return nil
	}
	return t.ties.lineage
}

// MarkViews records that the new results of a View op are views of its first argument.
func MarkViews(op *Op, args []bridge.Arg, results []*Tensor) {
	if op.Copies != nil && op.Copies(args) {
		return
	}
	for i, result := range results {
		base := args[0]
		if list, ok := base.Object.(bridge.List); ok {
			base = list[i]
		}
		result.MarkViewOf(base.Object.(*Tensor))
		if len(op.Params) > 1 && op.Params[1].Kind == bridge.KindIndex {
			result.ties.lineage.index = args[1]
			base.Object.(*Tensor).NoteSlice(result)
		}
	}
}

// MarkViewOf records that t, which no other goroutine has yet, is a view of base.
func (t *Tensor) MarkViewOf(base *Tensor) {
	t.ties = &ties{lineage: &lineage{base: base, older: base.lineage().held()}}
}

// markArgument records that t, which no other goroutine has yet,
// is a callback's argument for as long as during is held.
func (t *Tensor) markArgument(during *Tensor) {
	t.ties = &ties{lineage: &lineage{base: during, argument: true}}
}

// MarkDequantized records that t, which no other goroutine has yet, was made from the blocks of a weight.
func (machinery) MarkDequantized(t, blocks *Tensor) {
	t.ties = &ties{lineage: &lineage{base: blocks, dequantized: true}}
}

// RefuseIfDequantized raises the error that replacing t's value would.
func (machinery) RefuseIfDequantized(t *Tensor) { t.refuseIfDequantized() }

func (t *Tensor) refuseIfDequantized() {
	for o := t.lineage().held(); o != nil; o = o.older.held() {
		if o.dequantized {
			fault.Raise(fault.Value, "the tensor has the values of a quantised weight, which a write would not reach; "+
				"use the module's load_state_dict, or write to a clone()")
		}
	}
}

// MarkLike records that t, which no other goroutine has yet, is a view of whatever other is a view of.
func (t *Tensor) MarkLike(other *Tensor) {
	if o := other.lineage(); o != nil {
		t.ties = &ties{lineage: o}
	}
}

// NoteSlice records that part shares t's memory, so that a write to t can copy the part in place of the whole.
func (t *Tensor) NoteSlice(part *Tensor) {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.ties == nil {
		t.ties = &ties{}
	}
	t.ties.slices[t.ties.next], t.ties.next = part, (t.ties.next+1)%len(t.ties.slices)
}

// separateSlices gives the small slices that are still held memory of their own.
func (s *Scope) separateSlices(t *Tensor, bytes int) {
	var parts [len(ties{}.slices)]*Tensor
	t.lock.Lock()
	if t.ties != nil {
		parts, t.ties.slices = t.ties.slices, parts
	}
	t.lock.Unlock()
	for _, part := range parts {
		if part != nil && bytes >= pool.MinBytes {
			s.separate(part, bytes/(2*len(parts)))
		}
	}
}

func (s *Scope) separate(t *Tensor, mostBytes int) {
	t.lock.Lock()
	defer t.lock.Unlock()
	if shared := t.value; shared != nil && shared.Spec.Bytes() <= mostBytes && !shared.Spec.IsPartial() {
		c := s.context("")
		defer c.Stream.Close()
		t.value = cloned(&c.Stream, shared)
		shared.Release()
	}
}

// RefuseWriteToView raises an error if the target of an in-place op is a view whose base is still held.
func RefuseWriteToView(op *Op, args []bridge.Arg) {
	target, ok := args[0].Object.(*Tensor)
	if !ok {
		return
	}
	if nearest := target.lineage(); nearest.held() != nil && !nearest.argument {
		defer fault.Name(op.Name)
		target.refuseIfDequantized()
		fault.Raise(fault.Value,
			"the tensor is a view, and tensors are values, so the write would not reach the one that it came from; "+
				"write to that, as in %s, or write to a clone() of the view", spelling(op, args, nearest))
	}
}

var augmentedOperators = map[string]string{
	"add": "+=", "subtract": "-=", "multiply": "*=", "divide": "/=", "pow": "**=",
}

// spelling returns the assignment that does what a write to a view was meant to.
func spelling(op *Op, args []bridge.Arg, view *lineage) string {
	index, operator, value := "index", "=", "value"
	if !view.index.IsNone() && view.older.held() == nil {
		index = indexText(view.index)
	}
	if len(op.Params) > 2 && op.Params[2].Kind == bridge.KindIndex {
		// Only after integers do the entries of a second index simply follow.
		if strings.Trim(index, "-0123456789, ") != "" {
			return "x[index] = value, with one index that does the work of both"
		}
		index += ", " + indexText(args[2])
	} else if known, ok := augmentedOperators[op.Name]; ok {
		operator = known
	} else if op.Name != "copy_" {
		return "x[" + index + "] = value"
	}
	if len(args) > 1 && args[1].IsScalar() {
		value = args[1].String()
	}
	return "x[" + index + "] " + operator + " " + value
}

func indexText(index bridge.Arg) string {
	var entries []string
	for _, entry := range index.Entries() {
		text := entry.String()
		switch object := entry.Object.(type) {
		case bridge.Slice:
			text = strings.ReplaceAll(object[0].String()+":"+object[1].String()+
				strings.TrimSuffix(":"+object[2].String(), ":None"), "None", "")
		case bridge.Tensor:
			text = "i"
		}
		entries = append(entries, text)
	}
	return strings.Join(entries, ", ")
}

// NoteAugmented records that t has been written, as by an augmented assignment, and reports
// whether it is a view whose base is held, so that dropping it unread would lose the write.
func (t *Tensor) NoteAugmented() bool {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.ties != nil {
		t.ties.unread = t.ties.lineage.held() != nil
	}
	return t.ties != nil && t.ties.unread
}

// HasUnreadWrite reports whether NoteAugmented was true of t, and nothing has used t since.
func (t *Tensor) HasUnreadWrite() bool {
	t.lock.Lock()
	defer t.lock.Unlock()
	return t.ties != nil && t.ties.unread
}
