package optim

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/tensor"
)

const (
	stepKey     = "step"
	masterKey   = "master_weight"
	velocityKey = "momentum_buffer"
)

// Entry is one tensor of an optimizer's state.
type Entry struct {
	// Index counts the parameters through all the groups.
	Index int
	Group int
	// Key is "step", which is a dense 0-d int64, or names a tensor of the parameter's shape.
	Key    string
	Tensor *autograd.Tensor
}

// Name returns the entry's key in a flat state dict, such as "state.0.exp_avg".
func (e Entry) Name() string { return fmt.Sprintf("state.%d.%s", e.Index, e.Key) }

// State returns the live tensors of the state, which the optimizer holds, those that no step
// has used included. Writing to one changes the state. It moves no data unless a parameter has moved.
func (o *Optimizer) State(s *autograd.Scope) []Entry {
	defer fault.Name("state_dict")
	s, leave := o.enter(s, "state_dict")
	defer leave()
	return o.entries(s)
}

func (o *Optimizer) entries(s *autograd.Scope) (entries []Entry) {
	o.placeParameters(s)
	for i, slot := range o.slots {
		options := &o.groups[slot.group]
		o.beginMomentum(slot)
		o.conform(s, slot, options, firstState)
		for _, key := range o.stateKeys(slot, options) {
			slot.state[key].MarkOptimized(autograd.Optimized{
				Parameter: slot.parameter, Movable: o.stage != nil && o.stage.BalancedSaveLoad,
			})
			entries = append(entries, Entry{i, slot.group, key, slot.state[key]})
		}
	}
	return entries
}

// beginMomentum has SGD count its steps anew if momentum has just been turned on,
// since the first step with it is not dampened.
func (o *Optimizer) beginMomentum(slot *slot) {
	count := slot.state[stepKey]
	if o.algorithm == SGD && o.groups[slot.group].Momentum != 0 && count != nil && slot.state[velocityKey] == nil {
		tap.Unheard(func() { count.Replace(stepValue(0)) })
	}
}

// stateKeys lists the step count, the moments, and last any master weights.
func (o *Optimizer) stateKeys(slot *slot, options *Options) []string {
	if o.algorithm == own {
		return nil
	}
	keys := append([]string{stepKey}, o.algorithm.moments(options)...)
	if slot.parameter.Spec().DType.IsHalf() {
		keys = append(keys, masterKey)
	}
	return keys
}

// stateLayout returns the layout of the slot's state, with the parameter's dtype.
func (o *Optimizer) stateLayout(slot *slot) *dist.Spec {
	if o.stage == nil {
		return slot.parameter.Spec()
	}
	return o.stage.cut(slot.parameter.Spec())
}

// conform makes the state that is missing, and moves the rest to where the parameter now is.
func (o *Optimizer) conform(s *autograd.Scope, slot *slot, options *Options, first stateMaker) {
	layout, device := o.stateLayout(slot), slot.parameter.Device()
	spec := dist.DenseSpec(layout.DType.Compute(), layout.Shape).On(layout.Mesh, layout.Placements)
	keys := o.stateKeys(slot, options)
	// State that is made now is there for every later step, so it is no part of a captured one.
	tap.Unheard(func() {
		for _, key := range keys {
			switch t := slot.state[key]; {
			case t == nil:
				slot.state[key] = autograd.Default.Wrap(first(s, key, slot.parameter, spec))
				slot.forgetAfterDryRun(key)
			case key == stepKey:
			case t.Device() == tensor.Meta && device != tensor.Meta:
				// The parameter has been built since, and starts afresh.
				t.Replace(first(s, key, slot.parameter, spec))
				slot.state[stepKey].Replace(stepValue(0))
			default:
				relocateState(s, slot, key, t, spec)
				if t.Device() != device && device != tensor.Meta {
					nn.Move(s, []*autograd.Tensor{t}, device)
				}
				tape.NoteState(t)
			}
		}
	})
	tap.Tell(func(l tap.Listener) {
		for _, key := range keys {
			l.Kept(slot.state[key])
		}
	})
}

func (slot *slot) forgetAfterDryRun(key string) {
	if log := dry.Current(); log != nil {
		tape.KeepAsState(slot.state[key])
		log.OnStop(func() {
			slot.state[key].Release()
			delete(slot.state, key)
		})
	}
}

func relocateState(s *autograd.Scope, slot *slot, key string, t *autograd.Tensor, spec *dist.Spec) {
	if t.Spec().Equal(spec) {
		return
	}
	isWritten := key != masterKey && holdsMoreThanZeros(s, t)
	if !t.Spec().Shape.Equal(spec.Shape) {
		// The parameter was squeezed or unsqueezed in place.
		tape.TakeShape(s, t, op.Reshape(s, t, spec.Shape))
	}
	s.Relocate("", t, spec)
	moved, count := t.Value(), slot.state[stepKey].Value()
	defer moved.Release()
	defer count.Release()
	// Unused state may have been made earlier in one process alone, for a state_dict, and the others make theirs now.
	if count.Shard(0).Item().Int() == 0 && !isWritten {
		values.ForgetOrigin(moved)
	}
}

// holdsMoreThanZeros looks only at dense state, which one process may read alone.
func holdsMoreThanZeros(s *autograd.Scope, t *autograd.Tensor) bool {
	if t.Spec().IsDist() || t.Device() == tensor.Meta {
		return false
	}
	found := s.Read("", op.Any(s, t))
	defer found.Release()
	return found.Item().Bits() != 0
}

type stateMaker func(s *autograd.Scope, key string, parameter *autograd.Tensor, spec *dist.Spec) *dist.Value

// stateToUpdate is firstState for a step. On XLA all of it is a buffer of zeros, so that the first step has the
// programs of the later ones. The update takes the weights in place of a master that is stale.
func stateToUpdate(s *autograd.Scope, key string, parameter *autograd.Tensor, spec *dist.Spec) *dist.Value {
	if device := parameter.Device(); key != stepKey && device != tensor.CPU && device != tensor.Meta {
		return values.Zeros(spec, device)
	}
	return firstState(s, key, parameter, spec)
}

func firstState(s *autograd.Scope, key string, parameter *autograd.Tensor, spec *dist.Spec) *dist.Value {
	switch key {
	case stepKey:
		return stepValue(0)
	case masterKey:
		master := s.Converted("", parameter, spec)
		// One process alone may have made it early, for a state_dict, and the update replaces what is stale.
		values.ForgetOrigin(master)
		return master
	default:
		// These zeros take no memory until a step writes to them.
		return values.Uniform(spec, tensor.IntScalar(0), parameter.Device())
	}
}

func stepValue(step int) *dist.Value {
	return dist.Uniform(dist.DenseSpec(tensor.Int64, tensor.Shape{}), tensor.IntScalar(int64(step)))
}
