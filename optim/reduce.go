package optim

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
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
	return r.o.newReduction(s, slices.DeleteFunc(slices.Clone(r.o.slots), func(slot *slot) bool { return !reached[slot.parameter] }))
}

func (r reducer) Flush(s *autograd.Scope) {
	s, leave := r.o.enter(s, "")
	defer leave()
	r.o.placeParameters(s)
	r.o.flush(s)
}

// flush reduces the gradients that are still pending sums, bucket by bucket.
func (o *Optimizer) flush(s *autograd.Scope) {
	if o.stage == nil {
		return
	}
	grads := map[*autograd.Tensor]*autograd.Tensor{}
	var pending []*slot
	for _, slot := range o.slots {
		if g := s.Own([]*autograd.Tensor{slot.parameter.Grad()})[0]; g != nil && g.Spec().IsPartial() {
			grads[slot.parameter], pending = g, append(pending, slot)
		}
	}
	r := o.newReduction(s, pending)
	defer r.Close()
	for _, slot := range pending {
		r.Add(slot.parameter, grads[slot.parameter].Value())
	}
	for p, v := range r.Wait() {
		grads[p].Replace(v.Retain())
	}
}

// reduction brings gradients to the layout of the state. A bucket starts as soon as its last gradient arrives.
type reduction struct {
	context  *dist.Context
	stage    *Stage
	bucketOf map[*autograd.Tensor]*bucket
	layouts  map[*autograd.Tensor]*dist.Spec
	// grads holds each gradient as far as it has come, except while it travels.
	grads   map[*autograd.Tensor]*dist.Value
	started []*bucket
}

type bucket struct {
	parameters []*autograd.Tensor
	awaited    int
	// travelling is the collective under way for the moving parameters, if any is.
	travelling *fused
	moving     []*autograd.Tensor
}

func (o *Optimizer) newReduction(s *autograd.Scope, slots []*slot) *reduction {
	r := &reduction{
		context: s.Context("backward"), stage: o.stage, bucketOf: map[*autograd.Tensor]*bucket{},
		layouts: map[*autograd.Tensor]*dist.Spec{}, grads: map[*autograd.Tensor]*dist.Value{},
	}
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
		r.grads[leaf] = grad
	}
	b := r.bucketOf[leaf]
	if b == nil {
		return
	}
	if b.awaited--; b.awaited > 0 {
		return
	}
	// From stage 2, only one bucket at a time keeps whole gradients.
	if r.stage.Level > 1 {
		r.finishStarted()
	}
	r.started = append(r.started, b)
	r.start(b, r.stage.dim())
}

// start sums, along one mesh dim, those of the bucket's gradients that are pending there.
func (r *reduction) start(b *bucket, dim int) {
	var moves []move
	b.moving = nil
	for _, p := range b.parameters {
		if g := r.grads[p]; g != nil && g.Spec.Placements[dim].IsPartial() {
			to := g.Spec.On(g.Spec.Mesh, g.Spec.Placements.With(dim, r.layouts[p].Placements[dim]))
			moves, b.moving = append(moves, move{g, to}), append(b.moving, p)
			delete(r.grads, p)
		}
	}
	defer releaseMoves(moves)
	if len(moves) > 0 {
		b.travelling = startFused(r.context, dim, moves)
	}
}

func (r *reduction) arrive(b *bucket) {
	if f := b.travelling; f != nil {
		b.travelling = nil
		for i, v := range f.wait() {
			r.grads[b.moving[i]] = v
		}
	}
}

// finishStarted also sums along the other mesh dims, as sequence parallelism needs, now that the parts are small.
func (r *reduction) finishStarted() {
	for _, b := range r.started {
		r.arrive(b)
		for dim := range r.stage.Mesh.NDim() {
			r.start(b, dim)
			r.arrive(b)
		}
		for _, p := range b.parameters {
			if g := r.grads[p]; g != nil && !g.Spec.SameLayout(r.layouts[p]) {
				r.grads[p] = r.ownPart(g, r.layouts[p])
				g.Release()
			}
		}
	}
	r.started = nil
}

// ownPart copies each rank's part out of a gradient that needed no sum.
func (r *reduction) ownPart(g *dist.Value, layout *dist.Spec) *dist.Value {
	defer r.context.Stream.Close()
	view := r.context.Reshard(g, g.Spec.On(layout.Mesh, layout.Placements))
	defer view.Release()
	return view.Clone(&r.context.Stream)
}

func (r *reduction) Wait() map[*autograd.Tensor]*dist.Value {
	r.finishStarted()
	return r.grads
}

func (r *reduction) Close() {
	for _, b := range r.started {
		if b.travelling != nil {
			b.travelling.transit.Discard()
		}
	}
	for _, g := range r.grads {
		g.Release()
	}
	r.context.Stream.Close()
}
