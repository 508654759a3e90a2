package bridge

import (
	"encoding/binary"
	"fmt"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/tensor"
)

// Operand is a tensor argument, a scalar that stands in for one, or None.
type Operand struct {
	Name string
	// Element counts from 1 within a list argument, and is 0 outside one.
	Element int
	Tensor  Tensor
	Scalar  tensor.Scalar
	// Spec and Value are the tensor's, as the caller read them. The operand holds
	// Value. One with only a Spec is checked and traced like the others, but stays as it is.
	Spec  *dist.Spec
	Value *dist.Value
}

// Label names the operand as its caller would.
func (o *Operand) Label() string {
	if o.Element > 0 {
		return fmt.Sprintf("%s[%d]", o.Name, o.Element-1)
	}
	return o.Name
}

// Call is an op's arguments, bound to its parameters. It can be reused after Reset.
type Call struct {
	// Args has one entry for each parameter, with defaults filled in.
	Args []Arg
	// Operands lists the operand parameters in order, with lists spread out.
	Operands []Operand
	Payload  Payload
	// Key encodes the attributes. Calls with equal keys pass or fail Validate together.
	Key []byte
}

// Bind matches args to the signature and checks the operands' types.
func (c *Call) Bind(s *Signature, args []Arg) {
	if len(args) > len(s.Params) {
		fault.Raise(fault.Type, "takes at most %d arguments, got %d", len(s.Params), len(args))
	}
	for i := range s.Params {
		p := &s.Params[i]
		a := &p.Default
		if i < len(args) && !is[Default](args[i]) {
			a = &args[i]
		} else if !p.Optional {
			fault.Raise(fault.Type, "%s is missing; it must be %s", p.Name, kinds[p.Kind].expected)
		}
		c.Args = append(c.Args, *a)
		c.bindOne(p, a)
	}
}

func (c *Call) bindOne(p *Param, a *Arg) {
	switch p.Kind {
	case KindTensor, KindOperand:
		t, ok := a.Object.(Tensor)
		if !ok {
			p.Check(*a)
		}
		// Filling the new operand in place is measurably cheaper than copying one in.
		c.Operands = append(c.Operands, Operand{})
		o := &c.Operands[len(c.Operands)-1]
		o.Name, o.Tensor, o.Scalar = p.Name, t, a.Scalar
	case KindTensorList:
		p.Check(*a)
		items, _ := a.Object.(List)
		c.Key = binary.AppendUvarint(c.Key, uint64(len(items)))
		for i, item := range items {
			o := Operand{Name: p.Name, Element: i + 1}
			if o.Tensor, _ = item.Object.(Tensor); o.Tensor == nil {
				refuse(o.Label(), KindTensor, item)
			}
			c.Operands = append(c.Operands, o)
		}
	case KindIndex:
		c.bindIndex(p, a)
	case KindGenerator, KindPayload:
		p.Check(*a)
		c.Payload, _ = a.Object.(Payload)
	default:
		c.Key = a.AppendKey(c.Key)
	}
}

// Validate checks the type of every argument.
func (c *Call) Validate(s *Signature) {
	for i := range s.Params {
		s.Params[i].Check(c.Args[i])
	}
}

// Reset releases the operands' values and empties the call.
func (c *Call) Reset() {
	Release(c.Operands)
	c.Args, c.Operands, c.Key, c.Payload = c.Args[:0], c.Operands[:0], c.Key[:0], nil
}

// Release releases the operands' values.
func Release(operands []Operand) {
	for i := range operands {
		operands[i].Value.Release()
	}
}
