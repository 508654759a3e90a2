package autograd

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// GradOptions adjust a backward pass.
type GradOptions struct {
	// RetainGraph keeps the saved tensors, so that backward can run again.
	RetainGraph bool
	// CreateGraph records the pass, so that gradients can be differentiated.
	CreateGraph bool
	// AllowUnused has Grad return nil for an input that the outputs do not depend on.
	AllowUnused bool
}

// Backward adds the gradient of output to every leaf that it depends on. A nil
// seed means 1, for an output with one element. If it fails, no gradient changes.
func (s *Scope) Backward(output, seed *Tensor, options GradOptions) {
	defer fault.Name("backward")
	p := s.newPass("backward", options)
	defer p.close()
	p.seed("the tensor", output, "gradient", seed)
	tap.Tell(tap.Listener.RanBackward)
	p.finish(func() {})
}

// finish runs the pass, and adds to the leaves' gradients unless agree raises.
func (p *pass) finish(agree func()) {
	p.run()
	p.awaitReductions()
	agree()
	// An interrupt now would leave some leaves updated and others not.
	p.Interrupt = nil
	for _, e := range p.reached {
		layout := e.spec()
		if p.reducing.byLeaf[e.node] != nil {
			layout = p.captured[e].Spec()
		}
		p.accumulate(e.node, p.captured[e], layout)
		p.captured[e].Release()
		delete(p.captured, e)
	}
}

// Grad returns the gradient of the outputs' sum for each input, and changes no
// leaf. Seeds weight the outputs; the slice or its entries may be nil.
func (s *Scope) Grad(outputs, inputs, seeds []*Tensor, options GradOptions) []*Tensor {
	return s.grad(outputs, inputs, seeds, options, false)
}

// GradUnsummed is Grad that leaves a dense parameter's gradient as a pending sum, on the mesh where it was computed.
func (machinery) GradUnsummed(s *Scope, outputs, inputs, seeds []*Tensor, options GradOptions) []*Tensor {
	return s.grad(outputs, inputs, seeds, options, true)
}

func (s *Scope) grad(outputs, inputs, seeds []*Tensor, options GradOptions, leavesSums bool) []*Tensor {
	defer fault.Name("grad")
	if seeds == nil {
		seeds = make([]*Tensor, len(outputs))
	}
	if len(outputs) == 0 || len(inputs) == 0 {
		fault.Raise(fault.Value, "outputs and inputs must not be empty")
	}
	if len(seeds) != len(outputs) {
		fault.Raise(fault.Value, "grad_outputs must have one entry for each of the %d outputs, got %d",
			len(outputs), len(seeds))
	}
	p := s.newPass("grad", options)
	defer p.close()
	p.leavesSums = leavesSums
	for i, t := range inputs {
		p.wanted = append(p.wanted, p.edgeOf(fmt.Sprintf("inputs[%d]", i), t))
	}
	for i, t := range outputs {
		p.seed(fmt.Sprintf("outputs[%d]", i), t, fmt.Sprintf("grad_outputs[%d]", i), seeds[i])
	}
	tap.Tell(tap.Listener.RanBackward)
	p.run()
	grads := make([]*Tensor, len(inputs))
	for i, e := range p.wanted {
		if g := p.captured[e]; g != nil {
			grads[i] = s.Alias(g)
		} else if !options.AllowUnused {
			grads[i] = s.uniformOn(e.device(), e.spec(), 0)
		}
	}
	return grads
}

// pass is one run of backward.
type pass struct {
	*Scope
	name    string
	options GradOptions
	// wanted lists the edges that Grad asks for. Backward wants every leaf instead.
	wanted []edge
	roots  []edge
	// leavesSums says that the caller will sum the gradients of dense parameters.
	leavesSums bool
	// arrived holds each edge's gradients so far, one for each layout.
	arrived  map[edge][]*Tensor
	captured map[edge]*Tensor
	reached  []edge
	reducing reductions
	// While isUrgent is set, the formulas for other nodes are postponed.
	isUrgent  func(*node) bool
	postponed []func(run bool)
}

