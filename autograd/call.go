package autograd

import (
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/tensor"
)

// Call is what an op's expansion or gradient formula works with. Its scope
// releases everything that the formula makes.
type Call struct {
	*Scope
	// Grads has the gradient of each result, with zeros for unused ones. Grad is the first.
	Grads []*Tensor
	Grad  *Tensor
	// Payload is the call's opaque argument, if the op has one.
	Payload bridge.Payload

	inputs  []any
	outputs []*Tensor
	specs   []*dist.Spec
	needed  []bool
	// expanding is the frame of the op that an expansion stands for.
	expanding *frame
}

// In returns an operand, converted: a *Tensor, a tensor.Scalar or nil. A
// gradient formula gets only the tensors that it said it uses.
func (c *Call) In(i int) any { return c.inputs[i] }

// Tensor returns an operand if it is a tensor, and otherwise nil.
func (c *Call) Tensor(i int) *Tensor {
	t, _ := c.inputs[i].(*Tensor)
	return t
}

// Inputs returns Tensor(i) for each operand.
func (c *Call) Inputs() []*Tensor {
	all := make([]*Tensor, len(c.inputs))
	for i := range all {
		all[i] = c.Tensor(i)
	}
	return all
}

// Out returns a result that the gradient formula said it uses.
func (c *Call) Out(i int) *Tensor { return c.outputs[i] }

// Needs reports whether backward wants an operand's gradient.
func (c *Call) Needs(i int) bool { return c.needed[i] }

// Like returns zeros with an operand's shape and layout. They take no memory
// and the planner keeps them in place, so a gradient op can take them to say
// where its result belongs.
func (c *Call) Like(i int) *Tensor { return c.Uniform(c.specs[i], 0) }

// Uniform returns a constant that takes no memory, with spec's shape and layout, but never a pending sum.
func (s *Scope) Uniform(spec *dist.Spec, element int64) *Tensor {
	return s.uniformOn(s.deviceForNew(), spec, element)
}

func (s *Scope) uniformOn(device tensor.Device, spec *dist.Spec, element int64) *Tensor {
	return constant(s.handle(state{
		value: values.Uniform(reduced(spec), tensor.IntScalar(element), device), pinned: inPlace,
	}))
}

func reduced(spec *dist.Spec) *dist.Spec {
	if !spec.IsPartial() {
		return spec
	}
	return spec.On(spec.Mesh, spec.Placements.Reduced())
}

// run applies an op with one result.
func (s *Scope) run(op *Op, args ...any) *Tensor { return s.Apply(nil, op, bridge.PackAll(args))[0] }

// Add returns a + b.
func (c *Call) Add(a, b any) *Tensor { return c.run(addOp, a, b) }

// Sub returns a - b.
func (c *Call) Sub(a, b any) *Tensor { return c.run(subtractOp, a, b) }

// Mul returns a * b.
func (c *Call) Mul(a, b any) *Tensor { return c.run(multiplyOp, a, b) }

// Div returns a / b.
func (c *Call) Div(a, b any) *Tensor { return c.run(divideOp, a, b) }

// Uses says which operands and results a gradient formula reads, so that only those are saved.
type Uses uint64

const (
	// Operands from this index on are saved together or not at all.
	lastInputBit = 55
	// UsesInputs covers every operand.
	UsesInputs Uses = 1<<(lastInputBit+1) - 1
)

// UsesIn covers one operand.
func UsesIn(i int) Uses { return 1 << min(i, lastInputBit) }

// UsesOut covers one result.
func UsesOut(i int) Uses { return 1 << min(lastInputBit+1+i, 63) }

type operandFormula struct {
	uses    Uses
	formula func(c *Call) *Tensor
}

// gradient is how a node turns its results' gradients into its operands'.
type gradient struct {
	each      []operandFormula
	joint     func(c *Call) []*Tensor
	jointUses Uses
	fromUser  bool
	labels    []string
}
