package compile

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fused"
)

// run is one replay of a program. It frees each value after the last node that needs it.
type run struct {
	// steps owns nothing.
	steps   *autograd.Scope
	lastUse map[*value]*node
	// known has the tensor or the cache for each value, and made those that the run holds.
	known map[*value]any
	made  map[*value]*autograd.Tensor
	// lent marks the tensors in made that are the user's own, for an update to overwrite.
	lent    map[*value]bool
	variant *variant
}

func (p *program) newRun(s *autograd.Scope) *run {
	return &run{forReplay(s), p.lastUse, map[*value]any{}, map[*value]*autograd.Tensor{}, map[*value]bool{}, nil}
}

// forReplay returns a scope for a program's ops, among which are any casts that autocast made.
func forReplay(s *autograd.Scope) *autograd.Scope {
	steps := s.Nest()
	steps.Autocast = 0
	return steps
}

// set takes over the caller's hold on t.
func (r *run) set(v *value, t *autograd.Tensor) { r.known[v], r.made[v] = t, t }

func (r *run) release() {
	for _, t := range r.made {
		t.Release()
	}
}

func (r *run) applyAll(nodes []*node) (refusal string) {
	for _, n := range nodes {
		refusal = r.apply(n)
		if refusal != "" {
			break
		}
	}
	return refusal
}

// apply runs a node. It gives up, with the reason, if a shape turns out to depend on the data.
func (r *run) apply(n *node) (refusal string) {
	operands := n.operands()
	var outputs []*autograd.Tensor
	if n.call == nil {
		outputs = n.runWith(r.steps, r.variant.argsOf(n), r.known)
	} else {
		outputs = r.repeat(n, operands)
	}
	if len(outputs) != len(n.results) {
		autograd.ReleaseAll(outputs)
		return "the number of results of " + n.op.Name + " depends on the data"
	}
	for i, v := range n.results {
		r.set(v, outputs[i])
	}
	for _, v := range n.results {
		if v.spec != nil && !r.made[v].Spec().Shape.Equal(r.variant.shapeOf(v)) {
			return "the shape of the result of " + n.op.Name + " depends on the data"
		}
		// The layers have finished the sum that was pending in the capture.
		// Only a result of the program needs that layout.
		if n.op != fused.Transformer || r.lastUse[v] == nil ||
			!slices.ContainsFunc(v.spec.Placements, dist.Placement.IsPartial) {
			r.set(v, placed(r.steps, r.made[v], v))
		}
	}
	for _, v := range slices.Concat(operands, n.results) {
		if r.lastUse[v] == n {
			r.made[v].Release()
			delete(r.made, v)
		}
	}
	return ""
}

// repeat runs a node of a training step as it ran in the capture, and in the memory of an operand that it reads last.
func (r *run) repeat(n *node, operands []*value) []*autograd.Tensor {
	handles := make([]*autograd.Tensor, len(operands))
	for i, v := range operands {
		handles[i] = r.made[v]
		if r.lent[v] {
			continue
		}
		// An operand that is needed again, or that is given twice, gets a handle of its own.
		if i < n.call.Updates && r.lastUse[v] != n || slices.Index(operands, v) < i {
			handles[i] = r.steps.Alias(handles[i])
			defer handles[i].Release()
		}
		tape.Pin(handles[i], n.call.Pins[i])
	}
	next := 0
	args := settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
		switch object := a.Object.(type) {
		case *value:
			a.Object, next = handles[next], next+1
		case userCode:
			a.Object = object.In(r.steps)
		}
		return a
	})
	tape.Within(r.steps, n.call.Within)
	if n.call.Confined {
		defer values.Confine(values.Confine(true))
	}
	switch {
	case n.call.Updates > 0:
		tape.Update(r.steps, n.op, n.call.Updates, args)
		results := make([]*autograd.Tensor, n.call.Updates)
		for i := range results {
			results[i] = r.steps.Wrap(handles[i].Value())
		}
		return results
	case len(operands) > 0 && valueOf(n.args[0]) == operands[0] &&
		r.lastUse[operands[0]] == n && (n.call.OnePass || n.call.Consumes):
		return tape.Consume(r.steps, n.op, args)
	default:
		return r.steps.Apply(nil, n.op, args)
	}
}