func (s *Scope) newPass(op string, options GradOptions) *pass {
	s.Block()
	p := &pass{Scope: s.Nest(), options: options, arrived: map[edge][]*Tensor{}, captured: map[edge]*Tensor{}}
	p.NoGrad, p.Owning, p.Quiet, p.name = !options.CreateGraph, true, true, op
	return p
}

func (p *pass) close() {
	p.closeReductions()
	for _, parts := range p.arrived {
		ReleaseAll(parts)
	}
	for _, g := range p.captured {
		g.Release()
	}
	p.Close()
}

// edgeOf returns t's place in the graph, which the pass holds until it closes.
func (p *pass) edgeOf(name string, t *Tensor) edge {
	if t == nil {
		fault.Raise(fault.Type, "%s must be a tensor, got None", name)
	}
	held := p.Alias(t)
	if held.node == nil {
		fault.Raise(fault.Autograd, "%s does not require a gradient%s", name, held.whyNoNode())
	}
	return held.edge
}

func (p *pass) seed(outputName string, output *Tensor, seedName string, seed *Tensor) {
	e, spec := p.edgeOf(outputName, output), output.Spec()
	step := p.Inner(p.name)
	defer step.Close()
	switch {
	case seed != nil:
		seed = step.admit(p.name, seedName, seed, outputName, spec, output.Device())
		step.copyBorrowed(seed)
	case spec.Shape.Size() == 1:
		seed = step.uniformOn(output.Device(), spec, 1)
	default:
		fault.Raise(fault.Value, "%s is needed, because %s has shape %v and not one element",
			seedName, outputName, spec.Shape)
	}
	p.roots = append(p.roots, e)
	p.deliver(step, e, seed)
}

// deliver adds a gradient to those that have arrived along an edge. It communicates nothing.
func (p *pass) deliver(step *Scope, e edge, g *Tensor) {
	g = step.inLeafShape(e, step.moveTo(g, e.device(), "gradient"))
	parts := p.arrived[e]
	i := slices.IndexFunc(parts, func(part *Tensor) bool { return part.Spec().SameLayout(g.Spec()) })
	if i < 0 {
		p.arrived[e] = append(parts, step.escape(g))
		e.markGradient(g)
		return
	}
	// The pass holds parts[i] alone, so the sum may overwrite it.
	total := step.apply(nil, addGradientsOp, []bridge.Arg{{Object: parts[i]}, {Object: g}}, writes{target: parts[i]})[0]
	parts[i].Release()
	parts[i] = step.escape(total)
	e.markGradient(total)
}

// escape returns a handle on t that outlives the scope, without t's place in the graph if gradients are off.
func (s *Scope) escape(t *Tensor) *Tensor {
	if s.NoGrad {
		return Default.Wrap(t.Value())
	}
	return Default.Alias(t)
}

func (p *pass) run() {
	defer machinery{}.Busy(true)()
	g := survey(p.roots, p.wanted)
	for i, e := range p.wanted {
		if !p.options.AllowUnused && !g.reaches(e) {
			fault.Raise(fault.Autograd,
				"the outputs do not depend on inputs[%d]; pass allow_unused=True to get None for it", i)
		}
	}
	p.checkContext()
	p.beginReductions(g)
	interruptible := tensor.Stream{Interrupt: p.Interrupt}
	for _, n := range g.order {
		interruptible.CheckInterrupt()
		p.visit(n, g)
		if reduction := p.reducing.byLeaf[n]; reduction != nil {
			p.handOver(n, reduction)
		}
	}
}

