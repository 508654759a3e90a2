package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/internal/kvcache"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/internal/weight"
)

func (n *node) attends() bool {
	return n.op == ref.Softmax || n.op == ref.ScaledDotProductAttention || n.op == kvcache.Attention
}

// projects reports whether n multiplies by a weight.
func (n *node) projects() bool {
	return n.op == ref.Linear || n.op == weight.Linear || n.op == ref.MatMul && valueOf(n.args[1]).constant
}

// explainUnfused gives, for each attention that is left, the reason of the attempt at its layer that came furthest.
func explainUnfused(g *graph, misses []miss) (notes []string) {
	best := map[*node]miss{}
	for _, n := range g.nodes {
		if n.attends() {
			best[n] = miss{reason: "no residual and feed-forward pair follow it", reach: []*node{n}}
		}
	}
	follows := feedForwardHalves(g)
	for _, m := range misses {
		attention := m.attention
		// An attempt that stops short of the attention counts if it stays in the feed-forward half.
		strays := func(n *node) bool { return follows[n] != follows[m.reach[0]] }
		if attention == nil && len(m.reach) > 0 && !slices.ContainsFunc(m.reach, strays) {
			attention = follows[m.reach[0]]
		}
		if old, isLeft := best[attention]; isLeft && len(m.reach) > len(old.reach) {
			best[attention] = m
		}
	}
	for i, n := range g.nodes {
		if m, isLeft := best[n]; isLeft {
			notes = append(notes,
				fmt.Sprintf("  the layer around %s (op %d) was left alone: %s", n.op.Name, i, m.reason))
		}
	}
	return notes
}

// feedForwardHalves maps the nodes between an attention's output projection and the next attention to the first.
func feedForwardHalves(g *graph) map[*node]*node {
	follows := map[*node]*node{}
	for i, attention := range g.nodes {
		if !attention.attends() {
			continue
		}
		following := g.nodes[i+1:]
		if next := slices.IndexFunc(following, (*node).attends); next >= 0 {
			following = following[:next]
		}
		for _, n := range following[slices.IndexFunc(following, (*node).projects)+1:] {
			follows[n] = attention
		}
	}
	return follows
}
