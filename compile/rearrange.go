package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// There are many ways to spell the split into heads. So a pattern takes any
// chain of views, and finds out what it does by running it on element numbers.

// chain leads from a source to a result through views. It lists their results, last first.
type chain struct {
	source, result *value
	views          []*value
}

func (n *node) onlyRearranges() bool {
	return n != nil && !n.inPlace && (n.op.View || n.op == ref.Clone) && len(n.operands()) == 1 && valueOf(n.args[0]) != nil
}

// rearranged matches views of p and binds them. Given a factor, it takes scaling among them too.
func rearranged(bound *chain, factor *float64, p pattern) pattern {
	var walk func(m *match, a bridge.Arg, sofar chain, rest func() bool) bool
	walk = func(m *match, a bridge.Arg, sofar chain, rest func() bool) bool {
		n := producer(a)
		if operand, by, ok := scaling(n); ok && factor != nil {
			return m.cover(n, func() bool {
				return assume(factor, *factor*by, func() bool { return walk(m, operand, sofar, rest) })
			})
		}
		if n.onlyRearranges() {
			sofar.views = append(slices.Clip(sofar.views), origin(a))
			return m.cover(n, func() bool { return walk(m, n.args[0], sofar, rest) })
		}
		sofar.source = origin(a)
		return assume(bound, sofar, func() bool { return p(m, a, rest) })
	}
	return func(m *match, a bridge.Arg, rest func() bool) bool {
		return valueOf(a) != nil && walk(m, a, chain{result: valueOf(a)}, rest)
	}
}

// rearrangements remembers what chains do, since each layer of a model has the same ones.
type rearrangements map[string][]int64

// indices returns, for each element of the chain's result, the row-major index of its source.
func (known rearrangements) indices(c chain) []int64 {
	key := fmt.Append(nil, c.source.spec.Shape)
	for _, v := range c.views {
		key = appendRecipe(key, v.node, v, func(*value) string { return "" })
	}
	if known[string(key)] == nil {
		s := autograd.Default.Nest()
		s.Owning, s.Device = true, tensor.CPU
		defer s.Close()
		t := op.Reshape(s, op.Arange(s, c.source.spec.Shape.Size()), c.source.spec.Shape)
		for _, v := range slices.Backward(c.views) {
			t = v.node.run(s, map[*value]any{valueOf(v.node.args[0]): t})[slices.Index(v.node.results, v)]
		}
		numbers := s.Read("compile", t)
		defer numbers.Release()
		known[string(key)] = tensor.ToSlice[int64](numbers)
	}
	return known[string(key)]
}

// headShape is the shape of queries, keys or values.
type headShape struct{ batch, heads, tokens, width int }

func (h headShape) size() int { return h.batch * h.heads * h.tokens * h.width }

// each calls visit with every element's row-major index, its token among all the batch's, and its column among all heads'.
func (h headShape) each(transposed bool, visit func(index, token, column int) bool) bool {
	for matrix := range h.batch * h.heads {
		for t := range h.tokens {
			for j := range h.width {
				index := t*h.width + j
				if transposed {
					index = j*h.tokens + t
				}
				if !visit(matrix*h.tokens*h.width+index, matrix/h.heads*h.tokens+t, matrix%h.heads*h.width+j) {
					return false
				}
			}
		}
	}
	return true
}

// headColumns returns the column of the source that each column of each head is, or
// nil unless the chain gives every token its own row of the source, split in that one way.
func (known rearrangements) headColumns(c chain, h headShape, transposed bool) []int {
	source := c.source.spec.Shape
	stride := source[len(source)-1]
	if c.result.spec.Shape.Size() != h.size() || source.Size() != h.batch*h.tokens*stride {
		return nil
	}
	indices, columns := known.indices(c), make([]int, h.heads*h.width)
	if !h.each(transposed, func(index, token, column int) bool {
		if token == 0 {
			columns[column] = int(indices[index])
		}
		return columns[column] < stride && int(indices[index]) == token*stride+columns[column]
	}) {
		return nil
	}
	return columns
}

// joinsHeads reports whether the chain puts each token's heads side by side, in order.
func (known rearrangements) joinsHeads(c chain, h headShape) bool {
	shape := c.result.spec.Shape
	if c.source.spec.Shape.Size() != h.size() || shape.Size() != h.size() || shape[len(shape)-1] != h.heads*h.width {
		return false
	}
	indices := known.indices(c)
	return h.each(false, func(index, token, column int) bool { return int(indices[token*h.heads*h.width+column]) == index })
}
