package device

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/internal/prim"
)

// placement says which units compute each step of a program. A step with homes is computed there, and any other
// wherever it is needed. A unit that lacks an operand gets a copy, so no result depends on these choices.
type placement struct {
	*prim.Program
	// present has the units that hold an input, wanted those that keep an output, and runs those that compute a step.
	present, wanted, runs []prim.Units
	// literal marks the steps that only spell out numbers, which each piece does for itself.
	literal []bool
}

func (q *Queue) place(program *prim.Program) *placement {
	sets := func() []prim.Units { return make([]prim.Units, len(program.Steps)) }
	p := &placement{program, sets(), sets(), sets(), make([]bool, len(program.Steps))}
	// near has the units that hold what a step is computed from.
	homes, near := sets(), sets()
	for i, n := range p.Steps {
		p.literal[i] = p.isLiteral(i)
		if n.Op == prim.Input {
			p.present[i] = q.cells[n].units()
			near[i] = p.present[i]
			continue
		}
		homes[i] = n.Homes
		if homes[i] == 0 && n.Op == prim.Slice {
			homes[i] = q.unitOfLastUse(n.Operands[0])
		}
		for _, operand := range p.Operands(i) {
			near[i] |= near[operand]
		}
		near[i] = cmp.Or(homes[i], near[i])
	}
	for _, n := range p.Outputs {
		p.wanted[p.Position[n]] = cmp.Or(near[p.Position[n]], prim.Unit(0))
	}
	needed := slices.Clone(p.wanted)
	for i, n := range slices.Backward(p.Steps) {
		switch {
		case n.Op == prim.Input:
		case p.literal[i]:
			p.runs[i] = p.wanted[i]
		case n.Op.IsCollective():
			p.runs[i] = homes[i]
		case homes[i] == 0:
			p.runs[i] = needed[i]
		case needed[i] != 0:
			p.runs[i] = cmp.Or(needed[i]&homes[i], prim.Unit(homes[i].First()))
		}
		for _, operand := range p.Operands(i) {
			if n.Op.IsCollective() {
				needed[operand] |= homes[operand]
			} else {
				needed[operand] |= p.runs[i]
			}
		}
	}
	return p
}

func (p *placement) isLiteral(step int) bool {
	switch p.Kind(step) {
	case prim.Host, prim.Constant, prim.Iota:
		return true
	case prim.Broadcast, prim.Reshape, prim.Convert:
		return p.literal[p.Operands(step)[0]]
	default:
		return false
	}
}

// unitOfLastUse returns the only unit that has an input which nothing holds, or none.
// A part of that is cut out there, so that sharding a tensor does not copy all of it to every unit.
func (q *Queue) unitOfLastUse(n *prim.Node) prim.Units {
	for n.Op == prim.Reshape {
		n = n.Operands[0]
	}
	if c := q.cells[n]; n.Op == prim.Input && c.holders == 0 && c.units() == prim.Unit(c.units().First()) {
		return c.units()
	}
	return 0
}
