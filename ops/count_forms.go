package ops

import (
	"github.com/meshcast/meshcast/internal/form"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

// These forms have results whose length depends on values. Each does its work on vectors as long
// as its operand, so that one program serves every length, and then reads that length alone.

// trueFirst returns the positions in a vector of flags, with those that are set first, and how many those are.
func trueFirst(flags *node) (positions, count *node) {
	return prim.Map(prim.Not, flags).As(prim.Uint8).ArgSort(0), flags.As(prim.Int64).Sum(0)
}

func leading(x *node, count int) *node { return x.Region([]int{0}, []int{count}) }

func truePositionsForm(l form.Local) (vectors []*node) {
	shape, found := l.In[0].Shape(), prim.Full(prim.Int64, []int{0}, 0)
	if shape.Size() > 0 {
		positions, count := trueFirst(flattened(l.Node(0)))
		length := l.Count(count, &positions)
		found = leading(positions, length)
	}
	for axis, n := range shape {
		vectors = append(vectors, prim.Map(prim.Remainder, found.Div(shape[axis+1:].Size()), n))
	}
	return vectors
}

func groupEqualForm(l form.Local) []*node {
	x := l.In[0]
	if x.Size() == 0 {
		none := prim.Full(prim.Int64, []int{0}, 0)
		return []*node{none, none.Reshape(x.Shape()...), none}
	}
	keys := flattened(keysForm(l.Node(0), x.DType()))
	order, places := keys.ArgSort(0), prim.Positions(keys.Shape, 0)
	sorted := keys.Take(order)
	begins := places.Eq(0).Or(sorted.Ne(sorted.Take(places.Sub(1))))
	if x.DType().IsFloat() {
		begins = begins.Or(sorted.Eq(uint64(nanKey)))
	}
	starts, count := trueFirst(begins)
	starts = prim.Where(places.Lt(count), starts, x.Size())
	firsts, counts := order.Take(starts), following(starts, x.Size()).Sub(starts)
	inverse := order.Scatter(prim.Put, order, countBefore(starts, places, true).Sub(1))
	groups := l.Count(count, &firsts, &inverse, &counts)
	return []*node{leading(firsts, groups), inverse.Reshape(x.Shape()...), leading(counts, groups)}
}

func repeatSourcesForm(l form.Local) []*node {
	counts := l.As(0, tensor.Int64)
	if counts.Size() == 0 {
		return []*node{counts}
	}
	before := l.Zeros(tensor.Int64, tensor.Shape{1})
	adding := scanner{state: tensor.Int64, inclusive: true}
	ends := tensors.Node(l.Stream, adding.advance(l.Local, before, [2]tensor.Dense{scanTerms: l.In[0]}, true))
	l.Check(counts, counts.Lt(0).Or(counts.Gt(tensor.MaxElements)).Or(ends.Gt(tensor.MaxElements)), badRepeats)
	total := l.Count(ends.At(counts.Size()-1), &ends)
	return []*node{countBefore(ends, prim.Positions([]int{total}, 0), true)}
}
