package autograd

import (
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/tensor"
)

// Tensor is a handle on a dense or distributed value, and on its place in the
// graph. A write points the handle at a new value and changes no other handle.
// Goroutines may share one.
type Tensor struct {
	lock sync.Mutex
	state
	// sharers counts the holders beyond the first.
	sharers atomic.Int32
	// parameter is set on a leaf that stays pinned even when it is frozen.
	parameter  bool
	isFromHost bool
	born       Epoch
	scope      *Scope
	grad       *Tensor
	extras     *extras
	ties       *ties
}

// state is what a Tensor points at. Whoever has a state from acquire holds its value and node.
type state struct {
	value *dist.Value
	edge
	pinned pin
	// cutOff is set if the value would have had a node but for a Go program's NoGrad scope. Only errors read it.
	cutOff bool
}

func (s state) retain() state {
	s.value.Retain()
	s.node.retain()
	return s
}

func (s state) release() {
	s.value.Release()
	s.node.release()
}

// Wrap returns a tensor that takes over the caller's hold on v.
func (s *Scope) Wrap(v *dist.Value) *Tensor { return s.handle(state{value: v}) }

// newTensor returns a tensor that no scope has adopted yet.
func newTensor(v *dist.Value) *Tensor {
	t := &Tensor{born: Epoch(epoch.Load())}
	t.value = v
	return t
}

// handle returns a tensor that takes over a state.
func (s *Scope) handle(st state) *Tensor {
	t := newTensor(st.value)
	t.edge, t.pinned, t.cutOff = st.edge, st.pinned, st.cutOff
	if s.sweeper != nil {
		s.sweeper.made.Add(weightOf(st.value, cheapResultBytes))
	}
	s.adopt(t)
	return t
}

func (t *Tensor) acquire() state {
	t.touch()
	t.lock.Lock()
	if t.value == nil {
		t.lock.Unlock()
		raiseReleased()
	}
	st := t.retain()
	if t.ties != nil {
		t.ties.unread = false
	}
	if st.pinned >= stored && t.extras != nil && t.extras.provenance != nil {
		values.SetNote(st.value, t.extras.provenance)
	}
	t.lock.Unlock()
	return st
}

// peek returns the state without a hold, so only its metadata may be used.
func (t *Tensor) peek() state {
	t.lock.Lock()
	st := t.state
	t.lock.Unlock()
	if st.value == nil {
		raiseReleased()
	}
	return st
}

func raiseReleased() {
	fault.Raise(fault.Handle,
		"the tensor was released, or its scope was closed; use Keep for a tensor that must outlive its scope")
}

// Value returns the current value, which the caller must release.
func (t *Tensor) Value() *dist.Value {
	st := t.acquire()
	st.node.release()
	return st.value
}

// Spec returns the tensor's dtype, shape and layout.
func (t *Tensor) Spec() *dist.Spec { return t.peek().value.Spec }

// IsSmall reports whether releasing t, which no other goroutine has yet, would free next to nothing.
func (t *Tensor) IsSmall() bool {
	return t.node == nil && t.value.Spec.Bytes() < pool.MinBytes && t.value.Device() == tensor.CPU
}

// Retain adds a holder, and returns t.
func (t *Tensor) Retain() *Tensor {
	t.sharers.Add(1)
	return t
}

// Release removes a holder. After the last, the tensor frees what it points at
// and raises an error when used. A nil tensor has no holders.
func (t *Tensor) Release() {
	if t == nil || t.sharers.Add(-1) != -1 {
		return
	}
	t.lock.Lock()
	st, grad, more := t.state, t.grad, t.extras
	t.state, t.grad, t.ties = state{}, nil, nil
	t.lock.Unlock()
	st.release()
	grad.Release()
	if more != nil {
		more.moved.Release()
		more.frozen.release()
		if g := more.gatherer(); g != nil {
			g.Forget()
		}
	}
}

// ReleaseAll releases each tensor.
func ReleaseAll(tensors []*Tensor) {
	for _, t := range tensors {
		t.Release()
	}
}

// Alias returns another handle, in this scope, on t's value and place in the graph. It keeps nil.
func (s *Scope) Alias(t *Tensor) *Tensor {
	if t == nil {
		return nil
	}
	alias := s.handle(t.acquire())
	if s.Recorder != nil {
		s.Recorder.Aliased(alias, t)
	}
	return alias
}

func (s *Scope) aliases(tensors []*Tensor) []*Tensor {
	all := make([]*Tensor, len(tensors))
	for i, t := range tensors {
		all[i] = s.Alias(t)
	}
	return all
}

// RequiresGrad reports whether backward reaches t.
func (t *Tensor) RequiresGrad() bool { return t.peek().node != nil }

// IsLeaf reports whether t was not computed from a tensor that requires a gradient.
func (t *Tensor) IsLeaf() bool {
	n := t.peek().node
	return n == nil || n.leaf != nil
}

// SetRequiresGrad says whether backward should give the leaf t a gradient.
func (t *Tensor) SetRequiresGrad(on bool) {
	defer fault.Name("requires_grad")
	t.touch()
	t.change(func() {
		switch spec := t.value.Spec; {
		case on == (t.node != nil):
		case on && !spec.DType.IsFloat():
			fault.Raise(fault.Type, "requires_grad needs a floating-point tensor, got %v", spec.DType)
		case on:
			t.edge, t.pinned = edge{node: t.leafNode(t.pinned.seen(spec))}, max(t.pinned, inPlace)
		case t.node.leaf == nil:
			fault.Raise(fault.Autograd, "requires_grad can be turned off on a leaf only; use detach")
		default:
			if t.node.leaf == t {
				t.more().frozen = t.node
			} else {
				t.node.release()
			}
			t.edge = edge{}
			if !t.parameter && t.pinned == inPlace {
				t.pinned = unpinned
			}
		}
	})
}

// leafNode returns the node that t had before it was frozen, or else a new one. It needs t locked.
func (t *Tensor) leafNode(spec *dist.Spec) *node {
	if t.extras == nil || t.extras.frozen == nil {
		return newLeaf(t, spec)
	}
	n := t.extras.frozen
	n.lock.Lock()
	defer n.lock.Unlock()
	n.outputs[0], n.device, t.extras.frozen = spec, t.value.Device(), nil
	return n
}

// markParameter has the planner keep t in place, whether or not it requires a gradient.
func (t *Tensor) markParameter() {
	t.change(func() { t.parameter, t.pinned = true, max(t.pinned, inPlace) })
}

// change runs fn, which must not use t's methods, with t locked.
func (t *Tensor) change(fn func()) {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.value == nil {
		raiseReleased()
	}
	fn()
}
