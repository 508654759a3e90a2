package autograd

import (
	"sync/atomic"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/launch"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// A launch by another goroutine spoils a recording, so one failure does not show that work cannot be repeated.
const mostRecordings = 3

// stencil repeats a function of tensors on a device, without running its ops.
type stencil struct {
	apply func(inputs []*dist.Value) []*dist.Value
	pins  []pin
	bytes int
}

// Holds tells the cache what the stencil keeps alive.
func (st *stencil) Holds() (specs []*dist.Spec, bytes int) { return nil, st.bytes }

var (
	stencils   dist.Cache[stencil]
	recordings dist.Cache[atomic.Int32]
	owners     atomic.Uint64
)

// NewOwner returns a name for a function that is given to Repeat.
func (machinery) NewOwner() uint64 { return owners.Add(1) }

// MayRepeat reports whether nothing in a scope has to hear of each op.
func (machinery) MayRepeat(s *Scope) bool {
	return s.NoGrad && s.Traces == nil && s.Recorder == nil && s.Creation == nil && s.Policy == bridge.PolicyAuto &&
		!s.CheckReplicas && !tap.IsCapturing() && dry.Current() == nil
}

// Repeat returns work(inputs), whose results the caller holds. Any of those tensors may be nil. On a device that runs
// programs, it runs work once for each kind of input, and from then on adds the same primitives as one call.
// So work must depend only on its owner, the key and the tensors that it is given, and must have no effects but checks.
func (m machinery) Repeat(
	s *Scope, owner uint64, key []byte, inputs []*Tensor, work func([]*Tensor) []*Tensor,
) []*Tensor {
	if !m.MayRepeat(s) {
		return work(inputs)
	}
	given, k := make([]*dist.Value, len(inputs)), dist.Key{Owner: owner, Specs: make([]*dist.Spec, len(inputs))}
	defer releaseValues(given)
	key, device := append(key, prim.Options()), tensor.CPU
	for i, t := range inputs {
		if t != nil {
			given[i] = t.Value()
			k.Specs[i], device, key = given[i].Spec, given[i].Device(), append(key, byte(t.peek().pinned))
		}
	}
	k.Extra = values.DescribeForStencil(key, given)
	if k.Extra == nil {
		return work(inputs)
	}
	launch.StartIfLong(&s.Settings, device)
	if st := stencils.Get(&k); st != nil {
		if results := st.apply(given); results != nil {
			return wrapAll(s, results, st.pins)
		}
		return work(inputs)
	}
	failures := recordings.Get(&k)
	if failures != nil && failures.Load() >= mostRecordings {
		return work(inputs)
	}
	results, st := recordStencil(s, inputs, given, work)
	switch {
	case st.apply != nil:
		stencils.Put(&k, st)
	case failures == nil:
		recordings.Put(&k, new(atomic.Int32))
	default:
		failures.Add(1)
	}
	return results
}

func recordStencil(
	s *Scope, inputs []*Tensor, given []*dist.Value, work func([]*Tensor) []*Tensor,
) (results []*Tensor, st *stencil) {
	st = &stencil{}
	var made []*dist.Value
	st.apply, st.bytes = values.RecordStencil(given, func(standIns []*dist.Value) []*dist.Value {
		handles := wrapAll(s, standIns, pinsOf(inputs))
		defer ReleaseAll(handles)
		results = work(handles)
		made = make([]*dist.Value, len(results))
		for i, t := range results {
			if t != nil {
				made[i] = t.Value()
			}
		}
		return made
	})
	releaseValues(made)
	st.pins = pinsOf(results)
	return results, st
}

func pinsOf(tensors []*Tensor) []pin {
	pins := make([]pin, len(tensors))
	for i, t := range tensors {
		if t != nil {
			pins[i] = t.peek().pinned
		}
	}
	return pins
}

// wrapAll takes over the holds on values, and the caller holds the tensors.
func wrapAll(s *Scope, all []*dist.Value, pins []pin) []*Tensor {
	tensors, free := make([]*Tensor, len(all)), s.Nest()
	for i, v := range all {
		if v != nil {
			tensors[i] = free.Wrap(v)
			tensors[i].pinned = pins[i]
		}
	}
	return tensors
}

func releaseValues(all []*dist.Value) {
	for _, v := range all {
		v.Release()
	}
}