// visit finishes the gradients of a node's results, and passes them on to its operands.
func (p *pass) visit(n *node, g *graph) {
	name := n.name
	if n.leaf == nil {
		name += "_backward"
	}
	defer fault.Name(name)
	defer differentiating(n)()
	c := &Call{Scope: p.Inner(name), Grads: make([]*Tensor, len(n.outputs))}
	defer c.Close()
	c.workOn(edge{node: n}.device())
	for slot := range c.Grads {
		c.Grads[slot] = p.collect(c.Scope, edge{n, slot}, g)
	}
	if !g.runs(n) || !slices.ContainsFunc(c.Grads, func(g *Tensor) bool { return g != nil }) {
		return
	}
	for slot, spec := range n.outputs {
		if c.Grads[slot] == nil {
			c.Grads[slot] = c.Uniform(spec, 0)
		}
	}
	c.Grad, c.needed = c.Grads[0], make([]bool, len(n.inputs))
	for i, in := range n.inputs {
		c.needed[i] = g.needs(in.edge)
	}
	saved := n.takeSaved(p.options.RetainGraph)
	if saved != nil && saved.redo != nil {
		defer saved.release()
		saved = saved.redo.take(c.Scope, saved)
	}
	n.restore(c, saved)
	if saved != nil {
		// The formula's handles hold the values now, so it may be their last holder.
		saved.each((*dist.Value).Release)
		defer saved.releaseRest()
	}
	if p.isUrgent != nil {
		p.postpone(n, c)
	}
	p.passOn(n, c)
}

// differentiating tells any dry run which node the next work is for, until end is called.
func differentiating(n *node) (end func()) {
	if log := dry.Current(); log != nil {
		return log.Differentiate(n.order)
	}
	return func() {}
}

// passOn delivers the gradients that are needed of a node's operands.
func (p *pass) passOn(n *node, c *Call) {
	for i, grad := range n.differentiate(c) {
		if grad != nil && c.needed[i] {
			p.deliver(c.Scope, n.inputs[i].edge, c.fit(grad, n.inputs[i].spec))
		}
	}
}

// collect returns the finished gradient along an edge, or nil, and keeps it if it is wanted.
func (p *pass) collect(step *Scope, e edge, g *graph) *Tensor {
	parts := step.Own(p.arrived[e])
	delete(p.arrived, e)
	if len(parts) == 0 {
		return nil
	}
	grad := step.runHooks(e, step.place(e, p.layoutFor(e, parts), parts))
	e.markGradient(grad)
	if g.wants(e) {
		kept := grad
		if e.node.leaf == nil {
			kept = step.MoveLike(grad, reduced(e.spec()))
		}
		p.captured[e] = step.escape(kept)
		p.reached = append(p.reached, e)
	}
	return grad
}

// differentiate runs the node's formulas.
func (n *node) differentiate(c *Call) []*Tensor {
	g := n.gradient
	if g.joint != nil {
		grads := g.joint(c)
		if g.fromUser {
			n.admitAll(c, grads)
		}
		return grads
	}
	grads := make([]*Tensor, len(n.inputs))
	for i, each := range g.each {
		if !c.needed[i] {
			continue
		}
		if each.formula == nil {
			fault.Raise(fault.Autograd, "%s has no gradient for %s", n.name, g.labels[i])
		}
		grads[i] = each.formula(c)
	}
	return grads
}

func (n *node) admitAll(c *Call, grads []*Tensor) {
	if len(grads) != len(n.inputs) {
		fault.Raise(fault.Value, "backward must return one gradient for each of the %d tensor inputs, got %d",
			len(n.inputs), len(grads))
	}
	for i, grad := range grads {
		label := n.gradient.labels[i]
		if grad != nil && c.needed[i] {
			// The input may have been copied for the call, and its gradient may be on either device.
			device := n.inputs[i].device()
			if grad.Device() == n.device {
				device = n.device
			}
			grads[i] = c.admit(c.within, "the gradient of "+label, grad, label, n.inputs[i].spec, device)
		}
	}
}
