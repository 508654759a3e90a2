package device

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/internal/prim"
)

// Stencil is what some ops once added to the queue. It adds the same for other inputs, at a cost that does not
// depend on the number of those ops.
type Stencil struct {
	queue *Queue
	body  *prim.Body
	// operands has the input for each of the body's parameters,
	// and same the first input that had each input's contents.
	operands, same []int
	// results are in the order in which the queue got them, so that a program is the same with the stencil and without.
	results []result
	// tests belong to the body's last outputs, which are verdicts.
	tests []test
	// weight is how much longer the ops made the queue.
	weight int
}

// result is the array at some place among a stencil's results.
type result struct {
	place int
	// It has an output of the body, or if that is -1, the contents of the input.
	// Otherwise it replaces the input, if any.
	output, input int
}

// Recording watches ops run, for a Stencil. The ops must read no arrays but its StandIns, and those that they make.
type Recording struct {
	StandIns []*Array
	queue    *Queue
	given    map[*prim.Node]int
	same     []int
	// These are as it found them.
	serial, exits   uint64
	checks, waiting int
}

// RunsWhole reports whether the queue never has to cut a program. Only then can it take stencils.
func (q *Queue) RunsWhole() bool { return q.Count == 1 && !q.Joined }

// Record starts a recording. The caller must free its StandIns.
func (q *Queue) Record(inputs []*Array) *Recording {
	r, standIns := &Recording{queue: q, given: map[*prim.Node]int{}}, map[*prim.Node]*prim.Node{}
	nodes := nodesOf(inputs)
	q.lock.Lock()
	defer q.lock.Unlock()
	for i, n := range nodes {
		if standIns[n] == nil {
			// Ops see through anything but an Input, and might build on what holds only for this call.
			standIns[n] = n
			if n.Op != prim.Input {
				standIns[n] = n.On(0)
			}
			r.given[standIns[n]] = i
		}
		standIn := q.NewArray(inputs[i].Type)
		standIn.set(standIns[n])
		if standIn.node != n {
			q.cells[standIn.node].replaces = standIn.node
		}
		r.StandIns = append(r.StandIns, standIn)
		r.same = append(r.same, r.given[standIn.node])
	}
	r.serial, r.exits, r.checks, r.waiting = prim.LastSerial(), q.exits, len(q.checks), len(q.waiting)
	return r
}

func nodesOf(arrays []*Array) []*prim.Node {
	nodes := make([]*prim.Node, len(arrays))
	for i, a := range arrays {
		nodes[i] = a.Node()
	}
	return nodes
}

// End returns the stencil for the ops that made the outputs. It is nil if those may depend on more than the inputs.
func (r *Recording) End(outputs []*Array) *Stencil {
	q := r.queue
	q.lock.Lock()
	defer q.lock.Unlock()
	if q.exits != r.exits || slices.ContainsFunc(outputs, func(a *Array) bool { return a.node == nil }) {
		return nil
	}
	st := &Stencil{queue: q, same: r.same, weight: len(q.waiting) - r.waiting}
	computed := r.listResults(st, outputs)
	reached := prim.NewProgram(computed, r.isGiven).Position
	for _, c := range q.checks[r.checks:] {
		// A check that spoils no result may be another goroutine's.
		if _, spoils := reached[c.verdict]; !spoils {
			return nil
		}
		computed = append(computed, c.verdict)
		st.tests = append(st.tests, c.test)
	}
	p := prim.NewProgram(computed, r.isGiven)
	for _, n := range p.Steps {
		if !r.isGiven(n) && (n.Op == prim.Input || n.Serial <= r.serial) {
			return nil
		}
	}
	inlined, origins := p.Inlined()
	for _, parameter := range inlined.Inputs {
		st.operands = append(st.operands, r.given[p.Steps[origins[parameter]]])
	}
	st.body = prim.NewBody(inlined)
	return st
}

func (r *Recording) isGiven(n *prim.Node) bool {
	_, given := r.given[n]
	return given
}

