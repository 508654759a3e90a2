package optim

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// Step updates each parameter that has a gradient. It never changes a tensor that was saved, copied or exported before.
//
// All that may fail comes before the first write, and fails in every process, so a failed step changes nothing.
// If a device or another process is lost after that, the parameters raise an error when they are used.
func (o *Optimizer) Step(s *autograd.Scope) {
	op := string(o.algorithm) + ".step"
	defer fault.Name(op)
	s, leave := o.enter(s, op)
	defer leave()
	if s.Recorder != nil {
		// A program for inference cannot hold an update.
		s.Recorder.Bypassed(op)
	}
	tape.CheckContext(s)
	s.Interrupt, s.Recorder = nil, nil
	o.gatherings.clear(dry.Current())
	o.placeParameters(s)
	o.flush(s)
	if o.algorithm == own {
		o.readyGradients(s, op)
		return
	}
	var updates [][]update
	var parameters []*autograd.Tensor
	var meshes []*dist.Mesh
	settings := o.settings(s)
	for _, bucket := range o.updatedTogether(o.withGrads()) {
		updates = append(updates, nil)
		for _, slot := range bucket {
			u := o.prepare(s, slot, settings[slot.group])
			u.first = parameters == nil
			updates[len(updates)-1] = append(updates[len(updates)-1], u)
			parameters = append(parameters, slot.parameter)
			if !slices.ContainsFunc(meshes, slot.parameter.Spec().Mesh.Equal) {
				meshes = append(meshes, slot.parameter.Spec().Mesh)
			}
		}
	}
	launch.BeforeUpdate(&s.Settings, op, meshes, func() int { return makeRoom(s, updates) })
	defer func() {
		if recovered := recover(); recovered != nil {
			tape.Lose(parameters, recovered)
			panic(recovered)
		}
	}()
	for _, bucket := range updates {
		o.updateBucket(s, bucket)
	}
	if !tap.IsCapturing() {
		// So the update is a program of its own, and runs while the host makes the next step.
		launch.StartDevices(&s.Settings)
	}
}

// updatedTogether groups the slots whose new weights are gathered together.
func (o *Optimizer) updatedTogether(slots []*slot) [][]*slot {
	if o.stage == nil {
		return slices.Collect(slices.Chunk(slots, 1))
	}
	return o.buckets(slots)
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

// settings returns each group's options as a tensor, so that new ones need no new plan or program.
func (o *Optimizer) settings(s *autograd.Scope) []*autograd.Tensor {
	// In Python, the options arrive only as a replay begins, so it guards this itself.
	if s.Host == nil {
		o.guard("moments", func() (text string) {
			for i := range o.groups {
				text += fmt.Sprint(o.algorithm.moments(&o.groups[i]))
			}
			return text
		})
	}
	all := make([]*autograd.Tensor, len(o.groups))
	for group := range all {
		v := o.groups[group].asValue(o.algorithm)
		all[group] = s.Wrap(v)
		tap.Tell(func(l tap.Listener) {
			l.Made(v, all[group], func() *dist.Value { return o.Options()[group].asValue(o.algorithm) })
		})
	}
	return all
}

// update is a parameter's step, ready to run.
type update struct {
	parameter *autograd.Tensor
	layout    *dist.Spec
	// state has the moments, and last any master weights.
	state          []*autograd.Tensor
	count, next    *autograd.Tensor
	grad, settings *autograd.Tensor
	// first marks the update that counts as the launch of them all.
	first bool
}

// prepare does all of a parameter's step that changes nothing.
func (o *Optimizer) prepare(s *autograd.Scope, slot *slot, settings *autograd.Tensor) update {
	options, p := &o.groups[slot.group], slot.parameter
	o.beginMomentum(slot)
	o.conform(s, slot, options, stateToUpdate)
	u := update{parameter: p, layout: o.stateLayout(slot), count: slot.state[stepKey], settings: settings}
	for _, key := range o.stateKeys(slot, options)[1:] {
		u.state = append(u.state, slot.state[key])
		if slot.state[key].Device() != p.Device() {
			fault.Raise(fault.Device, "a parameter is on %v but its state is on %v; materialize the module first",
				p.Device(), slot.state[key].Device())
		}
	}
	held := s.Own([]*autograd.Tensor{p.Grad()})[0]
	if held == nil {
		fault.Raise(fault.Autograd, "another thread cleared a gradient during the step")
	}
	u.grad = tape.MoveTo(s, s.MoveLike(tape.Unrounded(s, held), u.layout), p.Device())
	u.next = apply(s, nextCount, u.count)[0]
	return u
}

// makeRoom gives what will be overwritten buffers of its own, and returns the most that one bucket needs besides.
func makeRoom(s *autograd.Scope, buckets [][]update) (bytes int) {
	for _, bucket := range buckets {
		// A gradient may need a row-major copy, and a cut parameter is packed, gathered and unpacked.
		needed := 0
		for _, u := range bucket {
			written := u.state
			if u.parameter.Device() != tensor.CPU {
				for _, t := range append([]*autograd.Tensor{u.parameter, u.grad}, u.state...) {
					tape.RaiseIfSpoiled(t)
				}
				continue
			} else if spec := u.parameter.Spec(); spec.SameLayout(u.layout) {
				written = append(written[:len(written):len(written)], u.parameter)
				needed = max(needed, values.HeldBytes(spec))
			} else {
				needed += 3 * values.HeldBytes(spec)
			}
			// Under a capture, the copies are the update's own.
			for i := 0; i < len(written) && !tap.IsCapturing(); i++ {
				tape.Unshare(s, written[i])
			}
		}
		bytes = max(bytes, needed)
	}
	return bytes
}

// updateBucket updates the part of each parameter that a rank has state for, and gathers the parts together.
func (o *Optimizer) updateBucket(s *autograd.Scope, bucket []update) {
	s = s.Inner("")
	defer s.Close()
	var cut []*autograd.Tensor
	var parts []move
	for _, u := range bucket {
		weights := s.MoveLike(u.parameter, u.layout)
		written := append([]*autograd.Tensor{weights}, u.state...)
		args := bridge.PackAll([]any{weights, u.state, u.grad, u.next, u.settings, string(o.algorithm), u.first})
		tape.Update(s, updateWeights, len(written), args)
		u.count.Replace(u.next.Value())
		if job.Checked && !u.layout.IsDist() && !tap.IsCapturing() {
			o.signUpdate(u)
		}
		if weights != u.parameter {
			cut, parts = append(cut, u.parameter), append(parts, move{weights, u.parameter.Spec()})
		}
	}
	if len(parts) > 0 {
		for i, whole := range s.Own(startJourney(s, o.stage.dim(), parts).finish(s)) {
			cut[i].Replace(whole.Value())
		}
	}
}

// signUpdate leaves the step's name on a dense parameter. Processes may update those on their own, so
// one that skips a step is noticed only when its weights meet a mesh.
func (o *Optimizer) signUpdate(u update) {
	weights, count := u.parameter.Value(), u.count.Value()
	defer weights.Release()
	defer count.Release()
	values.NameWriter(weights, fmt.Sprintf("call %d of %s.step", count.Shard(0).Item().Int(), o.algorithm))
}

// nextCount adds one to a step count, which stays on the host. That is too little to count as a launch.
var nextCount = &autograd.Op{
	Name: "next_count", Params: []bridge.Param{{Name: "count"}},
	Define: func(d *autograd.Def) {
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, stepValue(r.Gather(r.In[0]).Item().Int()+1)) })
	},
}
