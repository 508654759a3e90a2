package device

import (
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/prim"
)

// Check is a fault that depends on values. A device raises nothing, so the host reads a verdict with the results.
type Check struct {
	// verdict is an int64 pair: whether anything is wrong, and a value that is.
	verdict *prim.Node
	fail    func(culprit int64) *fault.Error
}

// Check adds a test of a vector of int64 values. It returns a node for the results that it spoils to come After.
func (q *Queue) Check(values, wrong *prim.Node, fail func(culprit int64) *fault.Error) *prim.Node {
	count := values.Size()
	first := prim.Where(wrong, prim.Positions(values.Shape, 0), count).Fold(prim.Minimum, count, 0)
	c := &Check{prim.Join(0, first.Lt(count).As(prim.Int64), values.Take(first)), fail}
	q.lock.Lock()
	defer q.lock.Unlock()
	q.checks = append(q.checks, c)
	return c.verdict
}

// run needs q locked. If the device fails, the results are spoiled, and inputs that were not donated stay good.
func (q *Queue) run() {
	var held []*prim.Node
	listed := map[*prim.Node]bool{}
	for _, n := range q.waiting {
		if q.cells[n] != nil && !listed[n] {
			held, listed[n] = append(held, n), true
		}
	}
	checks := q.checks
	q.waiting, q.checks = nil, nil
	defer q.freeDead()
	// An optimizer's first state is filled with zeros. Made apart, it leaves the first step the program of all the others.
	fills := slices.DeleteFunc(slices.Clone(held), func(n *prim.Node) bool { return !n.IsFill() })
	held = slices.DeleteFunc(held, (*prim.Node).IsFill)
	_ = fault.Try(func() { q.compute(fills, nil) })
	q.compute(held, checks)
}

// compute runs one program. It raises the first fault, which the results that it spoiled remember.
func (q *Queue) compute(held []*prim.Node, checks []*Check) {
	if len(held)+len(checks) == 0 {
		return
	}
	var first *fault.Error
	var failures []*fault.Error
	var results []Buffer
	p := q.program(held, checks)
	if err := fault.Try(func() {
		results = q.execute(p)
		failures, first = q.judge(p, checks, results[len(held):])
	}); err != nil {
		first = fault.From(err)
		failures = slices.Repeat([]*fault.Error{first}, len(p.Steps))
	}
	for i, n := range held {
		if c := q.cells[n]; failures[p.Position[n]] == nil {
			c.buffer, c.replaces = results[i], nil
		} else if c.failure, c.replaces = spoiledBy(failures[p.Position[n]]), nil; results != nil {
			q.backend.Free(results[i])
		}
		n.Computed()
	}
	if first != nil {
		panic(first)
	}
}

func spoiledBy(cause *fault.Error) *fault.Error {
	return &fault.Error{Kind: cause.Kind, Message: "the tensor was spoiled by an earlier failure: " + cause.Error()}
}

func (q *Queue) freeDead() {
	for _, n := range q.dead {
		q.forget(n)
	}
	q.dead, q.deadBytes = nil, 0
}

// program computes the held nodes, and then one vector of all the verdicts.
func (q *Queue) program(held []*prim.Node, checks []*Check) *prim.Program {
	if len(checks) > 0 {
		verdicts := make([]*prim.Node, len(checks))
		for i, c := range checks {
			verdicts[i] = c.verdict
		}
		return prim.NewProgram(append(slices.Clip(held), prim.Join(0, verdicts...)))
	}
	p := prim.NewProgram(held)
	for output, n := range held {
		old := q.cells[n].replaces
		_, read := p.Position[old]
		if _, taken := p.Donated[old]; read && !taken && old.Op == prim.Input && q.cells[old].holders == 0 && slices.Equal(old.Shape, n.Shape) {
			p.Donated[old] = output
		}
	}
	return p
}

func (q *Queue) execute(p *prim.Program) []Buffer {
	launch := q.backend.Prepare(p)
	arguments := make([]Buffer, len(p.Inputs))
	for i, n := range p.Inputs {
		c := q.cells[n]
		if c == nil || c.buffer == 0 && c.failure == nil {
			fault.Raise(fault.Device, "an operand was spoiled by an earlier failure")
		}
		c.raiseIfSpoiled()
		arguments[i] = c.buffer
	}
	for dtype, hosts := range p.Hosts {
		var data []byte
		for _, n := range hosts {
			data = append(data, n.Data...)
		}
		if hosts != nil {
			vector := q.backend.Upload(p.HostType(prim.DType(dtype)), unsafe.Pointer(&data[0]))
			defer q.backend.Free(vector)
			arguments = append(arguments, vector)
		}
	}
	return launch(arguments)
}

// judge reads the verdicts. It returns the fault that spoils each step, if any does, and the earliest of them.
func (q *Queue) judge(p *prim.Program, checks []*Check, verdicts []Buffer) (failures []*fault.Error, first *fault.Error) {
	failures = make([]*fault.Error, len(p.Steps))
	if len(checks) == 0 {
		return failures, nil
	}
	defer q.backend.Free(verdicts[0])
	pairs := make([][2]int64, len(checks))
	q.backend.Download(verdicts[0], unsafe.Pointer(&pairs[0]), 16*len(pairs))
	for i, c := range slices.Backward(checks) {
		if pairs[i][0] != 0 {
			first = c.fail(pairs[i][1])
			failures[p.Position[c.verdict]] = first
		}
	}
	for i := 0; first != nil && i < len(p.Steps); i++ {
		for _, operand := range p.Steps[i].Operands {
			if failure := failures[p.Position[operand]]; failure != nil {
				failures[i] = failure
			}
		}
	}
	return failures, first
}
