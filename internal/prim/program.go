package prim

import (
	"crypto/sha256"
	"encoding/binary"
)

// Program is work in running order: that of this process's ranks up to where the host needs a result, or a piece of it.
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

	// These stay as they are when nodes become Computed. Step i's operands end at ends[i+1].
	ops            []Op
	operands, ends []int32
	// key is set if the program can no longer change.
	key *[sha256.Size]byte
}

// NewProgram orders all that the outputs are computed from. Nodes that are given, if that is not nil, count as inputs.
func NewProgram(outputs []*Node, given func(*Node) bool) *Program {
	p := &Program{Position: map[*Node]int{}, Outputs: outputs, Donated: map[*Node]int{}, ends: []int32{0}}
	// A chain can be far deeper than the call stack should be.
	type visit struct {
		*Node
		next int
	}
	stack := []visit{{Node: &Node{Operands: outputs}}}
	// found has the positions of the operands that the nodes on the stack have visited.
	var found []int32
	for len(stack) > 1 || stack[0].next < len(outputs) {
		top := &stack[len(stack)-1]
		if top.next == len(top.Operands) {
			rest := len(found) - top.next
			found = append(found[:rest], p.add(top.Node, top.Op, found[rest:]))
			stack = stack[:len(stack)-1]
			continue
		}
		operand := top.Operands[top.next]
		top.next++
		switch position, listed := p.Position[operand]; {
		case listed:
			found = append(found, int32(position))
		case given != nil && given(operand):
			found = append(found, p.add(operand, Input, nil))
		default:
			stack = append(stack, visit{Node: operand})
		}
	}
	return p
}

func (p *Program) add(n *Node, op Op, operands []int32) (position int32) {
	p.Position[n] = len(p.Steps)
	p.Steps = append(p.Steps, n)
	p.ops = append(p.ops, op)
	p.operands = append(p.operands, operands...)
	p.ends = append(p.ends, int32(len(p.operands)))
	switch op {
	case Input:
		p.Inputs = append(p.Inputs, n)
	case Host:
		p.Hosts[n.DType] = append(p.Hosts[n.DType], n)
	}
	return int32(len(p.Steps) - 1)
}

// Kind returns what a step is in this program.
func (p *Program) Kind(step int) Op { return p.ops[step] }

// Operands returns the positions of a step's operands.
func (p *Program) Operands(step int) []int32 { return p.operands[p.ends[step]:p.ends[step+1]] }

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
	if p.key != nil {
		return *p.key
	}
	text := make([]byte, 0, 16*len(p.Steps))
	text = binary.AppendUvarint(text, uint64(len(p.Outputs)))
	for _, n := range p.Outputs {
		text = binary.AppendUvarint(text, uint64(p.Position[n]))
	}
	for i, n := range p.Steps {
		attributes := n.Attributes
		if p.ops[i] == Input {
			attributes = nil
			if output, donated := p.Donated[n]; donated {
				attributes = []int{output}
			}
		}
		text = append(text, byte(p.ops[i]), byte(n.DType))
		text = appendList(appendList(appendList(text, n.Shape), attributes), p.Operands(i))
	}
	return sha256.Sum256(text)
}

func appendList[T int | int32](text []byte, list []T) []byte {
	text = binary.AppendUvarint(text, uint64(len(list)))
	for _, n := range list {
		text = binary.AppendUvarint(text, uint64(n))
	}
	return text
}
