package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/internal/kvcache"
	"github.com/meshcast/meshcast/tensor"
)

// optimise runs the passes in order, and returns what each did.
func optimise(g *graph) (notes []string) {
	note := func(pass string, count int, what string) {
		notes = append(notes, fmt.Sprintf("%s: %d %s", pass, count, what))
	}
	note("identities", removeIdentities(g), "removed")
	note("unused ops", g.prune(), "removed")
	products, _ := g.rewrite(einsumAsMatMul)
	note("einsums", products, "turned into matrix products")
	for _, pass := range []struct {
		name string
		rule rule
	}{{"layer norms", spelledLayerNorm}, {"softmaxes", spelledSoftmax}, {"GELUs", spelledGELU}, {"ReLUs", spelledReLU}} {
		count, _ := g.rewrite(pass.rule)
		note(pass.name, count, "recognised among plain ops")
	}
	if slices.ContainsFunc(g.nodes, func(n *node) bool { return slices.ContainsFunc(n.results, isOffCPU) }) {
		return append(notes, "transformer layers: left to the device's own compiler")
	}
	count, misses := g.rewrite(transformerLayer(rearrangements{}))
	note("transformer layers", count, "fused")
	notes = append(notes, explainUnfused(g, misses)...)
	count, _ = g.rewrite(consecutiveLayers)
	note("consecutive layers", count, "joined to the one before")
	count, _ = g.rewrite(largeProduct)
	note("other large weights", count, "packed")
	return notes
}

// removeIdentities drops inactive dropout, and casts that change nothing.
func removeIdentities(g *graph) (count int) {
	for _, n := range g.nodes {
		if (n.op.Name != "dropout" && n.op.Name != "astype") || n.hasEffects() {
			continue
		}
		// An external can be written, and borrowed memory changed, while the result is held.
		if x := valueOf(n.args[0]); x.spec.Equal(n.results[0].spec) && (x.node != nil || !slices.Contains(g.outputs, n.results[0])) {
			g.substitute(n.results[0], x)
			count++
		}
	}
	return count
}

func (n *node) attends() bool {
	return n.op.Name == "softmax" || n.op.Name == "scaled_dot_product_attention" || n.op == kvcache.Attention
}

// projects reports whether n multiplies by a weight.
func (n *node) projects() bool {
	return n.op.Name == "linear" || n.op.Name == "matmul" && valueOf(n.args[1]).constant
}

// explainUnfused gives, for each attention that is left, the reason of the attempt at its layer that came furthest.
func explainUnfused(g *graph, misses []miss) (notes []string) {
	for i, n := range g.nodes {
		if !n.attends() {
			continue
		}
		following := g.nodes[i+1:]
		if next := slices.IndexFunc(following, (*node).attends); next >= 0 {
			following = following[:next]
		}
		// An attempt that stops short of the attention counts if it stays in the feed-forward half.
		following = following[slices.IndexFunc(following, (*node).projects)+1:]
		inFeedForward := func(m miss) bool {
			return !slices.ContainsFunc(m.reach, func(n *node) bool { return !slices.Contains(following, n) })
		}
		best := miss{reason: "no residual and feed-forward pair follow it", reach: []*node{n}}
		for _, m := range misses {
			if len(m.reach) > len(best.reach) && (m.attention == n || m.attention == nil && inFeedForward(m)) {
				best = m
			}
		}
		notes = append(notes, fmt.Sprintf("  the layer around %s (op %d) was left alone: %s", n.op.Name, i, best.reason))
	}
	return notes
}

// isPlainFloat reports whether the values have one dtype, in which fused kernels round as the plain ops do.
func isPlainFloat(values ...*value) bool {
	dtype := values[0].spec.DType
	return (dtype == tensor.Float32 || dtype == tensor.Float64) &&
		!slices.ContainsFunc(values, func(v *value) bool { return v != nil && v.spec.DType != dtype })
}

func isOffCPU(v *value) bool { return v.device != tensor.CPU }
