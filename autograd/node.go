package autograd

import (
	"slices"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// edge points at one result of a node. Its node is nil where no gradient flows.
type edge struct {
	node *node
	slot int
}

// spec returns the layout that a gradient along the edge is headed for.
func (e edge) spec() *dist.Spec {
	e.node.lock.Lock()
	defer e.node.lock.Unlock()
	return e.node.outputs[e.slot]
}

// device returns where a gradient along the edge is headed for.
func (e edge) device() tensor.Device {
	e.node.lock.Lock()
	defer e.node.lock.Unlock()
	return e.node.device
}

// node is one recorded op, or a leaf that collects gradients.
type node struct {
	name     string
	order    uint64
	holders  atomic.Int32
	leaf     *Tensor
	gradient *gradient
	inputs   []input

	lock    sync.Mutex
	outputs []*dist.Spec
	device  tensor.Device
	saved   *savedValues
	// spent is set once backward has freed what the node saved.
	spent bool
	hooks []*hook
	// accumulating orders the backward passes that add to a leaf.
	accumulating sync.Mutex
}

// input is what a node remembers of an operand.
type input struct {
	edge
	spec   *dist.Spec
	scalar tensor.Scalar
	pinned pin
}

// savedValues is nil where the formulas do not read a value.
type savedValues struct {
	inputs, outputs []*dist.Value
	payload         bridge.Payload
	// redo, if set, stands in for the values, and has them at this place in its list.
	redo  *recomputation
	place int
}

func (s *savedValues) each(visit func(*dist.Value)) {
	for _, values := range [][]*dist.Value{s.inputs, s.outputs} {
		for _, v := range values {
			if v != nil {
				visit(v)
			}
		}
	}
}

func (s *savedValues) retain() {
	s.each(func(v *dist.Value) { v.Retain() })
	if s.payload != nil {
		s.payload.Retain()
	}
	if s.redo != nil {
		s.redo.Retain()
	}
}

func (s *savedValues) release() {
	if s == nil {
		return
	}
	s.each((*dist.Value).Release)
	s.releaseRest()
}

// releaseRest lets go of all but the values.
func (s *savedValues) releaseRest() {
	if s.payload != nil {
		s.payload.Release()
	}
	if s.redo != nil {
		s.redo.Release()
	}
}

var nodeCount atomic.Uint64

func newNode(name string, g *gradient) *node {
	n := &node{name: name, gradient: g, order: nodeCount.Add(1)}
	n.holders.Store(1)
	return n
}

func newLeaf(t *Tensor, spec *dist.Spec) *node {
	n := newNode("backward", nil)
	n.leaf, n.outputs, n.device = t, []*dist.Spec{spec}, t.value.Device()
	return n
}

func (n *node) retain() *node {
	if n != nil {
		n.holders.Add(1)
	}
	return n
}

func (n *node) release() {
	if n != nil && n.holders.Add(-1) == 0 {
		n.free()
	}
}

// free keeps its own stack, because a graph can be far deeper than the call stack should be.
func (n *node) free() {
	for dead := []*node{n}; len(dead) > 0; {
		n, dead = dead[len(dead)-1], dead[:len(dead)-1]
		if kept := n.saved.kept(); kept != nil {
			// What a Function saved joins its inputs, so that releasing it frees no node from here.
			for _, st := range kept.states {
				n.inputs = append(n.inputs, input{edge: edge{node: st.node.retain()}})
			}
		}
		n.saved.release()
		for _, h := range n.hooks {
			h.callback.Release()
		}
		for _, in := range n.inputs {
			if in.node != nil && in.node.holders.Add(-1) == 0 {
				dead = append(dead, in.node)
			}
		}
		n.lock.Lock()
		n.inputs, n.saved, n.hooks = nil, nil, nil
		n.lock.Unlock()
	}
}

// record starts a node if any operand needs one. It saves the operands before
// the kernel runs, so that the kernel does not write them in place.
func (f *frame) record(p *plan) {
	flows := func(i int) bool { return f.states[i].node != nil && !p.constant[i] }
	for i := range f.states {
		if flows(i) && f.node == nil {
			f.node = newNode(f.reporter.Op, &p.gradient)
		}
	}
	n := f.node
	if n == nil {
		return
	}
	n.inputs = make([]input, len(f.states))
	for i, o := range f.call.Operands {
		n.inputs[i] = input{spec: f.states[i].pinned.seen(o.Spec), scalar: o.Scalar, pinned: f.states[i].pinned}
		if flows(i) {
			n.inputs[i].edge = edge{f.states[i].node.retain(), f.states[i].slot}
		}
	}
	uses := n.uses()
	if uses == 0 && f.call.Payload == nil {
		return
	}
	n.saved = &savedValues{payload: f.call.Payload}
	n.saved.retain()
	n.saved.inputs = make([]*dist.Value, len(n.inputs))
	for i, o := range f.call.Operands {
		if o.Value != nil && uses&UsesIn(i) != 0 {
			n.saved.inputs[i] = owned(&f.runner.Stream, o.Value)
		}
	}
}

func (n *node) uses() Uses {
	uses := n.gradient.jointUses
	for i, each := range n.gradient.each {
		if n.inputs[i].node != nil {
			uses |= each.uses
		}
	}
	return uses
}

// finish gives a new node its results.
func (n *node) finish(r *dist.Runner) {
	uses := n.uses()
	n.outputs = make([]*dist.Spec, len(r.Out))
	if uses > UsesInputs {
		n.saved.outputs = make([]*dist.Value, len(r.Out))
	}
	for slot, v := range r.Out {
		n.outputs[slot], n.device = v.Spec, v.Device()
		if uses&UsesOut(slot) != 0 {
			n.saved.outputs[slot] = owned(&r.Stream, v)
		}
	}
}

func (n *node) raiseSpent() {
	fault.Raise(fault.Autograd,
		"the tensors that %s saved were freed by an earlier backward; pass retain_graph=True to that one", n.name)
}

// takeSaved returns the saved values, which the caller must release.
func (n *node) takeSaved(keep bool) *savedValues {
	n.lock.Lock()
	defer n.lock.Unlock()
	saved := n.saved
	switch {
	case n.spent:
		n.raiseSpent()
	case saved == nil:
	case keep:
		saved.retain()
	default:
		n.saved, n.spent = nil, true
	}
	return saved
}

// restore gives a formula handles on what the node saved, each at its old place in the graph.
func (n *node) restore(c *Call, saved *savedValues) {
	c.inputs, c.specs = make([]any, len(n.inputs)), make([]*dist.Spec, len(n.inputs))
	for i, in := range n.inputs {
		c.specs[i] = in.spec
		if in.scalar.DType() != 0 {
			c.inputs[i] = in.scalar
		}
	}
	if saved == nil {
		return
	}
	c.Payload, c.outputs = saved.payload, make([]*Tensor, len(saved.outputs))
	for i, v := range saved.inputs {
		if v != nil {
			c.inputs[i] = c.handle(state{value: v, edge: n.inputs[i].edge, pinned: n.inputs[i].pinned}.retain())
		}
	}
	for slot, v := range saved.outputs {
		result := state{value: v}
		if v != nil {
			if v.Spec.DType.IsFloat() {
				result.edge = edge{n, slot}
			}
			c.outputs[slot] = c.handle(result.retain())
		}
	}
}

// hasOneInput reports whether a gradient leaves the node along just one edge.
func (n *node) hasOneInput() bool {
	flows := func(in input) bool { return in.node != nil }
	first := slices.IndexFunc(n.inputs, flows)
	return first >= 0 && !slices.ContainsFunc(n.inputs[first+1:], flows)
}
