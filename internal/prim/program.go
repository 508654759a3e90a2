package prim

import (
	"crypto/sha256"
	"encoding/binary"
)

// Program is the work of this process's ranks, up to where the host needs a result.
type Program struct {
	// Steps has each node after its operands, and Position says where.
	Steps    []*Node
	Position map[*Node]int
	// Inputs are the first arguments of a run. Then comes, for each dtype that has any, a vector of the Host nodes.
	Inputs  []*Node
	Hosts   [DTypeCount][]*Node
	Outputs []*Node
	// Donated maps the inputs that a run may overwrite to the output that takes their memory.
	Donated map[*Node]int
}

// NewProgram orders all that the outputs are computed from.
func NewProgram(outputs []*Node) *Program {
	p := &Program{Position: map[*Node]int{}, Outputs: outputs, Donated: map[*Node]int{}}
	// A chain can be far deeper than the call stack should be.
	type visit struct {
		*Node
		next int
	}
	stack := []visit{{Node: &Node{Operands: outputs}}}
	for len(stack) > 1 || stack[0].next < len(outputs) {
		top := &stack[len(stack)-1]
		if top.next == len(top.Operands) {
			p.add(top.Node)
			stack = stack[:len(stack)-1]
			continue
		}
		operand := top.Operands[top.next]
		top.next++
		if _, listed := p.Position[operand]; !listed {
			stack = append(stack, visit{Node: operand})
		}
	}
	return p
}

func (p *Program) add(n *Node) {
	p.Position[n], p.Steps = len(p.Steps), append(p.Steps, n)
	switch n.Op {
	case Input:
		p.Inputs = append(p.Inputs, n)
	case Host:
		p.Hosts[n.DType] = append(p.Hosts[n.DType], n)
	}
}

// HostType returns the type of the vector that carries the Host nodes of a dtype.
func (p *Program) HostType(dtype DType) Type {
	size := 0
	for _, n := range p.Hosts[dtype] {
		size += n.Size()
	}
	return Type{dtype, []int{size}}
}

// Key is equal for programs that differ only in the values of their Input and Host nodes.
func (p *Program) Key() [sha256.Size]byte {
	text := make([]byte, 0, 16*len(p.Steps))
	numbers := func(list ...int) {
		text = binary.AppendUvarint(text, uint64(len(list)))
		for _, n := range list {
			text = binary.AppendUvarint(text, uint64(n))
		}
	}
	nodes := func(list []*Node) {
		text = binary.AppendUvarint(text, uint64(len(list)))
		for _, n := range list {
			text = binary.AppendUvarint(text, uint64(p.Position[n]))
		}
	}
	nodes(p.Outputs)
	for _, n := range p.Inputs {
		if output, donated := p.Donated[n]; donated {
			numbers(p.Position[n], output)
		}
	}
	numbers()
	for _, n := range p.Steps {
		text = append(text, byte(n.Op), byte(n.DType))
		numbers(n.Shape...)
		numbers(n.Attributes...)
		nodes(n.Operands)
	}
	return sha256.Sum256(text)
}
