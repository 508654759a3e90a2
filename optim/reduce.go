package optim

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// reducer is what backward sees of a sharded optimizer.
type reducer struct{ o *Optimizer }

func (r reducer) Begin(s *autograd.Scope, leaves []*autograd.Tensor) autograd.Reduction {
	_, leave := r.o.enter(s, "")
	defer leave()
	if r.o.paused > 0 {
		return nil
	}
	r.o.checkMeshes(r.o.stage)
	reached := map[*autograd.Tensor]bool{}
	for _, leaf := range leaves {
		reached[leaf] = true
	}
	return r.o.newReduction(s, slices.DeleteFunc(slices.Clone(r.o.slots), func(slot *slot) bool {
		return !reached[slot.parameter]
	}))
}

func (r reducer) Flush(s *autograd.Scope) {
	s, leave := r.o.enter(s, "")
	defer leave()
	r.o.placeParameters(s)
	r.o.flush(s)
}

// TakeGrads gives each parameter a gradient that another library's backward has computed, or none,
// in the layout of the state.
func (machinery) TakeGrads(s *autograd.Scope, o *Optimizer, grads []*autograd.Tensor) {
	s, leave := o.enter(s, "grad")
	defer leave()
	if len(grads) != len(o.slots) {
		fault.Raise(fault.Value, "the optimizer has %d parameters, but got %d gradients", len(o.slots), len(grads))
	}
	o.placeParameters(s)
	given := map[*slot]*autograd.Tensor{}
	var pending []*slot
	for i, slot := range o.slots {
		p, g := slot.parameter, grads[i]
		if g == nil || o.stage == nil || !g.Spec().Mesh.Equal(p.Spec().Mesh) {
			s.SetGrad(p, g)
		} else {
			checkGrad(i, p, g)
			given[slot] = g
			pending = append(pending, slot)
		}
	}
	if pending == nil {
		return
	}
	r := o.newReduction(s, pending)
	defer r.Close()
	for _, slot := range pending {
		r.Add(slot.parameter, tape.MoveTo(s, given[slot], slot.parameter.Device()).Value())
	}
	for p, g := range r.Wait() {
		tape.StoreGrad(p, autograd.Default.Wrap(g.Retain()))
	}
}

func checkGrad(position int, parameter, grad *autograd.Tensor) {
	if have, want := grad.Spec(), parameter.Spec(); have.DType != want.DType || !have.Shape.Equal(want.Shape) {
		fault.Raise(fault.Value, "parameter %d is %v, but its gradient is %v", position, want, have)
	}
}

// flush reduces the gradients that are still pending sums, bucket by bucket.
func (o *Optimizer) flush(s *autograd.Scope) {
	grads := map[*autograd.Tensor]*autograd.Tensor{}
	var pending []*slot
	for _, slot := range o.slots {
		if g := s.Own([]*autograd.Tensor{slot.parameter.Grad()})[0]; g != nil && o.mustSum(slot, g) {
			grads[slot.parameter] = g
			pending = append(pending, slot)
		}
	}
	if pending == nil {
		return
	}
	r := o.newReduction(s, pending)
	defer r.Close()
	for _, slot := range pending {
		taking := s.Inner("")
		r.Add(slot.parameter, tape.Unrounded(taking, grads[slot.parameter]).Value())
		taking.Close()
	}
	reduced := r.Wait()
	for _, slot := range pending {
		g := grads[slot.parameter]
		g.Replace(tape.Rounded(s, s.Wrap(reduced[slot.parameter].Retain()), g.Spec().DType).Value())
	}
}

// mustSum reports whether a gradient needs a collective. With no stage, one that has been read has kept its sum.
func (o *Optimizer) mustSum(slot *slot, g *autograd.Tensor) bool {
	if !g.Spec().IsPartial() || slot.parameter.Spec().IsPartial() {
		return false
	}
	v := g.Value()
	defer v.Release()
	return o.stage != nil || values.KnownSum(v) == nil
}

// reduction brings gradients to the layout of the state. A bucket starts as soon as its last gradient arrives.
type reduction struct {
	// scope owns nothing, so that each gradient goes as soon as it has travelled.
	scope    *autograd.Scope
	stage    *Stage
	bucketOf map[*autograd.Tensor]*bucket
	layouts  map[*autograd.Tensor]*dist.Spec
	// grads holds each gradient as far as it has come, except while it travels.
	grads   map[*autograd.Tensor]*autograd.Tensor
	started []*bucket
}

type bucket struct {
	parameters []*autograd.Tensor
	awaited    int
	// travelling is the collective under way for the moving parameters, if any is.
	travelling *journey
	moving     []*autograd.Tensor
}

