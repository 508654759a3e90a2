package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/tap"
)

// An op saves the shards of a stored parameter, and then runs on a whole copy that the parameter's gatherer lends it.
// Without a gatherer, or for a value that the parameter no longer has, the op's own plan gathers the operand.

// gatherer serves one stored parameter.
type gatherer = interface {
	// Whole returns the parameter without its cut, for the caller to hold, or nil unless it has these shards now.
	// isSaved says that backward will ask again.
	Whole(s *Scope, shards *dist.Value, isSaved bool) *dist.Value
	// Forget says that the parameter is about to lose its value.
	Forget()
}

// provenance is noted on a stored parameter's value, and on its views, since those outlive the handles that made them.
type provenance struct {
	gatherer
	// A view is one result of a call on base, which is not held, and has that provenance.
	call *tap.Call
	slot int
	base *dist.Value
	of   *provenance
}

func noteFor(p *provenance) *any { return new(any(p)) }

func provenanceOf(v *dist.Value) *provenance {
	p, _ := values.Note(v).(*provenance)
	return p
}

// SetGatherer has g gather the parameter t while that is stored.
func (machinery) SetGatherer(t *Tensor, g gatherer) {
	t.forgetGathered()
	t.change(func() { t.more().provenance = noteFor(&provenance{gatherer: g}) })
}

// Shards returns the value of a stored parameter, which the caller holds, and the mesh dim of its cut.
// It returns nil for a tensor that is released, not stored, or served by another gatherer.
func (machinery) Shards(t *Tensor, g gatherer) (shards *dist.Value, dim int) {
	if t.gatherer() != g {
		return nil, 0
	}
	st := t.acquire()
	defer st.release()
	if st.pinned.seen(st.value.Spec) == st.value.Spec {
		return nil, 0
	}
	return st.value.Retain(), st.pinned.dim()
}

// MarkGathered records that whole, which no other goroutine has yet, has the elements of a parameter's shards.
func (machinery) MarkGathered(whole, shards *Tensor) {
	values.StandFor(whole.value, shards.peek().value)
	if log := dry.Current(); log != nil {
		values.MarkUse(log, whole.value, dry.Parameter)
	}
}

func (t *Tensor) gatherer() gatherer {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.value == nil {
		return nil
	}
	return t.extras.gatherer()
}

func (e *extras) gatherer() gatherer {
	if e == nil || e.provenance == nil {
		return nil
	}
	return (*e.provenance).(*provenance).gatherer
}

// forgetGathered frees a copy that is about to go stale, and the hold on the shards that would stop a write in place.
func (t *Tensor) forgetGathered() {
	if g := t.gatherer(); g != nil {
		g.Forget()
	}
}

// whole returns v without its cut, for the caller to hold, or nil.
func (p *provenance) whole(s *Scope, v *dist.Value, isSaved bool) *dist.Value {
	switch {
	case p == nil:
		return nil
	case p.call == nil:
		return p.Whole(s, v, isSaved)
	}
	if base := p.of.whole(s, p.base, isSaved); base != nil {
		return s.viewsOf(base, p.call)[p.slot].Value()
	}
	return nil
}

// viewsOf repeats a view's call on a whole parameter, whose hold the scope takes over.
func (s *Scope) viewsOf(whole *dist.Value, call *tap.Call) []*Tensor {
	base := s.handle(state{value: whole, pinned: inPlace})
	return s.Apply(nil, call.Op.(*Op), settings.MapArgs(call.Args, func(a bridge.Arg) bridge.Arg {
		if _, isOperand := a.Object.(tap.Operand); isOperand {
			a.Object = base
		}
		return a
	}))
}

func (f *frame) hasStoredOperand() bool {
	return slices.ContainsFunc(f.states, func(st state) bool { return st.pinned >= stored })
}

// scopeForGathering returns a scope whose ops are no part of the graph, nor of a program for inference.
func (f *frame) scopeForGathering() *Scope {
	s := f.scope.Inner(f.reporter.Op)
	s.NoGrad, s.Recorder = true, nil
	return s
}

