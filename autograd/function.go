package autograd

import (
	"slices"
	"sync/atomic"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// Function is one call of a computation whose gradient the user wrote. Both
// directions see global tensors, already converted.
type Function struct {
	Name string
	// Inputs names each input, for traces and errors.
	Inputs []string
	// Forward runs without gradients. It returns its results, then nil, then the tensors to save.
	Forward Callback
	// Backward gets the results' gradients, then nil, then the saved tensors. It
	// returns a gradient, or nil, for each input.
	Backward Callback
}

// ApplyFunction runs fn on the inputs and records its Backward.
func (s *Scope) ApplyFunction(fn Function, inputs []*Tensor) []*Tensor {
	defer fault.Name(fn.Name)
	inner := s.Inner(fn.Name)
	inner.NoGrad = true
	defer inner.Close()
	converted := inner.ConvertAll(&s.Settings, fn.Name, fn.Inputs, inputs)
	returned := inner.CallUser(fn.Forward, converted...)
	split := slices.Index(returned, nil)
	if split < 0 || slices.Contains(returned[split+1:], nil) {
		fault.Raise(fault.Type, "forward must return tensors and save only tensors")
	}
	outputs, saved := returned[:split], returned[split+1:]

	// Results take part in conversion, so that a dense one joins the inputs' mesh.
	names := slices.Concat(fn.Inputs, slices.Repeat([]string{"result"}, len(outputs)))
	placed := inner.ConvertAll(&s.Settings, fn.Name, names, slices.Concat(converted, outputs))[len(inputs):]
	var n *node
	if !s.NoGrad && slices.ContainsFunc(converted, (*Tensor).RequiresGrad) {
		n = inner.recordFunction(fn, converted, outputs, placed, saved)
		defer n.release()
	}
	results := make([]*Tensor, len(placed))
	for slot, t := range placed {
		result := state{value: t.Value()}
		if n != nil && result.value.Spec.DType.IsFloat() {
			result.edge = edge{n.retain(), slot}
		} else {
			result.cutOff = slices.ContainsFunc(inputs, func(t *Tensor) bool { return s.cutsOff(t.peek()) })
		}
		results[slot] = s.handle(result)
	}
	return results
}

// ConvertAll passes tensors through the casting layer with the given settings,
// and returns handles in this scope that keep their places in the graph.
func (s *Scope) ConvertAll(settings *bridge.Settings, op string, names []string, tensors []*Tensor) []*Tensor {
	if len(names) != len(tensors) {
		fault.Raise(fault.Type, "takes %d tensors, got %d", len(names), len(tensors))
	}
	if d := idleDirection(); d != nil && !slices.Contains(tensors, nil) {
		defer d.busy(true)()
		return d.Convert(s, tensors, func(placed []*Tensor) []*Tensor {
			return s.ConvertAll(settings, op, names, placed)
		})
	}
	operands := make([]bridge.Operand, len(tensors))
	defer bridge.Release(operands)
	for i, t := range tensors {
		if t == nil {
			fault.Raise(fault.Type, "%s must be a tensor, got None", names[i])
		}
		v := t.Value()
		operands[i] = bridge.Operand{Name: names[i], Spec: v.Spec, Value: v}
	}
	if values.AnyStages() {
		joinStages(settings, op, operands, func(i int) bool { return tensors[i].peek().pinned != unpinned })
	}
	convert(settings, op, operands)
	converted := make([]*Tensor, len(tensors))
	for i, t := range tensors {
		st := t.acquire()
		st.value.Release()
		st.value = operands[i].Value.Retain()
		converted[i] = s.handle(st)
	}
	return converted
}

func (s *Scope) recordFunction(fn Function, inputs, outputs, placed, saved []*Tensor) *node {
	n := newNode(fn.Name, &gradient{labels: fn.Inputs, fromUser: true})
	for _, t := range inputs {
		n.inputs = append(n.inputs, input{edge: edge{t.node.retain(), t.slot}, spec: t.value.Spec, pinned: t.pinned})
	}
	for _, t := range placed {
		n.outputs, n.device = append(n.outputs, t.value.Spec), t.value.Device()
	}
	c := s.context("")
	defer c.Stream.Close()
	kept := &keptTensors{backward: fn.Backward}
	n.saved = &savedValues{outputs: make([]*dist.Value, len(placed)), payload: kept}
	kept.Retain()
	for _, t := range saved {
		// A saved result points back at this node, which must not hold itself.
		slot := slices.IndexFunc(outputs, func(output *Tensor) bool { return output.value == t.value && t.node == nil })
		var st state
		if slot < 0 {
			st = state{value: owned(&c.Stream, t.value), edge: edge{t.node.retain(), t.slot}, pinned: t.pinned}
		} else if n.saved.outputs[slot] == nil {
			n.saved.outputs[slot] = owned(&c.Stream, placed[slot].value)
		}
		kept.states = append(kept.states, st)
		kept.slots = append(kept.slots, slot)
	}
	n.gradient.joint = functionBackward
	return n
}

func functionBackward(c *Call) []*Tensor {
	kept := c.Payload.(*keptTensors)
	args := append(slices.Clone(c.Grads), nil)
	for i, st := range kept.states {
		if slot := kept.slots[i]; slot >= 0 {
			args = append(args, c.Out(slot))
		} else {
			args = append(args, c.handle(st.retain()))
		}
	}
	return c.CallUser(kept.backward, args...)
}

// keptTensors is what a Function's node holds until backward.
type keptTensors struct {
	backward Callback
	holders  atomic.Int32
	// states is empty where slots names the result that was saved.
	states []state
	slots  []int
}

// kept returns nil unless a Function saved the values.
func (s *savedValues) kept() (kept *keptTensors) {
	if s != nil {
		kept, _ = s.payload.(*keptTensors)
	}
	return kept
}

func (k *keptTensors) Retain() {
	if k.holders.Add(1) == 1 {
		k.backward.Retain()
	}
}

func (k *keptTensors) Release() {
	if k.holders.Add(-1) == 0 {
		k.backward.Release()
		for _, st := range k.states {
			st.release()
		}
	}
}
