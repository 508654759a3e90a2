package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
)

// The ops that may change the shape of their target in place. They only add or remove axes of length 1.
var (
	squeezeOp    = builtin("squeeze")
	expandDimsOp = builtin("expand_dims")
)

var reshapeOp = builtin("reshape")

func changesAxes(op *Op) bool { return op == squeezeOp || op == expandDimsOp }

// isOwnLeaf reports whether t collects a gradient itself, and is not just another handle on a tensor that does.
func (t *Tensor) isOwnLeaf() bool {
	n := t.peek().node
	return n != nil && n.leaf == t
}

// changeAxes runs squeeze or expand_dims in place, in a scope for steps.
func (s *Scope) changeAxes(target *Tensor, op *Op, args []bridge.Arg) {
	// A gradient must come back in the old shape, so the step is recorded even under no_grad.
	s.NoGrad = false
	if !target.RequiresGrad() || target.isOwnLeaf() {
		// A bare handle keeps the shards of a stored parameter, which ops would gather.
		args = slices.Clone(args)
		args[0].Object = s.Wrap(target.Value())
	}
	s.takeShape(target, s.apply(nil, op, args, writes{})[0])
}

// takeShape is assign for a source of another shape, in a scope for steps. A leaf stays one, and its gradient follows.
func (s *Scope) takeShape(target, source *Tensor) {
	grad := s.Own([]*Tensor{target.Grad()})[0]
	if grad != nil {
		grad = s.run(reshapeOp, grad, source.Spec().Shape)
	}
	if target.isOwnLeaf() {
		target.replace(source.Value(), func(old pin) pin { return old })
	} else {
		next := source.acquire()
		defer func() { next.release() }()
		target.touch()
		target.change(func() {
			target.swapValue(&next.value)
			target.edge, next.edge = next.edge, target.edge
		})
	}
	if grad != nil {
		s.SetGrad(target, grad)
	}
}

// inLeafShape serves a graph that was recorded before its leaf changed shape.
func (s *Scope) inLeafShape(e edge, g *Tensor) *Tensor {
	if e.node.leaf == nil {
		return g
	}
	if shape := e.spec().Shape; !shape.Equal(g.Spec().Shape) {
		return s.run(reshapeOp, g, shape)
	}
	return g
}

// TakeShape gives target the value and the place in the graph of source, which has its elements in another shape.
func (machinery) TakeShape(s *Scope, target, source *Tensor) {
	steps := s.Inner("reshape")
	defer steps.Close()
	steps.takeShape(target, source)
}
