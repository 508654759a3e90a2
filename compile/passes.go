package compile

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fused"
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
	}{
		{"layer norms", spelledLayerNorm}, {"RMS norms", spelledRMSNorm}, {"softmaxes", spelledSoftmax},
		{"GELUs", spelledGELU}, {"SiLUs", spelledSiLU}, {"ReLUs", spelledReLU},
	} {
		count, _ := e.rewrite(pass.rule)
		note(pass.name, count, "recognised among plain ops")
	}
	if slices.ContainsFunc(g.nodes, func(n *node) bool { return slices.ContainsFunc(n.results, isMeta) }) {
		return append(notes, "transformer layers: not fused on the meta device")
	}
	count, _ := e.rewrite(quantizedProduct)
	note("products with dequantised weights", count, "made to read the blocks")
	count, misses := e.rewrite(transformerLayer(splits{}, g.inputs))
	note("transformer layers", count, "fused")
	notes = append(notes, explainUnfused(g, misses)...)
	shareTables(g)
	e = newEditor(g, s)
	note("consecutive layers", joinLayers(e), "joined to the one before")
	count, _ = e.rewrite(largeProduct)
	note("other large weights", count, "packed")
	count, _ = e.rewrite(normalizedConvolution)
	if count > 0 {
		note("convolutions", count, "fused with their batch norm, and any residual and ReLU")
	}
	return notes
}

// removeIdentities has the readers of inactive dropout, and of casts that change nothing, read the operand.
func removeIdentities(g *graph) (count int) {
	isOutput, same := map[*value]bool{}, map[*value]*value{}
	for _, v := range g.outputs {
		isOutput[v] = true
	}
	for _, n := range g.nodes {
		n.replaceOperands(same)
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

// shareTables has the layers that make the same rotary tables read one copy.
func shareTables(g *graph) {
	isWanted := map[*value]bool{}
	for _, n := range slices.Backward(g.nodes) {
		if n.op == fused.RotaryTables || n.op != fused.Transformer && len(n.results) == 1 && isWanted[n.results[0]] {
			for _, v := range append(n.operands(), n.results[0]) {
				isWanted[v] = true
			}
		}
	}
	same, first := map[*value]*value{}, map[string]*value{}
	for _, n := range g.nodes {
		if len(same) > 0 {
			n.replaceOperands(same)
		}
		if len(n.results) != 1 || !isWanted[n.results[0]] || n.inPlace ||
			n.effects() != 0 || n.op == fused.Transformer {
			continue
		}
		v := n.results[0]
		key := string(appendRecipe(fmt.Append(nil, v.spec, v.device), n, v, func(v *value) string {
			return fmt.Sprintf("%p", v)
		}))
		if first[key] == nil {
			first[key] = v
		} else {
			same[v] = first[key]
		}
	}
	g.prune()
}

// replaceOperands has n read, in place of some values, others that are the same.
func (n *node) replaceOperands(same map[*value]*value) {
	if n.op == fused.Transformer {
		for i := range n.layers {
			n.layers[i].Layer = fused.Renamed(&n.layers[i].Layer, func(v *value) *value { return cmp.Or(same[v], v) })
		}
	}
	n.args = settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
		if v := same[valueOf(a)]; v != nil {
			return v.arg()
		}
		return a
	})
}

func isMeta(v *value) bool { return v.device == tensor.Meta }

// areOn reports whether the values are all on a device. Otherwise each call would copy the weights.
func areOn(device tensor.Device, values ...*value) bool {
	return !slices.ContainsFunc(values, func(v *value) bool { return v.device != device })
}