// runOnStored is run and report for a call with a stored operand.
func (f *frame) runOnStored(op *Op, p *plan, mesh *dist.Mesh) {
	if !f.cutViewsFromWhole(op, p) {
		p = f.gatherOperands(op, p, mesh)
		f.run(p)
		f.report(op, p)
	}
	f.noteViews(op, p)
}

// gatherOperands puts whole copies in place of the stored operands that the plan would move,
// and returns the plan for those.
func (f *frame) gatherOperands(op *Op, p *plan, mesh *dist.Mesh) *plan {
	if p.Plan == nil || op.View {
		return p
	}
	s, replaced := f.scopeForGathering(), false
	defer s.Close()
	for i := range f.call.Operands {
		o, pinned := &f.call.Operands[i], f.states[i].pinned
		if pinned < stored || i == 0 && f.target != nil || pinned.seen(o.Value.Spec) == o.Value.Spec {
			continue
		}
		if p.In[i].Placements[pinned.dim()] == o.Value.Spec.Placements[pinned.dim()] {
			continue
		}
		if whole := provenanceOf(o.Value).whole(s, o.Value, f.gradientUses(p)&UsesIn(i) != 0); whole != nil {
			o.Value.Release()
			o.Value, o.Spec, f.states[i].pinned, replaced = whole, whole.Spec, inPlace, true
		}
	}
	if !replaced || p.work.Exchange == nil {
		return p
	}
	// An exchange was prepared for the layouts in which its operands would arrive.
	for i := range f.call.Operands {
		if o := &f.call.Operands[i]; o.Value != nil {
			o.Spec = o.Value.Spec
		}
	}
	f.specs, f.call.Key = f.specs[:0], f.call.Key[:f.attributeBytes]
	return f.plan(op, mesh)
}

// gradientUses returns what backward will read.
// With no node, another library's backward may still differentiate the call.
func (f *frame) gradientUses(p *plan) Uses {
	if f.node != nil {
		return f.node.uses()
	}
	uses := p.gradient.jointUses
	for _, each := range p.gradient.each {
		uses |= each.uses
	}
	return uses
}

// viewed returns the provenance of a view's only tensor, if that is stored.
func (f *frame) viewed(op *Op) *provenance {
	isTensor := func(o bridge.Operand) bool { return o.Value != nil }
	if !op.View || f.states[0].pinned < stored || slices.ContainsFunc(f.call.Operands[1:], isTensor) {
		return nil
	}
	return provenanceOf(f.call.Operands[0].Value)
}

// cutViewsFromWhole serves a view that would move shards between ranks, such as a split along the cut.
// It takes the view of the whole, and keeps each rank's part of that. It reports whether it did.
func (f *frame) cutViewsFromWhole(op *Op, p *plan) bool {
	from := f.viewed(op)
	if from == nil || p.Plan == nil || p.Out == nil {
		return false
	}
	shards := f.call.Operands[0].Value
	if p.work.Exchange == nil && p.In[0].SameLayout(shards.Spec) {
		return false
	}
	s := f.scopeForGathering()
	defer s.Close()
	whole := from.whole(s, shards, false)
	if whole == nil {
		return false
	}
	call, _ := f.described(op)
	for slot, view := range s.viewsOf(whole, call) {
		f.runner.Out = append(f.runner.Out, s.run(ownCopy, s.MoveLike(view, p.Out[slot])).Value())
	}
	return true
}

// noteViews lets later ops take the same views of the whole parameter.
func (f *frame) noteViews(op *Op, p *plan) {
	for slot := 0; p.handsOn && slot < len(f.runner.Out); slot++ {
		values.SetNote(f.runner.Out[slot], noteFor(provenanceOf(f.call.Operands[slot+1].Value)))
	}
	from := f.viewed(op)
	if from == nil {
		return
	}
	call, _ := f.described(op)
	for slot, v := range f.runner.Out {
		if base := f.call.Operands[0].Value; v != base {
			values.SetNote(v, noteFor(&provenance{call: call, slot: slot, base: base, of: from}))
		}
	}
}
