package autograd

import (
	"slices"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
)

// joinStages brings the operands that lie on different stages of a pipeline to one,
// and publishes the 0-d ones that need it.
// Any stage would give the right answer. A parameter's is the one that the user meant.
func joinStages(settings *bridge.Settings, op string, operands []bridge.Operand, isPinned func(operand int) bool) {
	var to *dist.Mesh
	for i, o := range operands {
		if o.Spec != nil && o.Spec.NDim() > 0 && values.WholeOf(o.Spec.Mesh) != nil && (to == nil || isPinned(i)) {
			to = o.Spec.Mesh
		}
	}
	for i := range operands {
		o := &operands[i]
		if o.Value == nil || !o.Spec.IsDist() {
			continue
		}
		isElsewhere := func(other bridge.Operand) bool {
			return other.Spec != nil && other.Spec.IsDist() && !other.Spec.Mesh.Equal(o.Spec.Mesh)
		}
		switch {
		case values.IsConfined(o.Value) && (!values.IsConfining() || slices.ContainsFunc(operands, isElsewhere)):
			replaceOperand(settings, op, o, publish)
		case to != nil && o.Spec.NDim() > 0 && !o.Spec.Mesh.Equal(to) && values.AreOfOnePipeline(o.Spec.Mesh, to):
			replaceOperand(settings, op, o, reshardOp, to, o.Spec.Placements.Reduced())
		}
	}
}

func replaceOperand(settings *bridge.Settings, within string, o *bridge.Operand, op *Op, args ...any) {
	defer machinery{}.Busy(true)()
	s := (&Scope{Settings: *settings, NoGrad: true}).Inner(within)
	defer s.Close()
	moved := s.run(op, append([]any{s.Wrap(o.Value.Retain())}, args...)...).Value()
	o.Value.Release()
	o.Value, o.Spec = moved, moved.Spec
}

var publish = &Op{Name: "publish", Params: []bridge.Param{inputParam}}

func init() {
	publish.Define = func(d *Def) {
		d.Exchange(func(r *dist.Runner) { r.Out = append(r.Out, values.Publish(&r.Context, r.In[0])) })
	}
}
