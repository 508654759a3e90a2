package prim

import "slices"

// Body is work that programs call, in place of building its nodes again. It has no calls itself, and never changes.
type Body struct {
	*Program
	serial int
}

// NewBody takes a program from Inlined, whose Inputs become the parameters of a call.
func NewBody(inlined *Program) *Body { return &Body{inlined, int(serials.Add(1))} }

// Call returns a node that stands for all of a body's outputs, given a node for each of its Inputs.
func (b *Body) Call(operands []*Node) *Node {
	n := newNode(Call, Type{DType: Bool}, []int{b.serial}, operands...)
	n.body = b
	return n
}

// Result returns one output of a call of the body, which may have been put After checks.
func (b *Body) Result(call *Node, output int) *Node {
	return newNode(Result, b.Outputs[output].Type, []int{output}, call)
}

// HasCalls reports whether the program must be Inlined to run.
func (p *Program) HasCalls() bool { return slices.Contains(p.ops, Call) }

// Inlined returns a copy of the program with the steps of bodies in place of their calls. It shares no node that can
// change. Origins has the step of p for each Input and Host node, apart from the Host nodes of bodies.
func (p *Program) Inlined() (inlined *Program, origins map[*Node]int) {
	origins = map[*Node]int{}
	copies := p.copies(func(step int) *Node {
		leaf := &Node{Op: p.ops[step], Type: p.Steps[step].Type}
		origins[leaf] = step
		if leaf.Op == Host {
			leaf.Data = p.Steps[step].Data
		}
		return leaf
	})
	inlined = NewProgram(p.outputsAmong(copies), nil)
	for old, output := range p.Donated {
		leaf := copies[p.Position[old]]
		if _, isRead := inlined.Position[leaf]; isRead {
			inlined.Donated[leaf] = output
		}
	}
	key := inlined.Key()
	inlined.key = &key
	return inlined, origins
}

// copies returns a new node for each step that is not a call.
func (p *Program) copies(leaf func(step int) *Node) []*Node {
	copies, results := make([]*Node, len(p.Steps)), map[int32][]*Node{}
	for i, n := range p.Steps {
		from := p.Operands(i)
		operands := make([]*Node, len(from))
		for j, position := range from {
			operands[j] = copies[position]
		}
		switch op := p.ops[i]; {
		case op == Input || op == Host:
			copies[i] = leaf(i)
		case op == Call:
			results[int32(i)] = n.body.outputsFor(operands)
		case op == Checked && operands[0] == nil:
			results[int32(i)] = results[from[0]]
		case op == Result:
			copies[i] = results[from[0]][n.Attributes[0]]
		default:
			copies[i] = &Node{Op: op, Type: n.Type, Operands: operands, Attributes: n.Attributes}
		}
	}
	return copies
}

func (b *Body) outputsFor(operands []*Node) []*Node {
	return b.outputsAmong(b.copies(func(step int) *Node {
		if b.ops[step] == Host {
			return b.Steps[step]
		}
		// The inputs are in the order of the steps.
		next := operands[0]
		operands = operands[1:]
		return next
	}))
}

func (p *Program) outputsAmong(copies []*Node) []*Node {
	outputs := make([]*Node, len(p.Outputs))
	for i, n := range p.Outputs {
		outputs[i] = copies[p.Position[n]]
	}
	return outputs
}

// HeldBytes estimates the memory of the program's nodes.
func (p *Program) HeldBytes() int {
	const stepBytes = 320
	return stepBytes * len(p.Steps)
}
