package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
)

// Reducer sums the gradients of its leaves across ranks, many at a time and while backward still runs.
type Reducer interface {
	// Begin starts a backward pass that reaches the given leaves, or returns nil if the pass should only accumulate.
	Begin(s *Scope, leaves []*Tensor) Reduction
	// Flush reduces the gradients that have only been accumulated.
	Flush(s *Scope)
}

// Reduction is a Reducer's part in one backward pass.
type Reduction interface {
	// Add is called once for each leaf, in an order that is the same in every
	// process. It takes over the gradient, which is nil if none arrived.
	// For a 16-bit leaf, it is float32 if it is the sum of several.
	Add(leaf *Tensor, grad *dist.Value)
	// Wait returns the reduced gradients, which are good until Close.
	Wait() map[*Tensor]*dist.Value
	// Close ends the pass, whether or not it failed.
	Close()
}

// plainReducer serves the leaves that have no Reducer.
// Backward gives it the dense ones, and leaves the others' sums pending.
type plainReducer = interface {
	Begin(s *Scope, leaves []*Tensor) Reduction
	Flush(s *Scope, leaves []*Tensor)
}

// plain is nil in a program that has no optimizers, which then sums each gradient by itself.
var plain plainReducer

// SetPlainReducer may be called only while packages initialise.
func (machinery) SetPlainReducer(r plainReducer) { plain = r }

// FlushGrads has the reducers of some distinct leaves sum the gradients that are pending.
func (machinery) FlushGrads(s *Scope, leaves []*Tensor) {
	var others []*Tensor
	flushed := map[Reducer]bool{}
	for _, leaf := range leaves {
		if r := leaf.Reducer(); r == nil {
			others = append(others, leaf)
		} else if !flushed[r] {
			flushed[r] = true
			r.Flush(s)
		}
	}
	if plain != nil {
		plain.Flush(s, others)
	}
}

// Reducer returns what reduces t's gradient, or nil.
func (t *Tensor) Reducer() Reducer {
	t.lock.Lock()
	defer t.lock.Unlock()
	if t.extras == nil {
		return nil
	}
	return t.extras.reducer
}

// SetReducer has backward hand the gradient of the leaf t to r, or with nil, to nothing.
func (t *Tensor) SetReducer(r Reducer) { t.change(func() { t.more().reducer = r }) }

// reductions is the work of reducers in one pass.
type reductions struct {
	all    []Reduction
	byLeaf map[*node]Reduction
	// taken has the pending sums that leaves held before the pass, which gives them back if it fails.
	taken map[*node]*Tensor
	// pending has the dense nodes whose gradients may stay pending sums, on their way to a reduction.
	pending map[*node]bool
}

func (p *pass) beginReductions(g *graph) {
	if p.leavesSums {
		p.reducing.pending = densePaths(g, func(n *node) bool { return n.leaf.parameter })
	}
	if p.wanted != nil || p.options.CreateGraph {
		return
	}
	var reducers []Reducer
	leaves := map[Reducer][]*Tensor{}
	nodes := map[*Tensor]*node{}
	pending := densePaths(g, func(n *node) bool { return plain != nil && n.collects() && n.leaf.Reducer() == nil })
	for _, n := range g.order {
		if n.leaf == nil || !n.collects() {
			continue
		}
		if r := n.leaf.Reducer(); r != nil || pending[n] {
			if !slices.Contains(reducers, r) {
				reducers = append(reducers, r)
			}
			leaves[r] = append(leaves[r], n.leaf)
			nodes[n.leaf] = n
		}
	}
	p.reducing = reductions{byLeaf: map[*node]Reduction{}, taken: map[*node]*Tensor{}, pending: pending}
	for _, r := range reducers {
		var reduction Reduction
		if r == nil {
			reduction = plain.Begin(p.Scope, leaves[r])
		} else {
			reduction = r.Begin(p.Scope, leaves[r])
		}
		if reduction != nil {
			p.reducing.all = append(p.reducing.all, reduction)
			for _, leaf := range leaves[r] {
				p.reducing.byLeaf[nodes[leaf]] = reduction
			}
		}
	}
}

// handOver gives a leaf's finished gradient to its reduction, with any pending sum that the leaf has accumulated.
func (p *pass) handOver(n *node, reduction Reduction) {
	e := edge{node: n}
	grad := p.captured[e]
	if grad == nil {
		reduction.Add(n.leaf, nil)
		return
	}
	step := p.Inner("backward")
	defer step.Close()
	step.Own([]*Tensor{grad})
	delete(p.captured, e)
	if old := n.takePendingGrad(); old != nil {
		p.reducing.taken[n] = old
		grad = step.sumAs(e.spec(), true, []*Tensor{old, grad})
	}
	reduction.Add(n.leaf, step.unrounded(grad).Value())
}

func (n *node) takePendingGrad() (old *Tensor) {
	n.accumulating.Lock()
	defer n.accumulating.Unlock()
	old = n.leaf.Grad()
	if old != nil && old.Spec().IsPartial() {
		n.leaf.storeGrad(nil)
		return old
	}
	old.Release()
	return nil
}

// awaitReductions makes the reduced gradients those that the pass has captured.
func (p *pass) awaitReductions() {
	reduced := map[Reduction]map[*Tensor]*dist.Value{}
	for _, reduction := range p.reducing.all {
		reduced[reduction] = reduction.Wait()
	}
	for n, reduction := range p.reducing.byLeaf {
		if v := reduced[reduction][n.leaf]; v != nil {
			p.captured[edge{node: n}] = Default.Wrap(v.Retain())
		}
	}
	for n, old := range p.reducing.taken {
		old.Release()
		delete(p.reducing.taken, n)
	}
}

func (p *pass) closeReductions() {
	p.Interrupt = nil
	for _, e := range p.reached {
		if old := p.reducing.taken[e.node]; old != nil {
			p.accumulate(e.node, old, e.spec())
			old.Release()
		}
	}
	for _, reduction := range p.reducing.all {
		reduction.Close()
	}
}
