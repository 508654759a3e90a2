package prim

import "slices"

// Collective returns the vector that each member of a group gets from one of the collectives,
// where they reduce by a sum.
//
// Groups list their members' units by their number in the job, and together leave no gap. The attributes are the size
// of a group, and then those numbers. Each of this process's members has an operand: a vector that is On its units.
func Collective(op Op, groups [][]int, operands []*Node) *Node {
	members, size := len(groups[0]), operands[0].Size()
	switch op {
	case AllGather:
		size *= members
	case ReduceScatter:
		size /= members
	}
	n := newNode(op, Type{operands[0].DType, []int{size}},
		append([]int{members}, slices.Concat(groups...)...), operands...)
	for _, operand := range operands {
		n.Homes |= operand.Homes
	}
	return n
}

// IsCollective reports whether units run op together.
func (op Op) IsCollective() bool { return op >= AllReduce && op <= AllToAll }

// Members returns the numbers of the units that run a collective, in order.
func (n *Node) Members() []int { return slices.Sorted(slices.Values(n.Attributes[1:])) }

// Alone returns the program that each member of a collective runs.
func (n *Node) Alone() *Program {
	return NewProgram([]*Node{newNode(n.Op, n.Type, n.Attributes, NewInput(n.Operands[0].Type, nil))}, nil)
}

// Members returns those of the collective that the program is, or nil if any one unit can run it.
func (p *Program) Members() []int {
	if last := len(p.Steps) - 1; p.ops[last].IsCollective() {
		return p.Steps[last].Members()
	}
	return nil
}