// listResults sets the stencil's results, and returns the distinct nodes that the ops computed for them.
func (r *Recording) listResults(st *Stencil, outputs []*Array) (computed []*prim.Node) {
	order, index := map[*prim.Node]int{}, map[*prim.Node]int{}
	for i, n := range slices.Backward(r.queue.waiting) {
		order[n] = i
	}
	for place := range outputs {
		st.results = append(st.results, result{place: place, output: -1, input: -1})
	}
	slices.SortStableFunc(st.results, func(a, b result) int {
		return cmp.Compare(order[outputs[a.place].node], order[outputs[b.place].node])
	})
	for i := range st.results {
		each := &st.results[i]
		n := outputs[each.place].node
		if r.isGiven(n) {
			each.input = r.given[n]
			continue
		}
		if _, listed := index[n]; !listed {
			index[n] = len(computed)
			computed = append(computed, n)
		}
		each.output = index[n]
		if r.isGiven(r.queue.cells[n].replaces) {
			each.input = r.given[r.queue.cells[n].replaces]
		}
	}
	return computed
}

// Bytes estimates the stencil's memory.
func (st *Stencil) Bytes() int { return st.body.HeldBytes() }

// Apply returns new arrays with the results, or false if inputs that once had the same contents now do not.
func (st *Stencil) Apply(inputs []*Array) (outputs []*Array, fits bool) {
	q, nodes := st.queue, nodesOf(inputs)
	for i, first := range st.same {
		if nodes[i] != nodes[first] {
			return nil, false
		}
	}
	operands := make([]*prim.Node, len(st.operands))
	for i, input := range st.operands {
		operands[i] = nodes[input]
	}
	call := st.body.Call(operands)
	checked, made := call, make([]*prim.Node, len(st.body.Outputs)-len(st.tests))
	for i, t := range st.tests {
		checked = checked.After(q.addCheck(&Check{st.body.Result(call, len(made)+i), t}))
	}
	for i := range made {
		made[i] = st.body.Result(checked, i)
	}
	outputs = make([]*Array, len(st.results))
	for _, each := range st.results {
		var n *prim.Node
		if each.output < 0 {
			n = nodes[each.input]
		} else {
			n = made[each.output]
		}
		outputs[each.place] = q.NewArray(n.Type)
		outputs[each.place].Set(n)
		if each.output >= 0 && each.input >= 0 {
			outputs[each.place].Replaces(inputs[each.input])
		}
	}
	q.lock.Lock()
	defer q.lock.Unlock()
	q.unlisted += st.weight - len(made)
	return outputs, true
}

// inlinedBytes bounds the programs that are kept with their calls written out.
const inlinedBytes = 64 << 20

// inlining is a program with no calls, which serves all that have one key.
type inlining struct {
	*prim.Program
	origins map[*prim.Node]int
}

// inline needs q locked.
func (q *Queue) inline(p *prim.Program) *inlining {
	key := p.Key()
	if known := q.inlinings[key]; known != nil {
		return known
	}
	in := &inlining{}
	in.Program, in.origins = p.Inlined()
	if q.inliningBytes+in.HeldBytes() > inlinedBytes {
		q.dropInlinings()
	}
	if in.HeldBytes() <= inlinedBytes {
		q.inlinings[key], q.inliningBytes = in, q.inliningBytes+in.HeldBytes()
	}
	return in
}

func (q *Queue) dropInlinings() {
	clear(q.inlinings)
	q.inliningBytes = 0
}

// originals returns what Input or Host nodes stand for in a program that it serves.
// With no inlining, that is themselves.
func (in *inlining) originals(p *prim.Program, nodes []*prim.Node) []*prim.Node {
	if in == nil {
		return nodes
	}
	nodes = slices.Clone(nodes)
	for i, n := range nodes {
		if step, found := in.origins[n]; found {
			nodes[i] = p.Steps[step]
		}
	}
	return nodes
}
