package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/thread"
)

// director stands between a user's function and the ops that it calls, as a pipeline must. It belongs to a thread,
// since a call on weights alone carries no scope.
// The ops that it calls itself, and their steps, do not come back to it.
type director interface {
	// Apply runs a call, which writes to the target if that is not nil, through Undirected.
	Apply(s *Scope, op *Op, args []bridge.Arg, target *Tensor) []*Tensor
	// WillWrite may move a tensor that is about to be written. It returns false to leave the write out.
	WillWrite(s *Scope, op *Op, args []bridge.Arg, target *Tensor) bool
	// Convert passes the inputs of a Function through convert, which is the casting layer.
	Convert(s *Scope, inputs []*Tensor, convert func([]*Tensor) []*Tensor) []*Tensor
	// Opaque runs work whose ops differ from rank to rank.
	Opaque(s *Scope, name string, inputs []*Tensor, work func([]*Tensor) []*Tensor) []*Tensor
	// Read returns the tensor to read in place of t.
	Read(s *Scope, op string, t *Tensor) *Tensor
	// Drew returns how many rows come before those that a draw is for, and how many those are.
	Drew(generator *random.Generator, draw random.Draw) (first, rows int)
	// Mark returns what runs a function as if from the present point again.
	Mark() (again func(fn func()))
}

// direction is a thread's director. It is busy while that, or backward, is at work.
type direction struct {
	director
	isBusy bool
}

var directions thread.Slot

// Direct gives this thread a director until it calls stop.
func (machinery) Direct(d director) (stop func()) { return directions.Set(&direction{director: d}) }

// Director returns this thread's, or nil.
func (machinery) Director() any {
	if d := directionHere(); d != nil {
		return d.director
	}
	return nil
}

func directionHere() *direction {
	if !directions.InUse() {
		return nil
	}
	d, _ := directions.Get().(*direction)
	return d
}

// idleDirection returns this thread's, if it has one that is not busy.
func idleDirection() *direction {
	if d := directionHere(); d != nil && !d.isBusy {
		return d
	}
	return nil
}

func (d *direction) busy(is bool) (restore func()) {
	before := d.isBusy
	d.isBusy = is
	return func() { d.isBusy = before }
}

// Busy says whether this thread's ops pass its director by, until restore is called.
func (machinery) Busy(is bool) (restore func()) {
	if d := directionHere(); d != nil {
		return d.busy(is)
	}
	return func() {}
}

// IsDirected reports whether this thread's next op would go to a director.
func (machinery) IsDirected() bool { return idleDirection() != nil }

func (d *direction) apply(s *Scope, op *Op, args []bridge.Arg, w writes) []*Tensor {
	defer d.busy(true)()
	if w.updated != nil {
		return s.apply(nil, op, args, w)
	}
	return d.Apply(s, op, args, w.target)
}

func (s *Scope) mayWrite(op *Op, args []bridge.Arg, target *Tensor) bool {
	d := idleDirection()
	if d == nil {
		return true
	}
	defer d.busy(true)()
	return d.WillWrite(s, op, slices.Clone(args), target)
}

// Undirected is how a director runs a call.
func (machinery) Undirected(s *Scope, op *Op, args []bridge.Arg, target *Tensor) []*Tensor {
	return s.apply(nil, op, args, writes{target: target, asStored: target != nil && s.NoGrad})
}

// WithValue returns a handle with t's place in the graph and another value, whose hold it takes over.
func (machinery) WithValue(s *Scope, t *Tensor, v *dist.Value) *Tensor {
	st := t.acquire()
	if !v.Spec.SameLayout(st.value.Spec) {
		st.pinned = min(st.pinned, inPlace)
	}
	st.value.Release()
	st.value = v
	return s.handle(st)
}

// Identity returns t's value without a hold, to know it by.
func (machinery) Identity(t *Tensor) *dist.Value { return t.peek().value }

// IdentityOf returns a number that no other op has.
func (machinery) IdentityOf(op *Op) uint64 { return op.identity() }

// IsParameter reports whether t is one.
func (machinery) IsParameter(t *Tensor) bool { return t.parameter }

// IsWeight reports whether t is a parameter or a view of one, or requires a gradient.
func (machinery) IsWeight(t *Tensor) bool {
	st := t.peek()
	return t.parameter || st.node != nil || st.pinned != unpinned
}

// DrawFor is Draw for an op that draws some elements. It also returns how many elements of the draw come before those.
func (m machinery) DrawFor(s *Scope, generator *random.Generator, elements int) (seed, number any, first int) {
	draw := nextDraw(s, generator)
	if d := directionHere(); d != nil {
		if before, rows := d.Drew(generator, draw); before > 0 {
			first = elements / rows * before
		}
	}
	seed, number = asOperands(s, generator, draw)
	return seed, number, first
}
