package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

var (
	values   = dist.Internal(friend.Key{})
	settings = bridge.Internal(friend.Key{})
)

// Internal serves meshcast's own packages.
func Internal(friend.Key) machinery { return machinery{} }

type machinery struct{}

// Builtin returns the record of a built-in op, also before it is registered. Call it only during initialisation.
func (machinery) Builtin(name string) *Op { return builtin(name) }

// WriteOver is Call.Overwrite for a record.
func (machinery) WriteOver(c *Call, op *Op, args ...any) *Tensor { return c.overwrite(op, args...) }

// SetForm gives the op that is being defined its local form: a kernel that uses only views, the stream's
// methods and primitives, and so runs on any device. Call it after the kernel is set.
func (machinery) SetForm(d *Def, form dist.Kernel) { d.work.Form = form }

// Continues has the op that is being defined count as part of the launch before it.
func (machinery) Continues(d *Def) { d.work.Continues = true }

// MakesViews says that the results of the call that is being defined lie in its first operand's memory.
func (machinery) MakesViews(d *Def) { d.work.View = true }

// HandsOn says that the results of the view that is being defined are its operands after the first, as they are.
func (machinery) HandsOn(d *Def) { d.handsOn = true }

// Repeats says that the op that is being defined comes many times in a row, with the same work for each rank.
func (machinery) Repeats(d *Def) { d.work.Repeats = true }

// FixLayouts gives the op results with the given layouts, and has its operands stay where they are.
func (machinery) FixLayouts(d *Def, results ...*dist.Spec) { d.fixLayouts(results) }

// WorkOn has the creators in a scope for steps make their results on a device.
func (machinery) WorkOn(s *Scope, device tensor.Device) { s.workOn(device) }

// MoveTo returns t on the device of a tensor that it is to be written to, or t itself if it is there.
func (machinery) MoveTo(s *Scope, t *Tensor, device tensor.Device) *Tensor {
	return s.moveTo(t, device, "value")
}

// Template returns zeros that take no memory, with the shape, dtype and layout of t, on a device.
func (machinery) Template(s *Scope, t *Tensor, device tensor.Device) *Tensor {
	return s.uniformOn(device, t.Spec(), 0)
}

// Copy returns t in buffers of its own, outside the graph.
func (machinery) Copy(s *Scope, t *Tensor) *Tensor {
	return s.Apply(nil, ownCopy, []bridge.Arg{{Object: t}})[0]
}

// Draw returns the seed and the number of a generator's next draw, as operands for an op.
func (machinery) Draw(s *Scope, generator *random.Generator) (seed, number any) {
	seed, number, _ = machinery{}.DrawFor(s, generator, 0)
	return seed, number
}

func nextDraw(s *Scope, generator *random.Generator) (draw random.Draw) {
	if dry.Current() == nil {
		draw = s.Creation.Next(generator)
	}
	return draw
}

func asOperands(s *Scope, generator *random.Generator, draw random.Draw) (seed, number any) {
	seed, number = int64(draw.Seed), int64(draw.Number)
	if tap.Any() {
		tap.Tell(func(l tap.Listener) {
			first, second := l.Drew(generator, draw)
			seed, number = s.Wrap(first), s.Wrap(second)
		})
	}
	return seed, number
}

// Update runs an op whose results become the values of its first arguments, which are distinct tensors in the
// results' layouts. The kernel is told that it may overwrite them if nothing else holds any of them.
func (machinery) Update(s *Scope, op *Op, count int, args []bridge.Arg) { s.update(op, count, args) }

// Unshare gives t buffers that nothing else holds, so that an Update need not allocate. No reader can tell.
func (machinery) Unshare(s *Scope, t *Tensor) { s.unshare(t) }

// Consume is Apply for a call after which its first argument is needed no more.
func (machinery) Consume(s *Scope, op *Op, args []bridge.Arg) []*Tensor {
	first, _ := args[0].Object.(*Tensor)
	return s.apply(nil, op, args, writes{target: first})
}

// Within names the op on whose behalf a scope's ops run.
func (machinery) Within(s *Scope, op string) { s.within = op }

// Pin sets how the planner treats t, which no other goroutine has, to what a tap.Call recorded.
func (machinery) Pin(t *Tensor, pinned uint8) { t.pinned = pin(pinned) }

// StoreGrad replaces a leaf's gradient, and takes over the caller's hold on the new one.
func (machinery) StoreGrad(leaf, grad *Tensor) { leaf.storeGrad(grad) }

// Traits returns a test of whether a tensor is as t is now, in all that a captured step depends on but its elements.
func (machinery) Traits(t *Tensor) (same func(other *Tensor) bool) {
	want := t.traits()
	return func(other *Tensor) bool {
		got := other.traits()
		return got.spec.Equal(want.spec) && got.plainTraits == want.plainTraits && slices.Equal(got.hooks, want.hooks)
	}
}

type traits struct {
	plainTraits
	spec  *dist.Spec
	hooks []*hook
}

type plainTraits struct {
	device             tensor.Device
	pinned             pin
	requiresGrad, leaf bool
	keepsUnrounded     bool
	reducer            Reducer
}

func (t *Tensor) traits() traits {
	st := t.peek()
	found := traits{spec: st.value.Spec}
	found.plainTraits = plainTraits{
		device: st.value.Device(), pinned: st.pinned, reducer: t.Reducer(),
		requiresGrad: st.node != nil, leaf: st.node == nil || st.node.leaf != nil,
		keepsUnrounded: values.KeepsUnrounded(st.value),
	}
	if st.node != nil {
		st.node.lock.Lock()
		defer st.node.lock.Unlock()
		found.hooks = slices.Clone(st.node.hooks)
	}
	return found
}

// Rule returns the signatures of an op for arguments that are on a mesh. One that expands has none,
// unless it always does and states a rule all the same.
func (machinery) Rule(op *Op, args []bridge.Arg, mesh *dist.Mesh) []dist.Signature {
	f := frames.Get().(*frame)
	defer f.finish()
	f.call.Bind(&bridge.Signature{Name: op.Name, Params: op.Params}, args)
	f.states = acquireOperands(f.states, f.call.Operands)
	var signatures []dist.Signature
	for _, s := range f.plan(op, mesh).signatures {
		var in dist.Placements
		for i, o := range f.call.Operands {
			if o.Value != nil {
				in = append(in, s.In[i])
			}
		}
		signatures = append(signatures, dist.Signature{In: in, Out: s.Out})
	}
	return signatures
}

// Lose makes tensors raise an error when they are used, after an update that stopped half way.
func (machinery) Lose(tensors []*Tensor, recovered any) {
	failure := "an update failed half way (" + fault.From(recovered).Error() + ")"
	for _, t := range tensors {
		t.Replace(values.Lost(t.Spec(), failure))
	}
}

// RaiseIfSpoiled raises the fault, found earlier on a device, that left t without values.
func (machinery) RaiseIfSpoiled(t *Tensor) { values.RaiseIfSpoiled(t.peek().value) }

// Given returns the caller's own tensor for an operand of an op that is expanding, to write to.
// It returns nil for None, and when recompute runs the op for a second time.
func (machinery) Given(c *Call, operand int) *Tensor {
	given, _ := c.expanding.call.Operands[operand].Tensor.(*Tensor)
	if c.repeats() {
		return nil
	}
	return given
}
