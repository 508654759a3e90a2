package device

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/internal/prim"
)

// slot is a node's result on one unit.
type slot struct {
	node *prim.Node
	unit int
}

// task is a piece of a program on one unit, a collective on its members, or with no program, a copy between units.
type task struct {
	program *prim.Program
	units   []int
	// in and out have the slots of the arguments and the results, for each of the units.
	in, out [][]slot
	// inlined is set if the program has calls.
	inlined *inlining
}

func (t *task) compiled() *prim.Program {
	if t.inlined != nil {
		return t.inlined.Program
	}
	return t.program
}

// schedule is a program as tasks, each after those that it reads from.
type schedule struct {
	tasks []*task
	// lastUse has the last task that reads each slot, and kept the slots of the program's outputs.
	lastUse map[slot]int
	kept    map[slot]bool
}

func slotsOf(nodes []*prim.Node, unit int) []slot {
	slots := make([]slot, len(nodes))
	for i, n := range nodes {
		slots[i] = slot{n, unit}
	}
	return slots
}

func (q *Queue) newSchedule(p *prim.Program) *schedule {
	s := &schedule{lastUse: map[slot]int{}, kept: map[slot]bool{}}
	if q.RunsWhole() {
		s.tasks = []*task{{p, []int{0}, [][]slot{slotsOf(p.Inputs, 0)}, [][]slot{slotsOf(p.Outputs, 0)}, nil}}
		for _, output := range s.tasks[0].out[0] {
			s.kept[output] = true
		}
	} else {
		s.tasks = cut(q.place(p), q.Roster, s.kept)
	}
	for i, t := range s.tasks {
		for _, in := range slices.Concat(t.in...) {
			s.lastUse[in] = i
		}
	}
	return s
}

// cutter walks a program in the order in which its nodes were made, so that a unit holds what it would if each op
// ran at once. Each unit gathers steps into a piece until data must leave it. Layers that repeat so give equal pieces.
type cutter struct {
	*placement
	Roster
	tasks []*task
	open  []*task
	// makers has the task that makes each step on each unit, and exported whether that is among its results.
	makers   []*task
	exported []bool
}

func cut(p *placement, roster Roster, kept map[slot]bool) []*task {
	c := &cutter{placement: p, Roster: roster, open: make([]*task, roster.Count)}
	c.makers, c.exported = make([]*task, len(p.Steps)*c.Count), make([]bool, len(p.Steps)*c.Count)
	order := make([]int, len(p.Steps))
	for i := range order {
		order[i] = i
	}
	slices.SortFunc(order, func(a, b int) int { return cmp.Compare(p.Steps[a].Serial, p.Steps[b].Serial) })
	for _, step := range order {
		if p.Kind(step).IsCollective() {
			c.addCollective(step)
		} else {
			c.addStep(step)
		}
		for unit := range p.wanted[step].All() {
			c.export(step, unit)
			kept[slot{p.Steps[step], unit}] = true
		}
	}
	for unit := range c.open {
		c.close(unit)
	}
	c.tasks = slices.DeleteFunc(c.tasks, func(t *task) bool { return len(t.out[0]) == 0 })
	for _, t := range c.tasks {
		if t.in == nil {
			c.finishPiece(t)
		}
	}
	return c.tasks
}

func (c *cutter) index(step, unit int) int { return step*c.Count + unit }

func (c *cutter) addStep(step int) {
	for unit := range c.runs[step].All() {
		for _, operand := range c.Operands(step) {
			if !c.literal[operand] {
				c.bring(int(operand), unit)
			}
		}
		if c.open[unit] == nil {
			c.open[unit] = &task{units: []int{unit}, out: make([][]slot, 1)}
		}
		c.makers[c.index(step, unit)] = c.open[unit]
	}
}

func (c *cutter) addCollective(step int) {
	n := c.Steps[step]
	t := &task{program: n.Alone()}
	for _, number := range n.Members() {
		unit := number - c.First
		if unit < 0 || unit >= c.Count {
			continue
		}
		operand := n.Operands[slices.IndexFunc(n.Operands, func(o *prim.Node) bool { return o.Homes.Has(unit) })]
		c.close(unit)
		c.export(c.Position[operand], unit)
		t.units = append(t.units, unit)
		t.in = append(t.in, []slot{{operand, unit}})
		t.out = append(t.out, []slot{{n, unit}})
		c.makers[c.index(step, unit)], c.exported[c.index(step, unit)] = t, true
	}
	c.tasks = append(c.tasks, t)
}

// bring makes a step's result available to a unit's open piece.
func (c *cutter) bring(step, unit int) {
	switch maker := c.makers[c.index(step, unit)]; {
	case maker != nil && maker != c.open[unit]:
		c.export(step, unit)
	case maker == nil && !c.present[step].Has(unit):
		source := (c.runs[step] | c.present[step]).First()
		if c.present[step] == 0 {
			c.export(step, source)
			if c.makers[c.index(step, source)] == c.open[source] {
				c.close(source)
			}
		}
		n := c.Steps[step]
		t := &task{in: [][]slot{{{n, source}}}, out: [][]slot{{{n, unit}}}}
		c.tasks, c.makers[c.index(step, unit)], c.exported[c.index(step, unit)] = append(c.tasks, t), t, true
	}
}

// export makes a step one of the results of the task that computes it on a unit.
func (c *cutter) export(step, unit int) {
	if i := c.index(step, unit); !c.exported[i] {
		c.exported[i] = true
		c.makers[i].out[0] = append(c.makers[i].out[0], slot{c.Steps[step], unit})
	}
}

func (c *cutter) close(unit int) {
	if c.open[unit] != nil {
		c.tasks = append(c.tasks, c.open[unit])
		c.open[unit] = nil
	}
}

func (c *cutter) finishPiece(t *task) {
	unit, outputs := t.units[0], make([]*prim.Node, len(t.out[0]))
	for i, s := range t.out[0] {
		outputs[i] = s.node
	}
	t.program = prim.NewProgram(outputs, func(n *prim.Node) bool {
		step := c.Position[n]
		return !c.literal[step] && c.makers[c.index(step, unit)] != t
	})
	t.in = [][]slot{slotsOf(t.program.Inputs, unit)}
}
