package compile

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/op/ref"
	"github.com/meshcast/meshcast/tensor"
)

// optimise runs the passes in order, and returns what each did.
func optimise(s *autograd.Scope, g *graph) (notes []string) {
	note := func(pass string, count int, what string) {
		notes = append(notes, fmt.Sprintf("%s: %d %s", pass, count, what))
	}
	note("identities", removeIdentities(g), "removed")
	note("unused ops", g.prune(), "removed")
	e := newEditor(g, s)
	products, _ := e.rewrite(einsumAsMatMul)
	note("einsums", products, "turned into matrix products")
	for _, pass := range []struct {
		name string
		rule rule
	}{{"layer norms", spelledLayerNorm}, {"softmaxes", spelledSoftmax}, {"GELUs", spelledGELU}, {"ReLUs", spelledReLU}} {
		count, _ := e.rewrite(pass.rule)
		note(pass.name, count, "recognised among plain ops")
	}
	if slices.ContainsFunc(g.nodes, func(n *node) bool { return slices.ContainsFunc(n.results, isMeta) }) {
		return append(notes, "transformer layers: not fused on the meta device")
	}
	count, misses := e.rewrite(transformerLayer(rearrangements{}))
	note("transformer layers", count, "fused")
	notes = append(notes, explainUnfused(g, misses)...)
	note("consecutive layers", joinLayers(e), "joined to the one before")
	count, _ = e.rewrite(largeProduct)
	note("other large weights", count, "packed")
	return notes
}

// removeIdentities has the readers of inactive dropout, and of casts that change nothing, read the operand.
func removeIdentities(g *graph) (count int) {
	isOutput, same := map[*value]bool{}, map[*value]*value{}
	for _, v := range g.outputs {
		isOutput[v] = true
	}
	for _, n := range g.nodes {
		n.args = settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
			if v := same[valueOf(a)]; v != nil {
				return v.arg()
			}
			return a
		})
		if (n.op != ref.Dropout && n.op != ref.AsType) || n.effects() != 0 {
			continue
		}
		// An external can be written, and borrowed memory changed, while the result is held.
		x, result := valueOf(n.args[0]), n.results[0]
		if x.spec.Equal(result.spec) && (x.node != nil || !isOutput[result]) {
			same[result] = x
		}
	}
	for i, v := range g.outputs {
		g.outputs[i] = cmp.Or(same[v], v)
	}
	return len(same)
}

// isPlainFloat reports whether the values have one dtype, in which fused kernels round as the plain ops do.
func isPlainFloat(values ...*value) bool {
	dtype := values[0].spec.DType
	return (dtype == tensor.Float32 || dtype == tensor.Float64) &&
		!slices.ContainsFunc(values, func(v *value) bool { return v != nil && v.spec.DType != dtype })
}

func isMeta(v *value) bool { return v.device == tensor.Meta }

// areOn reports whether the values are all on a device. A packed weight cannot move to another.
func areOn(device tensor.Device, values ...*value) bool {
	return !slices.ContainsFunc(values, func(v *value) bool { return v.device != device })
}
