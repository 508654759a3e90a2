package autograd

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// extras is what few tensors need, behind a pointer to keep the others small.
type extras struct {
	optimized Optimized
	reducer   Reducer
	// moved is the last result of MoveOnce, and source what it was made from, without a hold.
	moved  *Tensor
	source state
	// frozen is the leaf's node while it requires no gradient. Hooks and earlier graphs still point at it.
	frozen *node
	// revision is 0 until it is asked for.
	revision uint64
	// provenance is the note for the values of a stored parameter, and model what is known of its model.
	provenance *any
	model      any
}

// more needs t locked.
func (t *Tensor) more() *extras {
	if t.extras == nil {
		t.extras = &extras{}
	}
	return t.extras
}

// MoveOnce is MoveLike that keeps its result for as long as t lives, and moves again only if t has changed.
func (s *Scope) MoveOnce(t *Tensor, layout *dist.Spec) *Tensor {
	if s.Recorder != nil {
		// A replay could not tell when the kept result goes stale.
		return s.MoveLike(t, layout)
	}
	var last, known *Tensor
	var source state
	t.change(func() {
		source = t.state
		if s.NoGrad {
			source.edge = edge{}
		}
		if more := t.more(); more.moved != nil && more.source == source && more.moved.Spec().SameLayout(layout) {
			known = more.moved.Retain()
		}
	})
	defer known.Release()
	if known != nil && !tap.Tell(func(l tap.Listener) {
		// A replay could not tell when a result from before the capture goes stale.
		if l.IsNew(known) {
			last = s.Alias(known)
		}
	}) {
		last = s.Alias(known)
	}
	if last != nil {
		return last
	}
	moved := s.MoveLike(t, layout)
	kept := Default.Alias(moved)
	t.change(func() { t.extras.moved, t.extras.source, kept = kept, source, t.extras.moved })
	kept.Release()
	return moved
}

// NewParameter returns a pinned leaf, in no scope, with the value and layout of data.
func (s *Scope) NewParameter(data *Tensor, requiresGrad bool) *Tensor {
	defer fault.Name("Parameter")
	if dtype := data.Spec().DType; requiresGrad && !dtype.IsFloat() {
		fault.Raise(fault.Type, "data must be floating-point to require a gradient, got %v; pass requires_grad=False",
			dtype)
	}
	inner := s.Inner("Parameter")
	inner.NoGrad = true
	defer inner.Close()
	p := inner.keepGrad(inner.MoveLike(data, reduced(data.Spec())))
	p.pinned = data.peek().pinned
	p.markParameter()
	p.SetRequiresGrad(requiresGrad)
	return p
}

// Model returns what SetModel recorded, or nil.
func (machinery) Model(t *Tensor) any {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.extras == nil {
		return nil
	}
	return t.extras.model
}

// SetModel records what is known of the model that has the parameter t.
func (machinery) SetModel(t *Tensor, model any) {
	t.lock.Lock()
	defer t.lock.Unlock()
	t.more().model = model
}

// Replace points the leaf t at v, whose layout and dtype may differ from t's, and takes over the caller's hold on v.
func (t *Tensor) Replace(v *dist.Value) {
	t.replace(v, func(old pin) pin {
		if v.Spec.SameLayout(t.value.Spec) {
			return old
		}
		return min(old, inPlace)
	})
}

func (t *Tensor) replace(v *dist.Value, repin func(old pin) pin) {
	t.touch()
	defer func() { v.Release() }()
	t.refuseIfDequantized()
	t.forgetGathered()
	t.change(func() {
		t.pinned = repin(t.pinned)
		if n := t.node; n != nil && n.leaf == t {
			n.lock.Lock()
			n.outputs[0], n.device = t.pinned.seen(v.Spec), v.Device()
			n.lock.Unlock()
		}
		t.swapValue(&v)
	})
}

// Converted returns t's value with the dtype and layout of spec. The caller holds
// it. A shard does not keep alive the buffer that it was cut from.
func (s *Scope) Converted(op string, t *Tensor, spec *dist.Spec) *dist.Value {
	inner := s.Inner(op)
	inner.NoGrad = true
	defer inner.Close()
	moved := inner.MoveLike(t, spec)
	if moved.Spec().DType != spec.DType {
		// A handle of its own has a stored parameter's shards cast where they are.
		moved = inner.MoveLike(inner.run(asTypeOp, inner.Wrap(moved.Value()), spec.DType), spec)
	}
	v, c := moved.Value(), inner.context(op)
	defer v.Release()
	defer c.Stream.Close()
	if moved != t && !t.Spec().SameLayout(spec) {
		return cloned(&c.Stream, v)
	}
	return owned(&c.Stream, v)
}

// Relocate gives the leaf t, and its gradient, the dtype and layout of spec. Every reference to t stays good.
func (s *Scope) Relocate(op string, t *Tensor, spec *dist.Spec) {
	if t.Spec().Equal(spec) {
		return
	}
	grad := t.Grad()
	defer grad.Release()
	t.Replace(s.Converted(op, t, spec))
	if grad == nil {
		return
	}
	inner := s.Inner(op)
	inner.NoGrad = true
	defer inner.Close()
	sum, to := inner.unrounded(grad), spec
	if sum != grad {
		to = dist.DenseSpec(spec.DType.Compute(), spec.Shape).On(spec.Mesh, spec.Placements)
	}
	grad.Replace(inner.rounded(inner.Wrap(inner.Converted(op, sum, to)), spec.DType).Value())
}

// Overwrite calls write with the values of distinct tensors, contiguous and seen by
// nothing else: one that is shared is copied first. Readers wait until write returns.
func Overwrite(s *tensor.Stream, tensors []*Tensor, write func(values []*dist.Value)) {
	tap.Refuse("a tensor is overwritten, but not by an op")
	values := make([]*dist.Value, len(tensors))
	var shared []*dist.Value
	// A release may call the host, so it waits until nothing is locked.
	defer func() {
		for _, v := range shared {
			v.Release()
		}
	}()
	for i, t := range tensors {
		t.lock.Lock()
		defer t.lock.Unlock()
		if t.value == nil {
			raiseReleased()
		}
		if !t.value.HeldOnlyBy(1) {
			copied := t.value.Clone(s)
			shared = append(shared, t.value)
			t.value = copied
		}
		values[i] = t.value
	}
	write(values)
}
