package autograd

import (
	"cmp"
	"maps"
	"slices"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/tap"
	"github.com/meshcast/meshcast/tensor"
)

// passInParts is a backward pass that runs a stretch of the graph at a time, from any number of outputs.
// What reaches older nodes adds up there, and no leaf hears of it before Finish.
type passInParts struct {
	*pass
	// began is the count of nodes before the first stretch.
	began uint64
	// travelling has what returns each gradient that is on its way to another mesh.
	travelling map[edge][]func() *Tensor
	held       map[*node]bool
}

// NodeCount orders the nodes that have been recorded. A stretch has those after one count, up to another.
func (machinery) NodeCount() uint64 { return nodeCount.Load() }

// BackwardInParts starts a pass for the ops that are yet to be recorded. The caller must Close it.
func (machinery) BackwardInParts(s *Scope) *passInParts {
	return &passInParts{
		s.newPass("backward", GradOptions{}), nodeCount.Load(), map[edge][]func() *Tensor{}, map[*node]bool{},
	}
}

// Close ends the pass.
func (p *passInParts) Close() {
	p.close()
	for n := range p.held {
		n.release()
	}
}

// Seed gives an output with one element the gradient 1. The caller holds it until its stretches have run.
func (p *passInParts) Seed(output *Tensor) {
	tap.Tell(tap.Listener.RanBackward)
	step := p.Inner(p.name)
	defer step.Close()
	p.deliver(step, output.peek().edge, step.uniformOn(output.Device(), output.Spec(), 1))
}

func byOrder(a, b edge) int { return cmp.Or(cmp.Compare(a.node.order, b.node.order), a.slot-b.slot) }

func (p *passInParts) isInStretches(n *node) bool {
	return n != nil && n.leaf == nil && n.order > p.began
}

// Run passes the gradients that have reached a stretch through it. With postpone set, it does only what earlier
// stretches wait for. It returns what does the rest, or with false, frees that.
func (p *passInParts) Run(from, to uint64, postpone bool) (rest func(run bool)) {
	isInside := func(n *node) bool { return n != nil && n.leaf == nil && from < n.order && n.order <= to }
	for _, e := range slices.SortedFunc(maps.Keys(p.travelling), byOrder) {
		if isInside(e.node) {
			p.receive(e)
		}
	}
	g := p.reachedAmong(isInside)
	isUrgent := func(*node) bool { return true }
	if postpone {
		isUrgent = p.leadsOut(g)
		p.isUrgent = isUrgent
	}
	var later []func(run bool)
	rest = func(run bool) {
		for len(later) > 0 {
			next := later[0]
			later = later[1:]
			next(run)
		}
		p.holdWaiting()
	}
	defer func() { later, p.postponed, p.isUrgent = append(p.postponed, later...), nil, nil }()
	interruptible := tensor.Stream{Interrupt: p.Interrupt}
	for _, n := range g.order {
		interruptible.CheckInterrupt()
		if isUrgent(n) {
			p.visit(n, g)
			continue
		}
		later = append(later, func(run bool) {
			if run {
				p.visit(n, g)
			}
		})
	}
	return rest
}

// reachedAmong returns the graph of those nodes that the gradients so far lead to without leaving them.
func (p *passInParts) reachedAmong(isInside func(*node) bool) *graph {
	g := &graph{running: map[*node]bool{}, needsAll: true}
	var stack []*node
	for e := range p.arrived {
		stack = append(stack, e.node)
	}
	for len(stack) > 0 {
		n := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if isInside(n) && !g.running[n] {
			g.running[n] = true
			for _, in := range n.inputs {
				stack = append(stack, in.node)
			}
		}
	}
	g.order = slices.SortedFunc(maps.Keys(g.running), func(a, b *node) int { return cmp.Compare(b.order, a.order) })
	return g
}

// leadsOut returns a test of whether a gradient goes from a node to an earlier stretch than the graph's.
func (p *passInParts) leadsOut(g *graph) func(*node) bool {
	leads := map[*node]bool{}
	test := func(n *node) bool { return leads[n] || p.isInStretches(n) && !g.running[n] }
	for _, n := range slices.Backward(g.order) {
		leads[n] = slices.ContainsFunc(n.inputs, func(in input) bool { return test(in.node) })
	}
	return test
}

// postpone leaves the formulas that no earlier stretch waits for until later, if they can run apart.
func (p *pass) postpone(n *node, c *Call) {
	late := make([]bool, len(c.needed))
	for i, in := range n.inputs {
		late[i] = c.needed[i] && !p.isUrgent(in.node)
	}
	if n.gradient.joint != nil || !slices.Contains(late, true) {
		return
	}
	kept := &Call{
		Scope: p.Inner(c.within), Payload: c.Payload, specs: c.specs, needed: late, inputs: slices.Clone(c.inputs),
	}
	kept.working, kept.Grads, kept.outputs = c.working, kept.aliases(c.Grads), kept.aliases(c.outputs)
	for i, in := range kept.inputs {
		if t, ok := in.(*Tensor); ok {
			kept.inputs[i] = kept.Alias(t)
		}
	}
	for i := range late {
		c.needed[i] = c.needed[i] && !late[i]
	}
	kept.Grad = kept.Grads[0]
	if kept.Payload != nil {
		kept.Payload.Retain()
	}
	p.postponed = append(p.postponed, func(run bool) {
		defer kept.Close()
		if kept.Payload != nil {
			defer kept.Payload.Release()
		}
		if run {
			defer differentiating(n)()
			p.passOn(n, kept)
		}
	})
}

// holdWaiting keeps the nodes whose gradients wait for Finish, which the stretches that led to them may not outlive.
func (p *passInParts) holdWaiting() {
	for e := range p.arrived {
		if !p.isInStretches(e.node) && !p.held[e.node] {
			p.held[e.node.retain()] = true
		}
	}
}

// Send starts the gradients that wait for stretches on other meshes towards those.
func (p *passInParts) Send(start func(s *Scope, g *Tensor, to *dist.Spec) (finish func() *Tensor)) {
	step := p.Inner(p.name)
	defer step.Close()
	for _, e := range slices.SortedFunc(maps.Keys(p.arrived), byOrder) {
		to := reduced(e.spec())
		isAway := func(part *Tensor) bool { return part.Spec().IsDist() && !part.Spec().Mesh.Equal(to.Mesh) }
		if !p.isInStretches(e.node) || values.WholeOf(to.Mesh) == nil || !slices.ContainsFunc(p.arrived[e], isAway) {
			continue
		}
		for _, part := range p.arrived[e] {
			if isAway(part) {
				p.travelling[e] = append(p.travelling[e], start(step, part, part.Spec().On(to.Mesh, to.Placements)))
			}
		}
		p.arrived[e] = slices.DeleteFunc(p.arrived[e], func(part *Tensor) bool {
			if !isAway(part) {
				return false
			}
			step.Own([]*Tensor{part})
			return true
		})
		if len(p.arrived[e]) == 0 {
			delete(p.arrived, e)
		}
	}
}

func (p *passInParts) receive(e edge) {
	step := p.Inner(p.name)
	defer step.Close()
	for _, finish := range p.travelling[e] {
		p.deliver(step, e, step.Own([]*Tensor{finish()})[0])
	}
	delete(p.travelling, e)
}

// Finish takes the gradients on to the leaves, as Backward does. It calls agree once nothing else can fail.
func (p *passInParts) Finish(agree func()) {
	p.roots = slices.SortedFunc(maps.Keys(p.arrived), byOrder)
	p.finish(agree)
}
