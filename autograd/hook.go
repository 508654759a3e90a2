package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Callback is a user's function on tensors, in any language. It runs on the
// goroutine that made the call. Whoever stores one retains it.
type Callback interface {
	bridge.Payload
	// Call takes over the holds on args, and the caller takes over those on the results. Either may hold nil.
	Call(s *Scope, args []*Tensor) []*Tensor
}

// Func is a Callback written in Go. It may keep its arguments and what it makes
// from them: they last as long as the user's scope, or with none, until collected.
type Func func(args []*Tensor) []*Tensor

// Retain does nothing.
func (Func) Retain() {}

// Release does nothing.
func (Func) Release() {}

// Call runs the function.
func (f Func) Call(s *Scope, args []*Tensor) []*Tensor {
	if owner := s.usersOwner(); owner != nil {
		during := s.Nest()
		during.Owning, during.sweeper = true, &sweeper{}
		defer owner.inherit(during)
		for _, t := range args {
			if t != nil {
				during.adopt(t)
			}
		}
	}
	return s.aliases(f(args))
}

// CallUser runs a callback on handles of its own. The scope, which must be Owning, takes the results.
func (s *Scope) CallUser(callback Callback, args ...*Tensor) []*Tensor {
	user := s.ForUser()
	defer user.Close()
	given, during := user.aliases(args), new(Tensor)
	defer during.Release()
	for _, t := range given {
		if t != nil {
			t.markArgument(during)
		}
	}
	results := s.Own(callback.Call(user, given))
	// A result may be in a buffer that the callback's next run fills again.
	s.copyBorrowed(results...)
	return results
}

type hook struct {
	slot     int
	callback Callback
}

// RegisterHook has backward call the callback with t's gradient. A tensor that
// it returns replaces the gradient. Calling remove takes the hook off again.
func (t *Tensor) RegisterHook(callback Callback) (remove func()) {
	defer fault.Name("register_hook")
	st := t.acquire()
	defer st.release()
	n, h := st.node, &hook{st.slot, callback}
	if n == nil {
		fault.Raise(fault.Autograd, "the tensor does not require a gradient, so the hook would never run%s",
			st.whyNoNode())
	}
	callback.Retain()
	n.lock.Lock()
	defer n.lock.Unlock()
	n.hooks = append(n.hooks, h)
	return func() {
		n.lock.Lock()
		defer n.lock.Unlock()
		if i := slices.Index(n.hooks, h); i >= 0 {
			n.hooks = slices.Delete(n.hooks, i, i+1)
			callback.Release()
		}
	}
}

// runHooks passes the gradient of one result through its hooks, placing what each returns.
func (s *Scope) runHooks(e edge, g *Tensor) *Tensor {
	var callbacks []Callback
	e.node.lock.Lock()
	for _, h := range e.node.hooks {
		if h.slot == e.slot {
			h.callback.Retain()
			defer h.callback.Release()
			callbacks = append(callbacks, h.callback)
		}
	}
	e.node.lock.Unlock()
	for _, callback := range callbacks {
		if results := s.CallUser(callback, g); len(results) > 0 && results[0] != nil {
			g = s.place(e, e.spec(), []*Tensor{
				s.admit("hook", "result", results[0], "the gradient", g.Spec(), e.device()),
			})
		}
	}
	return g
}

// admit passes a gradient that the user supplied through the casting layer,
// beside the tensor that it belongs to, and gives it that tensor's dtype and device.
func (s *Scope) admit(op, name string, g *Tensor, ownerName string, owner *dist.Spec, device tensor.Device) *Tensor {
	defer fault.Name(op)
	given := g.acquire()
	operands := []bridge.Operand{
		{Name: ownerName, Spec: owner}, {Name: name, Spec: given.value.Spec, Value: given.value},
	}
	defer given.node.release()
	defer bridge.Release(operands)
	if spec := given.value.Spec; !spec.Shape.Equal(owner.Shape) {
		fault.Raise(fault.Value, "%s must have the shape of %s, %v, got %v", name, ownerName, owner.Shape, spec.Shape)
	} else if !spec.DType.IsFloat() {
		fault.Raise(fault.Type, "%s must have the dtype of %s, %v, got %v", name, ownerName, owner.DType, spec.DType)
	}
	aloud := s.Settings
	aloud.Quiet = false
	convert(&aloud, op, operands)
	settings.AdmitMove(&aloud, op, name, given.value.Device(), ownerName, device)
	given.value = operands[1].Value
	return s.moveTo(s.fit(s.handle(given.retain()), owner), device, "gradient")
}
