package compile

import (
	"iter"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/tensor"
)

// rule returns a fresh pattern, and what makes the nodes that replace a match of it.
// The last of those must have the root's result as its own.
type rule func(root *value) (pattern, func() []*node)

// editor walks a pruned graph from its end, and keeps it pruned. An edit costs in proportion to the nodes that it
// adds and removes, whatever the size of the graph.
type editor struct {
	*graph
	scope *autograd.Scope
	// waiting has the nodes before the one that is being visited.
	waiting []*node
	// readers may still list removed nodes, but reads does not count them. A nil reader stands for the caller.
	readers map[*value][]*node
	reads   map[*value]int
	removed map[*node]bool
}

func newEditor(g *graph, s *autograd.Scope) *editor {
	e := &editor{graph: g, scope: s, readers: g.users(), reads: map[*value]int{}, removed: map[*node]bool{}}
	for v, readers := range e.readers {
		e.reads[v] = len(readers)
	}
	return e
}

func checkInterrupt(s *autograd.Scope) { (&tensor.Stream{Interrupt: s.Interrupt}).CheckInterrupt() }

// roots visits the nodes, last first, and those that an edit adds too, since one may start another match.
func (e *editor) roots() iter.Seq[*node] {
	return func(visit func(*node) bool) {
		var visited []*node
		for e.waiting = e.nodes; len(e.waiting) > 0; {
			checkInterrupt(e.scope)
			last := len(e.waiting) - 1
			n := e.waiting[last]
			e.waiting, visited = e.waiting[:last], append(visited, n)
			if !e.removed[n] && !visit(n) {
				break
			}
		}
		slices.Reverse(visited)
		e.nodes = slices.DeleteFunc(append(e.waiting, visited...), func(n *node) bool { return e.removed[n] })
	}
}

// replace puts the added nodes where the visited one is. The old ones go, with whatever only they needed.
func (e *editor) replace(old, added []*node) {
	e.waiting = append(e.waiting, added...)
	for _, n := range added {
		for _, v := range n.operands() {
			e.readers[v] = append(e.readers[v], n)
			e.reads[v]++
		}
	}
	for _, n := range old {
		e.remove(n)
	}
	for _, n := range added {
		e.removeIfUnused(n)
	}
}

func (e *editor) remove(n *node) {
	if e.removed[n] {
		return
	}
	e.removed[n] = true
	for _, v := range n.operands() {
		if e.reads[v]--; v.node != nil {
			e.removeIfUnused(v.node)
		}
	}
}

func (e *editor) removeIfUnused(n *node) {
	if !n.isNeeded(func(v *value) bool { return e.reads[v] > 0 }) {
		e.remove(n)
	}
}

// escapes reports whether anything but the nodes inside reads v, in any layout.
func (e *editor) escapes(v *value, inside []*node) bool {
	return slices.ContainsFunc(e.readers[v], func(reader *node) bool {
		if e.removed[reader] || slices.Contains(inside, reader) {
			return false
		}
		return !reader.onlyMoves() || e.escapes(reader.results[0], inside)
	})
}

// rewrite replaces each match of a rule, last first so that the longest wins.
// It returns how many there were, and the failed attempts.
func (e *editor) rewrite(r rule) (count int, misses []miss) {
	for root := range e.roots() {
		if len(root.results) != 1 || root.results[0].constant || root.results[0].spec == nil || root.onlyMoves() {
			continue
		}
		p, replacement := r(root.results[0])
		m := &match{}
		if !p(m, root.results[0].arg(), func() bool { return e.isSealed(m, root) }) {
			misses = append(misses, m.misses...)
			continue
		}
		// The other covered nodes go only if nothing reads them, since one may also be bound as a gain or a mask.
		old := slices.DeleteFunc(m.covered, func(n *node) bool { return !n.usesCache() })
		e.replace(append(old, root), replacement())
		count++
	}
	return count, misses
}

// isSealed reports whether the covered nodes can go, with their work done where the root is.
func (e *editor) isSealed(m *match, root *node) bool {
	for _, n := range m.covered {
		switch {
		case n != root && slices.ContainsFunc(n.results, func(v *value) bool { return e.escapes(v, m.covered) }):
			return m.refuse("the result of its %s is used elsewhere", n.op.Name)
		case n.usesCache():
			if other := e.nextUserOfCache(n, m.covered); other != nil {
				return m.refuse("%s uses its cache in between", other.op.Name)
			}
		case n.effects() != 0:
			return m.refuse("its %s may raise an error or draw random numbers", n.op.Name)
		}
	}
	return true
}

// nextUserOfCache returns the first node between n and the visited one that is not inside and shares n's cache, or nil.
func (e *editor) nextUserOfCache(n *node, inside []*node) (first *node) {
	caches := n.caches()
	isShared := func(cache *value) bool { return slices.Contains(caches, cache) }
	for _, later := range slices.Backward(e.waiting) {
		if later == n {
			break
		}
		if !e.removed[later] && slices.ContainsFunc(later.caches(), isShared) && !slices.Contains(inside, later) {
			first = later
		}
	}
	return first
}
