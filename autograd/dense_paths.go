package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/dist"
)

// The gradient of a dense tensor is dense, so one that comes from a mesh is summed at once, by a collective of its own.
// On the way to a leaf whose reducer will sum many together, it stays pending instead.

// densePaths returns the dense leaves that ops on a mesh have used and that isWanted accepts, and the nodes
// between them and those ops, such as a transpose. A hook must see a dense gradient, so it ends a path.
func densePaths(g *graph, isWanted func(leaf *node) bool) (found map[*node]bool) {
	for _, user := range g.order {
		for _, in := range user.inputs {
			if in.node == nil || !in.spec.IsDist() && !user.outputs[0].IsDist() {
				continue
			}
			var path []*node
			for n := in.node; n != nil && !found[n] && n.isDenseAndUnwatched(); n = n.passesGradientTo() {
				path = append(path, n)
				if n.leaf != nil && isWanted(n) {
					found = markAll(found, path)
				}
			}
			if last := len(path) - 1; last >= 0 && found[path[last].passesGradientTo()] {
				markAll(found, path)
			}
		}
	}
	return found
}

func markAll(marks map[*node]bool, nodes []*node) map[*node]bool {
	if marks == nil {
		marks = map[*node]bool{}
	}
	for _, n := range nodes {
		marks[n] = true
	}
	return marks
}

func (n *node) isDenseAndUnwatched() bool {
	n.lock.Lock()
	defer n.lock.Unlock()
	return !slices.ContainsFunc(n.outputs, (*dist.Spec).IsDist) && len(n.hooks) == 0
}

// passesGradientTo returns the only node that a built-in formula gives a gradient,
// if that is no larger than its own are.
func (n *node) passesGradientTo() *node {
	if !n.hasOneInput() || n.gradient.joint != nil || n.gradient.fromUser {
		return nil
	}
	in := n.inputs[slices.IndexFunc(n.inputs, func(in input) bool { return in.node != nil })]
	elements := 0
	for _, out := range n.outputs {
		elements += out.Shape.Size()
	}
	if in.spec.Shape.Size() > elements {
		return nil
	}
	return in.node
}

// layoutFor returns the layout in which the gradients along an edge are added.
func (p *pass) layoutFor(e edge, parts []*Tensor) *dist.Spec {
	spec := e.spec()
	if !p.reducing.pending[e.node] || spec.NDim() == 0 {
		return spec
	}
	first := slices.IndexFunc(parts, func(part *Tensor) bool { return part.Spec().IsPartial() })
	if first < 0 {
		return spec
	}
	mesh := parts[first].Spec().Mesh
	isElsewhere := func(part *Tensor) bool { return part.Spec().IsDist() && !part.Spec().Mesh.Equal(mesh) }
	if slices.ContainsFunc(parts, isElsewhere) {
		return spec
	}
	return spec.ReplicatedOn(mesh)
}
