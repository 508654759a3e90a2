package optim

import (
	"fmt"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tensor"
)

// Optimizer updates parameters from their gradients. It follows a parameter
// whose layout or dtype changes. Goroutines may share one.
type Optimizer struct {
	algorithm Algorithm

	lock     sync.Mutex
	groups   []Options
	slots    []*slot
	byTensor map[*autograd.Tensor]*slot
	// stage is nil until Shard.
	stage *Stage
	// paused counts the open blocks of PauseSync.
	paused int
}

// slot is a parameter with its state.
type slot struct {
	parameter *autograd.Tensor
	group     int
	state     map[string]*autograd.Tensor
}

// New returns an optimizer with no parameters yet.
func New(algorithm Algorithm) *Optimizer {
	if algorithm != SGD && algorithm != Adam && algorithm != AdamW {
		fault.Raise(fault.Value, "the algorithm must be %s, %s or %s, got %q", SGD, Adam, AdamW, algorithm)
	}
	return &Optimizer{algorithm: algorithm, byTensor: map[*autograd.Tensor]*slot{}}
}

// enter locks the optimizer, lets the host's other threads run meanwhile, and returns the scope for the steps of op.
func (o *Optimizer) enter(s *autograd.Scope, op string) (inner *autograd.Scope, leave func()) {
	s.Block()
	o.lock.Lock()
	inner = s.Inner(op)
	inner.NoGrad = true
	return inner, func() {
		o.lock.Unlock()
		inner.Close()
	}
}

// AddGroup adds leaves that share their options. A failed call adds none.
func (o *Optimizer) AddGroup(s *autograd.Scope, parameters []*autograd.Tensor, options Options) {
	defer fault.Name(string(o.algorithm))
	s, leave := o.enter(s, string(o.algorithm))
	defer leave()
	options.check()
	seen := map[*autograd.Tensor]int{}
	for i, p := range parameters {
		name := fmt.Sprintf("params[%d] of group %d", i, len(o.groups))
		if p == nil {
			fault.Raise(fault.Type, "%s must be a tensor, got None", name)
		}
		earlier, twice := seen[p]
		switch spec := p.Spec(); {
		case twice:
			fault.Raise(fault.Value, "%s, of shape %v, is given twice: it is also params[%d]; list a tied parameter once", name, spec.Shape, earlier)
		case o.byTensor[p] != nil:
			fault.Raise(fault.Value, "%s, of shape %v, is given twice: it is also in group %d; list a tied parameter once", name, spec.Shape, o.byTensor[p].group)
		case !p.IsLeaf():
			fault.Raise(fault.Value, "%s must be a leaf, but it was computed from a tensor that requires a gradient", name)
		}
		seen[p] = i
		o.stage.checkMesh(name, p)
	}
	for _, p := range parameters {
		added := &slot{parameter: p.Retain(), group: len(o.groups), state: map[string]*autograd.Tensor{}}
		o.slots, o.byTensor[p] = append(o.slots, added), added
	}
	o.groups = append(o.groups, options)
	o.placeParameters(s)
}

// Options returns a copy of each group's options.
func (o *Optimizer) Options() []Options {
	o.lock.Lock()
	defer o.lock.Unlock()
	return append([]Options{}, o.groups...)
}

// SetOptions replaces each group's options.
func (o *Optimizer) SetOptions(s *autograd.Scope, groups []Options) {
	defer fault.Name(string(o.algorithm))
	_, leave := o.enter(s, "")
	defer leave()
	o.CheckOptions(groups)
	copy(o.groups, groups)
}

// CheckOptions raises unless SetOptions would accept the groups.
func (o *Optimizer) CheckOptions(groups []Options) {
	if len(groups) != len(o.groups) {
		fault.Raise(fault.Value, "param_groups must have the optimizer's %d groups, got %d", len(o.groups), len(groups))
	}
	for i := range groups {
		groups[i].check()
	}
}

