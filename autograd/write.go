package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/tensor"
)

// ApplyInPlace runs an op and makes the result the new value of its first
// argument, which keeps its shape, dtype and layout. A pending sum becomes replicated.
// Only squeeze and expand_dims give it their result's shape and layout.
func (s *Scope) ApplyInPlace(op *Op, args []bridge.Arg) {
	defer fault.Name(s.nameOf(op.Name))
	var target *Tensor
	if len(args) > 0 {
		target, _ = args[0].Object.(*Tensor)
	}
	if target == nil || op.Results != 0 {
		fault.Raise(fault.Type, "writing in place needs a tensor as the first argument, and an op with one result")
	}
	target.touchDry()
	if !s.mayWrite(op, args, target) {
		return
	}
	name, before := op.Params[0].Name, target.peek()
	if !s.NoGrad && before.node != nil && before.node.leaf != nil {
		fault.Raise(fault.Autograd, "%s is a leaf that requires a gradient, so it can be written only under no_grad",
			name)
	}
	steps := s.Nest()
	steps.Owning, steps.within, steps.Recorder = true, s.nameOf(op.Name), nil
	defer steps.Close()
	if changesAxes(op) {
		steps.changeAxes(target, op, args)
	} else {
		steps.write(target, op, args, before.value)
	}
	if s.Recorder != nil {
		s.Recorder.Wrote(op, slices.Clone(args), before.value)
	}
}

// write is the work of ApplyInPlace, in a scope for steps. It reads only the metadata of the value before.
func (s *Scope) write(target *Tensor, op *Op, args []bridge.Arg, before *dist.Value) {
	target.refuseIfDequantized()
	if before.Spec.IsDist() {
		target.forgetGathered()
	}
	name, want := op.Params[0].Name, before.Spec
	if op.Params[len(op.Params)-1].Kind == bridge.KindIndex {
		s.separateSlices(target, want.Bytes())
	}
	result := s.apply(nil, op, args, writes{target: target, asStored: s.NoGrad})[0]
	switch got := result.Spec(); {
	case !got.Shape.Equal(want.Shape):
		fault.Raise(fault.Value, "%s has shape %v, so it cannot take a result of shape %v in place",
			name, want.Shape, got.Shape)
	case kindOf(got.DType) != kindOf(want.DType):
		fault.Raise(fault.Type, "%s has dtype %v, so it cannot take a result of dtype %v in place",
			name, want.DType, got.DType)
	case got.DType != want.DType:
		result = s.run(asTypeOp, result, want.DType)
	}
	s.assign(target, s.moveTo(s.MoveLike(result, reduced(want)), before.Device(), "value"))
}

func (c *Call) overwrite(op *Op, args ...any) *Tensor {
	f, packed := c.expanding, bridge.PackAll(append([]any{c.In(0)}, args...))
	if f.target == nil {
		return c.Apply(nil, op, packed)[0]
	}
	if !f.target.Spec().IsDist() {
		c.unshardAll(packed[1:])
	}
	// These two holds would make the target look shared.
	c.Tensor(0).Release()
	f.call.Operands[0].Value.Release()
	f.call.Operands[0].Value, packed[0].Object = nil, f.target
	return c.apply(nil, op, packed, writes{target: f.target})[0]
}

// Consume is a gradient formula's last use of operand 0. It runs an op whose first
// argument is that operand, and which may write over it if nothing else holds it.
func (c *Call) Consume(op *Op, args ...any) []*Tensor {
	return c.apply(nil, op, bridge.PackAll(append([]any{c.In(0)}, args...)), writes{target: c.Tensor(0)})
}

// unshardAll makes the tensors in args dense, so that a dense target need not join their mesh.
func (s *Scope) unshardAll(args []bridge.Arg) {
	for i, arg := range args {
		switch object := arg.Object.(type) {
		case *Tensor:
			args[i].Object = s.MoveLike(object, object.Spec().On(nil, nil))
		case bridge.List:
			s.unshardAll(object)
		}
	}
}

// assign points target at source's value and, unless gradients are off, at its place in the graph.
func (s *Scope) assign(target, source *Tensor) {
	next := source.acquire()
	// After the swap, next is what the target pointed at before.
	defer func() { next.release() }()
	c := s.context("")
	defer c.Stream.Close()
	private := owned(&c.Stream, next.value)
	next.value.Release()
	next.value = private
	target.touch()
	target.change(func() {
		target.swapValue(&next.value)
		if !s.NoGrad {
			target.edge, next.edge = next.edge, target.edge
		}
	})
}

// copyBorrowed gives memory of their own to those tensors whose memory someone else
// can write. No other goroutine may have them yet. Tensors with one value still have one.
func (s *Scope) copyBorrowed(tensors ...*Tensor) {
	for i, t := range tensors {
		if t == nil || !t.value.IsBorrowed() {
			continue
		}
		c, shared := s.context(""), t.value
		defer c.Stream.Close()
		copied := cloned(&c.Stream, shared)
		defer copied.Release()
		for _, same := range tensors[i:] {
			if same != nil && same.value == shared {
				same.value = copied.Retain()
				shared.Release()
			}
		}
	}
}

// willWrite notes the tensors that the call may write over.
func (f *frame) willWrite(w writes) {
	f.writes = w
	if w.asStored {
		f.states[0].pinned = min(f.states[0].pinned, inPlace)
	}
	// An update works on the shards that are there, also where other ops would gather them.
	for i := range w.updated {
		f.states[i].pinned = unpinned
	}
}

// mayOverwrite reports whether only their tensors and this call hold the first operands,
// and the results are laid out as they are.
func (f *frame) mayOverwrite(p *plan, count int) bool {
	if p.Plan == nil || len(p.Out) != count || p.work.Serial || f.runner.CheckReplicas {
		return false
	}
	for i, v := range f.runner.In[:count] {
		if !p.Out[i].Equal(v.Spec) || !v.HeldOnlyBy(2) {
			return false
		}
	}
	return true
}

// lockForWriting locks the tensors that the op may write over, and returns them. Readers then wait for the new values.
func (f *frame) lockForWriting(p *plan) []*Tensor {
	written := f.updated
	if f.target != nil {
		f.locked[0], written = f.target, f.locked[:]
	}
	if written == nil || !f.mayOverwrite(p, len(written)) {
		return nil
	}
	for i, t := range written {
		t.lock.Lock()
		if v := f.runner.In[i]; t.value != v || !v.HeldOnlyBy(2) {
			unlockAll(written[:i+1])
			return nil
		}
	}
	return written
}

func unlockAll(tensors []*Tensor) {
	for _, t := range tensors {
		t.lock.Unlock()
	}
}

func (s *Scope) update(op *Op, count int, args []bridge.Arg) {
	var updated []*Tensor
	settings.MapArgs(args, func(a bridge.Arg) bridge.Arg {
		if t, ok := a.Object.(*Tensor); ok && len(updated) < count {
			updated = append(updated, t)
		}
		return a
	})
	updated[0].forgetGathered()
	steps := s.Inner(op.Name)
	steps.NoGrad = true
	defer steps.Close()
	for i, result := range steps.apply(nil, op, args, writes{updated: updated}) {
		steps.assign(updated[i], result)
	}
}

func (s *Scope) unshare(t *Tensor) {
	t.forgetGathered()
	v := t.Value()
	defer v.Release()
	if v.Device() == tensor.CPU && v.Spec.Bytes() >= pool.MinBytes && !v.HeldOnlyBy(2) {
		stream := tensor.Stream{Interrupt: s.Interrupt}
		defer stream.Close()
		t.Replace(v.Clone(&stream))
	}
}
