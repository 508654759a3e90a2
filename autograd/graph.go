package autograd

import (
	"cmp"
	"maps"
	"slices"
)

// graph is the part of the recorded ops that one backward pass covers.
type graph struct {
	// order has each node after all that use it, and each leaf as early as that allows.
	order []*node
	// wanted is nil if the pass wants every leaf.
	wanted  map[edge]bool
	reached map[edge]bool
	running map[*node]bool
	// needsAll is set for a part of a pass, which does not know where its gradients will end.
	needsAll bool
}

// survey finds the nodes between the roots and the wanted edges, and raises an error if one is spent.
func survey(roots, wanted []edge) *graph {
	g := &graph{reached: map[edge]bool{}, running: map[*node]bool{}}
	if wanted != nil {
		g.wanted = map[edge]bool{}
		for _, e := range wanted {
			g.wanted[e] = true
		}
	}
	// A node is newer than its operands' nodes, so oldest first visits operands first.
	listed := map[*node]bool{}
	list := func(n *node) {
		if !listed[n] {
			listed[n] = true
			g.order = append(g.order, n)
		}
	}
	for _, n := range g.walk(roots) {
		for _, in := range n.inputs {
			if g.needs(in.edge) {
				g.running[n] = true
				if in.node.leaf != nil {
					list(in.node)
				}
			}
		}
		if g.running[n] {
			n.takeSaved(true).release()
		}
		if n.leaf == nil && g.needsAnyResult(n) {
			list(n)
		}
	}
	for _, e := range roots {
		if g.needs(e) {
			list(e.node)
		}
	}
	slices.Reverse(g.order)
	return g
}

// walk returns every node that the roots depend on, oldest first.
func (g *graph) walk(roots []edge) []*node {
	seen := map[*node]bool{}
	for stack := slices.Clone(roots); len(stack) > 0; {
		e := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if e.node == nil {
			continue
		}
		g.reached[e] = true
		if !seen[e.node] {
			seen[e.node] = true
			for _, in := range e.node.inputs {
				stack = append(stack, in.edge)
			}
		}
	}
	return slices.SortedFunc(maps.Keys(seen), func(a, b *node) int { return cmp.Compare(a.order, b.order) })
}

func (g *graph) reaches(e edge) bool { return g.reached[e] }

// wants reports whether the gradient along e is a result of the pass.
func (g *graph) wants(e edge) bool {
	if g.wanted == nil {
		return e.node.leaf != nil
	}
	return g.wanted[e]
}

// runs reports whether the pass runs the node's formulas.
func (g *graph) runs(n *node) bool { return g.running[n] }

// needs reports whether the gradient along e must be computed.
func (g *graph) needs(e edge) bool {
	return e.node != nil && (g.needsAll || g.running[e.node] || g.wants(e))
}

func (g *graph) needsAnyResult(n *node) bool {
	for slot := range n.outputs {
		if g.needs(edge{n, slot}) {
			return true
		}
	}
	return false
}