// ZeroGrad forgets the parameters' gradients, or with keep set, makes them zero.
func (o *Optimizer) ZeroGrad(s *autograd.Scope, keep bool) {
	s, leave := o.enter(s, "zero_grad")
	defer leave()
	for _, slot := range o.slots {
		if !keep {
			s.SetGrad(slot.parameter, nil)
		} else if g := slot.parameter.Grad(); g != nil {
			nn.Fill(s, "", s.Own([]*autograd.Tensor{g})[0], 0)
		}
	}
}

// Step updates each parameter that has a gradient. It never changes a tensor that was saved, copied or exported before.
func (o *Optimizer) Step(s *autograd.Scope) {
	op := string(o.algorithm) + ".step"
	defer fault.Name(op)
	s, leave := o.enter(s, op)
	defer leave()
	// Half a step could not be undone.
	s.Interrupt = nil
	o.placeParameters(s)
	o.flush(s)
	s.RecordLaunch()
	for _, bucket := range o.buckets(o.withGrads()) {
		o.stepBucket(s, bucket)
	}
}

func (o *Optimizer) withGrads() (slots []*slot) {
	for _, slot := range o.slots {
		if g := slot.parameter.Grad(); g != nil {
			slots = append(slots, slot)
			g.Release()
		}
	}
	return slots
}

// stepBucket updates the part of each parameter that a rank has state for, and gathers the parts together.
func (o *Optimizer) stepBucket(s *autograd.Scope, bucket []*slot) {
	s = s.Inner("")
	defer s.Close()
	c := s.Context("")
	defer c.Stream.Close()
	var cut []*autograd.Tensor
	var parts []move
	defer func() { releaseMoves(parts) }()
	for _, slot := range bucket {
		weights, layout := slot.parameter, o.stateLayout(slot)
		if !weights.Spec().SameLayout(layout) {
			weights = s.MoveLike(weights, layout)
		}
		o.update(s, slot, weights)
		if weights != slot.parameter {
			cut, parts = append(cut, slot.parameter), append(parts, move{weights.Value(), slot.parameter.Spec()})
		}
	}
	if len(parts) > 0 {
		for i, v := range startFused(c, o.stage.dim(), parts).wait() {
			cut[i].Replace(v)
		}
	}
}

// update takes one step on weights, which are the slot's parameter in the layout of its state.
func (o *Optimizer) update(s *autograd.Scope, slot *slot, weights *autograd.Tensor) {
	s = s.Inner("")
	defer s.Close()
	options := &o.groups[slot.group]
	o.conform(s, slot, options)
	held := s.Own([]*autograd.Tensor{slot.parameter.Grad()})[0]
	if held == nil {
		return
	}
	grad := s.MoveLike(held, weights.Spec()).Value()
	defer grad.Release()
	step := s.Item("", slot.state[stepKey]).Int() + 1
	written := []*autograd.Tensor{weights}
	for _, key := range o.stateKeys(slot, options)[1:] {
		written = append(written, slot.state[key])
	}
	var stream tensor.Stream
	defer stream.Close()
	var updated []*dist.Value
	autograd.Overwrite(&stream, written, func(values []*dist.Value) {
		updated = values
		for _, position := range grad.Spec.Distinct() {
			shards := make([]tensor.Dense, len(values))
			for i, v := range values {
				shards[i] = v.Shard(position)
			}
			o.algorithm.updateShard(&stream, options, step, grad.Shard(position), shards)
		}
	})
	sources := updated
	if step == 1 {
		// Unused state may have been made at another moment, by a state_dict in one process alone.
		sources = updated[:1]
	}
	s.Context("").RecordWrite(updated, append([]*dist.Value{grad}, sources...), o.algorithm, *options, step)
	slot.state[stepKey].Replace(stepValue(step))
}

// Release frees the state and lets go of the parameters.
func (o *Optimizer) Release() {
	o.lock.Lock()
	slots := o.slots
	o.slots, o.byTensor = nil, map[*autograd.Tensor]*slot{}
	o.lock.Unlock()
	for _, slot := range slots {
		if slot.parameter.Reducer() == (reducer{o}) {
			slot.parameter.SetReducer(nil)
		}
		slot.parameter.Release()
		for _, t := range slot.state {
			t.Release()
		}
	}
}