func (o *Optimizer) newReduction(s *autograd.Scope, slots []*slot) *reduction {
	r := &reduction{
		scope: s.Inner("backward"), stage: o.stage,
		bucketOf: map[*autograd.Tensor]*bucket{}, layouts: map[*autograd.Tensor]*dist.Spec{},
		grads: map[*autograd.Tensor]*autograd.Tensor{},
	}
	r.scope.Owning, r.scope.NoGrad = false, true
	for _, members := range o.buckets(slots) {
		b := &bucket{awaited: len(members)}
		for _, slot := range members {
			b.parameters = append(b.parameters, slot.parameter)
			r.bucketOf[slot.parameter], r.layouts[slot.parameter] = b, o.stateLayout(slot)
		}
	}
	return r
}

func (r *reduction) Add(leaf *autograd.Tensor, grad *dist.Value) {
	if grad != nil {
		r.grads[leaf] = r.scope.Wrap(grad)
	}
	b := r.bucketOf[leaf]
	if b == nil {
		return
	}
	b.awaited--
	if b.awaited > 0 {
		return
	}
	// Except at stage 1, only one bucket at a time keeps its addends.
	if r.stage == nil || r.stage.Level > 1 {
		r.finishStarted()
	}
	r.started = append(r.started, b)
	r.start(b)
}

// nextSum finds a mesh dim along which some of the bucket's gradients are pending. The stage's comes first,
// so that the others, as sequence parallelism has, sum only small parts.
func (r *reduction) nextSum(b *bucket) (mesh *dist.Mesh, dim int) {
	for _, p := range b.parameters {
		g := r.grads[p]
		if g == nil || mesh != nil && !mesh.Equal(g.Spec().Mesh) {
			continue
		}
		for at, placement := range g.Spec().Placements {
			switch {
			case placement != dist.Partial():
			case r.stage != nil && at == r.stage.dimOn(g.Spec().Mesh):
				return g.Spec().Mesh, at
			case mesh == nil || at < dim:
				mesh, dim = g.Spec().Mesh, at
			}
		}
	}
	return mesh, dim
}

// start begins the bucket's next collective, if it needs another.
func (r *reduction) start(b *bucket) {
	mesh, dim := r.nextSum(b)
	if mesh == nil {
		return
	}
	var moves []move
	b.moving = nil
	for _, p := range b.parameters {
		if g := r.grads[p]; g != nil && mesh.Equal(g.Spec().Mesh) && g.Spec().Placements[dim] == dist.Partial() {
			defer g.Release()
			moves = append(moves, move{g, summed(g.Spec(), dim, r.layouts[p])})
			b.moving = append(b.moving, p)
			delete(r.grads, p)
		}
	}
	b.travelling = startJourney(r.scope, dim, moves)
}

// summed returns a gradient's layout after the sum along dim.
// It is cut as it will end, if each rank's addend has that part.
func summed(spec *dist.Spec, dim int, end *dist.Spec) *dist.Spec {
	placement := dist.Replicate()
	if spec.Mesh.Equal(end.Mesh) && end.Placements[dim].IsShard() &&
		!slices.Contains(spec.Placements[dim+1:], end.Placements[dim]) {
		placement = end.Placements[dim]
	}
	return spec.On(spec.Mesh, spec.Placements.With(dim, placement))
}

func (r *reduction) arrive(b *bucket) {
	if j := b.travelling; j != nil {
		b.travelling = nil
		for i, g := range j.finish(r.scope) {
			r.grads[b.moving[i]] = g
		}
	}
}

func (r *reduction) finishStarted() {
	for _, b := range r.started {
		for b.travelling != nil {
			r.arrive(b)
			r.start(b)
		}
		for _, p := range b.parameters {
			if g := r.grads[p]; g != nil && !g.Spec().SameLayout(r.layouts[p]) {
				r.grads[p] = r.ownPart(g, r.layouts[p])
				g.Release()
			}
		}
	}
	r.started = nil
}

// ownPart copies each rank's part out of a gradient that needed no sum.
func (r *reduction) ownPart(g *autograd.Tensor, layout *dist.Spec) *autograd.Tensor {
	view := r.scope.MoveLike(g, layout)
	if !layout.IsDist() {
		return view
	}
	defer view.Release()
	return tape.Copy(r.scope, view)
}

func (r *reduction) Wait() map[*autograd.Tensor]*dist.Value {
	r.finishStarted()
	reduced := make(map[*autograd.Tensor]*dist.Value, len(r.grads))
	for p, g := range r.grads {
		// The tensor holds it until Close.
		reduced[p] = g.Value()
		reduced[p].Release()
	}
	return reduced
}

func (r *reduction) Close() {
	for _, b := range r.started {
		if b.travelling != nil {
			b.travelling.abandon()
		}
	}
	for _, g := range r.grads {
		g.Release()
	}
	r.scope.Close()
}
