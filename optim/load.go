package optim

import (
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/nn"
)

// Load replaces each group's options, and the state with tensors of any layout, named as
// Entry names them. A failed load changes nothing.
//
// What PyTorch does not save may be missing: master weights, SGD's step counts,
// and all of a parameter that took no step.
func (o *Optimizer) Load(s *autograd.Scope, groups []Options, state []nn.Named) {
	defer fault.Name("load_state_dict")
	tap.Refuse("the call loads an optimizer's state")
	inner, leave := o.enter(s, "load_state_dict")
	defer leave()
	groups = o.accepted(s, groups)
	o.placeParameters(inner)
	given := map[string]bool{}
	for _, source := range state {
		given[source.Name] = true
	}
	before, loaded := make([][]string, len(o.slots)), make([][]string, len(o.slots))
	for i, slot := range o.slots {
		before[i] = slices.Collect(maps.Keys(slot.state))
	}
	// Whether a moment exists says whether it has been in use, so a load leaves none besides its own.
	kept := &before
	defer func() {
		for i, slot := range o.slots {
			o.keepOnly(slot, (*kept)[i])
		}
	}()
	targets, sources := []nn.Named(nil), slices.Clip(state)
	for i, slot := range o.slots {
		name := func(key string) string { return Entry{Index: i, Key: key}.Name() }
		has := func(key string) bool { return given[name(key)] }
		options := groups[slot.group]
		if has(velocityKey) {
			// The buffer waits while momentum is off.
			options.Momentum = 1
		}
		o.conform(inner, slot, &options, firstState)
		loaded[i] = o.stateKeys(slot, &options)
		hasStepped := slices.ContainsFunc(loaded[i], has)
		for _, key := range loaded[i] {
			target := slot.state[key]
			targets = append(targets, nn.Named{Name: name(key), Tensor: target})
			switch {
			case has(key):
			case key == stepKey && o.algorithm == SGD && has(velocityKey):
				sources = append(sources, nn.Named{Name: name(key), Tensor: inner.Wrap(stepValue(1))})
			case !hasStepped || key == masterKey || key == stepKey && o.algorithm == SGD:
				fresh := inner.Wrap(firstState(inner, key, slot.parameter, target.Spec()))
				sources = append(sources, nn.Named{Name: name(key), Tensor: fresh})
			}
		}
	}
	nn.Load(s, targets, sources, true)
	copy(o.groups, groups)
	kept = &loaded
}

func (o *Optimizer) keepOnly(slot *slot, keys []string) {
	for key, t := range slot.state {
		if !slices.Contains(keys, key) {
			delete(slot.state, key)
			t.Release()
			o.dropped++
		}
	}
}
