package autoplan

import (
	"slices"
	"strings"
)

// segment is the nodes from one place where the model can be cut to the next.
type segment struct {
	// name is that of the module which starts it, and is empty for the first.
	name       string
	first, end int
	// blocks are those inside it, and parameters those that it reads.
	blocks     []*span
	parameters []*value
}

// segments has one begin at each layer, and at the module that follows the last.
func (g *graph) segments() []*segment {
	// A cut must come later among the parameters too, since a pipeline deals those out in the model's order.
	places := map[string]int{}
	for i, v := range slices.Backward(g.parameters) {
		for name := v.name; strings.Contains(name, "."); {
			name = name[:strings.LastIndex(name, ".")]
			places[name] = i
		}
	}
	all, place := []*segment{{}}, 0
	add := func(call *span) bool {
		isCut := places[call.name] > place && g.calls[call.name] == 1 && call.first > all[len(all)-1].first
		if isCut {
			all = append(all, &segment{name: call.name, first: call.first})
			place = places[call.name]
		}
		return isCut
	}
	layers := g.layers(1)
	for _, layer := range layers {
		add(layer)
	}
	var addNext func(call *span) bool
	addNext = func(call *span) bool {
		return call.first >= layers[len(layers)-1].end && add(call) || slices.ContainsFunc(call.children, addNext)
	}
	if len(layers) > 0 {
		addNext(g.root)
	}
	blocks := g.blocks()
	for i, s := range all {
		s.end = len(g.nodes)
		if i+1 < len(all) {
			s.end = all[i+1].first
		}
		s.blocks = slices.DeleteFunc(slices.Clone(blocks), func(b *span) bool {
			return b.first < s.first || b.end > s.end
		})
		for _, n := range g.nodes[s.first:s.end] {
			for _, v := range n.operands {
				if v.role == parameter && !slices.Contains(s.parameters, v) {
					s.parameters = append(s.parameters, v)
				}
			}
		}
	}
	return all
}

// rows counts those of the batch, and is 0 unless all its tensors have as many.
func (g *graph) rows() (rows int) {
	for _, v := range g.inputs {
		switch {
		case v.spec.NDim() == 0:
		case rows > 0 && v.spec.Shape[0] != rows:
			return 0
		default:
			rows = v.spec.Shape[0]
		}
	}
	return rows
}
