package autograd

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
)

// traced collects what the open traces hear of one op. It is nil, and does nothing, if there are none.
type traced struct {
	inputs, planned, outputs []bridge.Layout
}

func layoutOf(spec *dist.Spec) bridge.Layout {
	return bridge.Layout{Mesh: spec.Mesh, Placements: spec.Placements}
}

// trace starts the op's span, and returns the function that ends it.
func (f *frame) trace(op *Op) (t *traced, end func()) {
	s, t := &f.scope.Settings, &traced{}
	run := settings.BeginOp(s, op.Name, f.reporter.Op)
	return t, func() { settings.EndOp(s, run, t.inputs, t.planned, t.outputs) }
}

// given comes before the operands are converted.
func (t *traced) given(operands []bridge.Operand) {
	if t != nil {
		t.inputs = layoutsOf(operands, nil)
	}
}

// runs says that the op has work of its own, and does not expand.
func (t *traced) runs(operands []bridge.Operand, p *plan) {
	if t != nil {
		t.planned = layoutsOf(operands, p.Plan)
	}
}

func layoutsOf(operands []bridge.Operand, p *dist.Plan) []bridge.Layout {
	layouts := make([]bridge.Layout, 0, len(operands))
	for i, o := range operands {
		switch {
		case o.Value == nil:
		case p != nil && i < len(p.In) && p.In[i] != nil:
			layouts = append(layouts, layoutOf(p.In[i]))
		default:
			layouts = append(layouts, layoutOf(o.Spec))
		}
	}
	return layouts
}

// gave notes the results, which are in all from first on, and returns all.
func (t *traced) gave(all []*Tensor, first int) []*Tensor {
	if t != nil {
		t.noteResults(all[first:])
	}
	return all
}

func (t *traced) noteResults(results []*Tensor) {
	for _, result := range results {
		t.outputs = append(t.outputs, layoutOf(result.Spec()))
	}
}
