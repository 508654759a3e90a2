package optim

import (
	"fmt"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/nn"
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
	// gatherings is nil below stage 3.
	gatherings *gatherings
	// paused counts the open blocks of PauseSync.
	paused int
	// dropped counts the tensors of the state that loads have let go of, which a captured step may still name.
	dropped int
}

// slot is a parameter with its state.
type slot struct {
	parameter *autograd.Tensor
	group     int
	state     map[string]*autograd.Tensor
	// block is nil below stage 3.
	block *block
}

// New returns an optimizer with no parameters yet.
func New(algorithm Algorithm) *Optimizer {
	if algorithm != SGD && algorithm != Adam && algorithm != AdamW {
		fault.Raise(fault.Value, "the algorithm must be %s, %s or %s, got %q", SGD, Adam, AdamW, algorithm)
	}
	return &Optimizer{algorithm: algorithm, byTensor: map[*autograd.Tensor]*slot{}}
}

// Algorithm returns the update rule.
func (o *Optimizer) Algorithm() Algorithm { return o.algorithm }

// enter locks the optimizer, lets the host's other threads run meanwhile, and returns the scope for the steps of op.
func (o *Optimizer) enter(s *autograd.Scope, op string) (inner *autograd.Scope, leave func()) {
	s.Block()
	o.lock.Lock()
	o.guard("structure", func() string {
		return fmt.Sprint(len(o.slots), len(o.groups), o.stage != nil, o.paused > 0, o.dropped)
	})
	inner = s.Inner(op)
	inner.NoGrad = true
	return inner, func() {
		o.lock.Unlock()
		inner.Close()
	}
}

// aspect names something of an optimizer that a captured step depends on.
type aspect struct {
	*Optimizer
	name string
}

// guard makes the step that is being captured, if one is, depend on a description of o as it was first used.
// It needs o locked.
func (o *Optimizer) guard(name string, describe func() string) {
	tap.Tell(func(l tap.Listener) {
		first := describe()
		l.Guard(aspect{o, name}, func() bool {
			o.lock.Lock()
			defer o.lock.Unlock()
			return describe() == first
		})
	})
}

// AddGroup adds leaves that share their options. A failed call adds none.
func (o *Optimizer) AddGroup(s *autograd.Scope, parameters []*autograd.Tensor, options Options) {
	defer fault.Name(string(o.algorithm))
	s, leave := o.enter(s, string(o.algorithm))
	defer leave()
	tap.Refuse("the call gives an optimizer parameters")
	options.check()
	options = o.algorithm.accepted(s, options, o.algorithm.Defaults())
	seen := map[*autograd.Tensor]int{}
	for i, p := range parameters {
		name := fmt.Sprintf("params[%d] of group %d", i, len(o.groups))
		if p == nil {
			fault.Raise(fault.Type, "%s must be a tensor, got None", name)
		}
		earlier, twice := seen[p]
		switch spec := p.Spec(); {
		case twice:
			fault.Raise(fault.Value,
				"%s, of shape %v, is given twice: it is also params[%d]; list a tied parameter once",
				name, spec.Shape, earlier)
		case o.byTensor[p] != nil:
			fault.Raise(fault.Value,
				"%s, of shape %v, is given twice: it is also in group %d; list a tied parameter once",
				name, spec.Shape, o.byTensor[p].group)
		case !p.IsLeaf():
			fault.Raise(fault.Value, "%s must be a leaf, but it was computed from a tensor that requires a gradient",
				name)
		}
		seen[p] = i
		o.stage.checkMesh(name, p)
	}
	for _, p := range parameters {
		added := &slot{parameter: p.Retain(), group: len(o.groups), state: map[string]*autograd.Tensor{}}
		o.slots = append(o.slots, added)
		o.byTensor[p] = added
	}
	o.groups = append(o.groups, options)
	o.formBlocks()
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
	tap.Refuse("the call sets an optimizer's options")
	copy(o.groups, o.accepted(s, groups))
}

// accepted returns the options that the groups are to have in place of their own.
func (o *Optimizer) accepted(s *autograd.Scope, groups []Options) []Options {
	o.CheckOptions(groups)
	all := make([]Options, len(groups))
	for i, given := range groups {
		all[i] = o.algorithm.accepted(s, given, o.groups[i])
	}
	return all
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
