package autograd

import (
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// Grad returns the gradient that backward has collected for t, or nil. The
// caller holds it, and writing to it changes t's gradient.
func (t *Tensor) Grad() *Tensor {
	t.useGrad(false)
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.grad == nil {
		return nil
	}
	return t.grad.Retain()
}

// SetGrad replaces t's gradient with g, placed as t is, or clears it if g is nil.
func (s *Scope) SetGrad(t, g *Tensor) {
	defer fault.Name("grad")
	if g == nil {
		t.storeGrad(nil)
		return
	}
	if spec := t.Spec(); g.Spec().DType != spec.DType || !spec.DType.IsFloat() {
		fault.Raise(fault.Type, "value must have the dtype of the tensor, which must be a float; got %v and %v",
			g.Spec().DType, spec.DType)
	}
	inner := s.Inner("grad")
	inner.NoGrad = true
	defer inner.Close()
	t.touch()
	g = inner.admit("grad", "value", g, "the tensor", t.Spec(), t.Device())
	t.storeGrad(inner.keepGrad(inner.sumAs(t.Spec(), true, []*Tensor{g})))
}

// keepGrad returns a handle on g that belongs to no scope and shares no borrowed memory.
func (s *Scope) keepGrad(g *Tensor) *Tensor {
	kept := Default.Wrap(g.Value())
	s.assign(kept, g)
	return kept
}

// storeGrad takes over the caller's hold on g.
func (t *Tensor) storeGrad(g *Tensor) {
	t.useGrad(true)
	markGradient(g)
	t.lock.Lock()
	if t.value != nil {
		t.grad, g = g, t.grad
	}
	t.lock.Unlock()
	g.Release()
}

// accumulate adds g to a leaf's gradient. A sum of two has the given layout.
func (s *Scope) accumulate(n *node, g *Tensor, layout *dist.Spec) {
	n.accumulating.Lock()
	defer n.accumulating.Unlock()
	if !n.collects() {
		return
	}
	inner := s.Inner("backward")
	defer inner.Close()
	if old := n.leaf.Grad(); old != nil {
		defer old.Release()
		g = inner.sumAs(layout, true, []*Tensor{old, g})
	}
	n.leaf.storeGrad(inner.keepGrad(inner.rounded(g, edge{node: n}.spec().DType)))
}

// collects reports whether a leaf node's tensor is still held, and still requires a gradient.
func (n *node) collects() bool {
	n.leaf.lock.Lock()
	defer n.leaf.lock.Unlock()
	return n.leaf.node == n
}

// place sums the gradients that arrived along an edge, and gives the sum the layout of spec.
func (s *Scope) place(e edge, spec *dist.Spec, parts []*Tensor) *Tensor {
	if e.node.leaf != nil {
		return s.rounded(s.sumAs(spec, true, parts), spec.DType)
	}
	// A pending sum is worth carrying only towards a replicated weight.
	total := s.sumAs(reduced(spec), e.node.hasOneInput() && !spec.IsPartial(), parts)
	if isRunningSum(total, spec.DType) {
		return s.run(castGradientOp, total, spec.DType)
	}
	return total
}

// sumAs adds parts and gives the sum a layout. With pending set, a replicated
// mesh dim stays a pending sum if it is one in any part. Several 16-bit parts give float32.
func (s *Scope) sumAs(layout *dist.Spec, pending bool, parts []*Tensor) *Tensor {
	for _, part := range parts {
		spec := part.Spec()
		if !pending || !spec.Mesh.Equal(layout.Mesh) || spec.NDim() == 0 {
			continue
		}
		for dim, p := range spec.Placements {
			if p.IsPartial() && layout.Placements[dim].IsReplicate() {
				layout = layout.On(layout.Mesh, layout.Placements.With(dim, p))
			}
		}
	}
	if len(parts) == 1 {
		return s.MoveLike(parts[0], layout)
	}
	total := s.MoveLike(s.asAddend(parts[0]), layout)
	for _, part := range parts[1:] {
		total = s.run(addGradientsOp, total, s.MoveLike(s.asAddend(part), layout))
	}
	return s.MoveLike(total, layout)
}
