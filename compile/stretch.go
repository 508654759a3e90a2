package compile

import (
	"fmt"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/fused"
	"github.com/meshcast/meshcast/tensor"
)

// stretch is a run of nodes that only add primitives to a device's queue. A replay adds them all as one call.
type stretch struct {
	nodes           []*node
	inputs, outputs []*value
	// spent has the inputs that no later node reads.
	spent []*value
	owner uint64
}

// hostFirst puts the nodes that need the host before those that do not, and returns how many they are.
// If there is no such order, or no device, it changes nothing and counts them all.
func hostFirst(nodes []*node) int {
	var onHost, onDevice []*node
	isLate := map[*value]bool{}
	for _, n := range nodes {
		if !n.needsHost() {
			onDevice = append(onDevice, n)
			for _, v := range n.results {
				isLate[v] = true
			}
			continue
		}
		onHost = append(onHost, n)
		if slices.ContainsFunc(n.operands(), func(v *value) bool { return isLate[v] }) {
			return len(nodes)
		}
	}
	if !slices.ContainsFunc(onDevice,
		func(n *node) bool { return slices.ContainsFunc(n.results, (*value).isOnDevice) }) {
		return len(nodes)
	}
	copy(nodes, append(onHost, onDevice...))
	return len(onHost)
}

func (v *value) isOnDevice() bool { return v.spec != nil && fused.RunsPrograms(v.device) }

// needsHost reports whether a node does more in a replay than compute on a device, as an update does, or a warning.
func (n *node) needsHost() bool {
	isOnHost := func(v *value) bool { return v.isCache || v.spec != nil && v.device == tensor.CPU }
	hasState := func(a bridge.Arg) bool {
		_, isStack := a.Object.(*fused.Stack)
		_, isPayload := a.Object.(bridge.Payload)
		return isPayload && !isStack
	}
	return n.effects()&^autograd.MayRaise != 0 || len(n.overwritten()) > 0 || tape.Warns(n.op, n.args) ||
		slices.ContainsFunc(n.args, hasState) || slices.ContainsFunc(slices.Concat(n.operands(), n.results), isOnHost)
}

// newStretch returns nil for no nodes.
func newStretch(nodes []*node, lastUse map[*value]*node) *stretch {
	if len(nodes) == 0 {
		return nil
	}
	st, isInside, isListed := &stretch{nodes: nodes, owner: tape.NewOwner()}, map[*node]bool{}, map[*value]bool{}
	for _, n := range nodes {
		isInside[n] = true
	}
	for _, n := range nodes {
		for _, v := range n.operands() {
			if !isListed[v] {
				st.inputs = append(st.inputs, v)
				isListed[v] = true
				if isInside[lastUse[v]] {
					st.spent = append(st.spent, v)
				}
			}
		}
		for _, v := range n.results {
			isListed[v] = true
			if !isInside[lastUse[v]] {
				st.outputs = append(st.outputs, v)
			}
		}
	}
	return st
}

// applyStretch is apply for each node of a stretch, which may be nil.
func (r *run) applyStretch(st *stretch) (refusal string) {
	if st == nil {
		return ""
	}
	if !tape.MayRepeat(r.steps) {
		return r.applyAll(st.nodes)
	}
	inputs := make([]*autograd.Tensor, len(st.inputs))
	for i, v := range st.inputs {
		inputs[i] = r.known[v].(*autograd.Tensor)
	}
	// A check's error names the line of the call.
	key := fmt.Appendln(nil, r.variant.name(), r.steps.Device, settings.Site(&r.steps.Settings))
	outputs := tape.Repeat(r.steps, st.owner, key, inputs, func(given []*autograd.Tensor) (made []*autograd.Tensor) {
		inner := &run{r.steps, r.lastUse, map[*value]any{}, map[*value]*autograd.Tensor{}, nil, r.variant}
		defer inner.release()
		for i, v := range st.inputs {
			inner.set(v, given[i].Retain())
		}
		refusal = inner.applyAll(st.nodes)
		if refusal != "" {
			return nil
		}
		for _, v := range st.outputs {
			made = append(made, inner.made[v].Retain())
		}
		return made
	})
	for i, t := range outputs {
		r.set(st.outputs[i], t)
	}
	for _, v := range st.spent {
		r.made[v].Release()
		delete(r.made, v)
	}
	return refusal
}
