package device

import (
	"cmp"
	"maps"
	"slices"
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/prim"
)

// The host may be this many launches ahead of the device.
const mostFlights = 4

// launch starts all that waits, and needs q locked. If it also waits, a failure of the device loses nothing.
func (q *Queue) launch(wait bool) {
	var held, fills []*prim.Node
	listed := map[*prim.Node]bool{}
	for _, n := range q.waiting {
		switch {
		case q.cells[n] == nil || listed[n] || isComputed(n):
		case n.IsFill():
			fills = append(fills, n)
			listed[n] = true
		default:
			held = append(held, n)
			listed[n] = true
		}
	}
	checks := q.checks
	q.waiting, q.checks, q.unlisted = nil, nil, 0
	q.exits++
	defer q.freeDead()
	// An optimizer's first state is filled with zeros.
	// Made apart, it leaves the first step the program of all the others.
	if failure := cmp.Or(q.fly(q.newFlight(fills, nil), wait), q.fly(q.newFlight(held, checks), wait)); failure != nil {
		q.land(0)
		q.note(failure)
	}
	q.land(mostFlights)
}

// fly starts a flight, if there is one, or else leaves its results owed and returns the reason.
func (q *Queue) fly(f *flight, wait bool) *fault.Error {
	if f == nil {
		return nil
	}
	r := &run{Queue: q, flight: f, schedule: q.newSchedule(f.program)}
	defer r.freeRest()
	if err := fault.Try(r.execute); err != nil {
		f.failure = fault.From(err)
	}
	if (wait || f.failure != nil) && f.wait() != nil {
		r.owe()
		return f.failure
	}
	r.keepResults()
	q.flights = append(q.flights, f)
	return nil
}

// newFlight orders the work, less what an earlier fault spoils. It returns nil if none is left.
func (q *Queue) newFlight(held []*prim.Node, checks []*Check) *flight {
	if len(held)+len(checks) == 0 {
		return nil
	}
	f, outputs := &flight{held: held, verdicts: joinVerdicts(checks, q.Count)}, slices.Clip(held)
	for _, v := range f.verdicts {
		outputs = append(outputs, v.vector)
	}
	f.program = prim.NewProgram(outputs, nil)
	if revived := q.reviveChecks(f.program, checks); revived != nil {
		return q.newFlight(held, slices.Concat(revived, checks))
	}
	faults := map[*prim.Node]*fault.Error{}
	for _, n := range f.program.Inputs {
		if c := q.cells[n]; c == nil {
			faults[n] = fault.New(fault.Device, "an operand is gone")
		} else if c.failure != nil {
			faults[n] = c.failure
		}
	}
	if len(faults) == 0 {
		return f
	}
	spread(f.program, faults)
	for _, n := range outputs {
		if faults[n] != nil {
			q.note(faults[n])
			q.spoil(n, faults[n])
		}
	}
	return q.newFlight(
		slices.DeleteFunc(held, func(n *prim.Node) bool { return faults[n] != nil }),
		slices.DeleteFunc(checks, func(c *Check) bool { return faults[c.verdict] != nil }))
}

// reviveChecks returns the checks that a program's results depend on, but that an earlier launch took:
// one that failed, or another goroutine's, in the middle of the op.
func (q *Queue) reviveChecks(p *prim.Program, have []*Check) (revived []*Check) {
	listed := make(map[*prim.Node]bool, len(have))
	for _, c := range have {
		listed[c.verdict] = true
	}
	for _, n := range p.Steps {
		if n.Op != prim.Checked || listed[n.Operands[1]] {
			continue
		}
		verdict := n.Operands[1]
		t, _ := q.tests.Load(verdict.Serial)
		revived = append(revived, &Check{verdict, t.(test)})
		listed[verdict] = true
	}
	return revived
}

// run is a flight while its tasks are started.
type run struct {
	*Queue
	*flight
	*schedule
	// made has the buffers that the tasks have made, and donated the inputs that they have used up.
	made    map[slot]*block
	donated []*prim.Node
}

func (r *run) execute() {
	r.made = map[slot]*block{}
	var programs []*prim.Program
	for i, t := range r.tasks {
		if t.program != nil {
			r.donate(t, i)
			if t.program.HasCalls() {
				t.inlined = r.inline(t.program)
				t.in[0] = slotsOf(t.inlined.originals(t.program, t.inlined.Inputs), 0)
			}
			programs = append(programs, t.compiled())
		}
	}
	executables := r.backend.Load(programs)
	for i, t := range r.tasks {
		if t.program == nil {
			from, to := t.in[0][0], t.out[0][0]
			r.store(to, r.backend.Copy(r.block(from).Buffer, to.unit))
		} else {
			r.startTask(t, executables[0])
			executables = executables[1:]
		}
		for _, s := range slices.Concat(t.in...) {
			if b := r.made[s]; b != nil && r.lastUse[s] == i && !r.kept[s] {
				r.free(b)
			}
		}
	}
}

// donate lets a task's results take the memory of inputs that nothing else will read.
func (r *run) donate(t *task, index int) {
	if t.program.Members() != nil {
		return
	}
	for output, n := range t.program.Outputs {
		c := r.cells[n]
		if c == nil || c.replaces == nil || c.replaces.Op != prim.Input || r.isBorrowed(c.replaces) {
			continue
		}
		old := c.replaces
		_, read := t.program.Position[old]
		_, taken := t.program.Donated[old]
		_, owed := r.owedReads[old]
		if read && !taken && !owed && r.cells[old].holders == 0 && slices.Equal(old.Shape, n.Shape) &&
			r.lastUse[slot{old, t.units[0]}] == index {
			t.program.Donated[old] = output
		}
	}
}

func (r *run) block(s slot) *block {
	if b := r.made[s]; b != nil {
		return b
	}
	return &r.cells[s.node].blocks[s.unit]
}

// store takes a new buffer. A copy of an input stays with that, as a replica.
func (r *run) store(s slot, buffer Buffer) {
	b := newBlock(buffer, s.node.Type)
	if s.node.Op == prim.Input && r.cells[s.node].holders > 0 && !r.isBorrowed(s.node) {
		r.cells[s.node].blocks[s.unit] = b
	} else {
		r.made[s] = &b
	}
}

func (r *run) startTask(t *task, e Executable) {
	arguments := make([][]Buffer, len(t.units))
	for i, slots := range t.in {
		for _, s := range slots {
			arguments[i] = append(arguments[i], r.block(s).Buffer)
		}
	}
	for dtype, hosts := range t.compiled().Hosts {
		var data []byte
		for _, n := range t.inlined.originals(t.program, hosts) {
			data = append(data, n.Data...)
		}
		if hosts != nil {
			vector := r.backend.Upload(t.units[0], t.compiled().HostType(prim.DType(dtype)), unsafe.Pointer(&data[0]))
			defer r.backend.Free(vector)
			arguments[0] = append(arguments[0], vector)
		}
	}
	r.donated = slices.AppendSeq(r.donated, maps.Keys(t.program.Donated))
	results, wait := e.Start(t.units, arguments)
	var spent []Buffer
	for old := range t.program.Donated {
		b := r.block(slot{old, t.units[0]})
		b.uncount()
		spent = append(spent, b.Buffer)
		b.Buffer = 0
	}
	backend := r.backend
	r.waits = append(r.waits, func() error {
		// To free a donated buffer any sooner would wait for the run.
		for _, b := range spent {
			defer backend.Free(b)
		}
		return wait()
	})
	for i, slots := range t.out {
		for j, s := range slots {
			r.store(s, results[i][j])
		}
	}
	// The scratch memory counts for the peak alone.
	pool.CountOnDevice(e.ScratchBytes() * len(t.units))
	pool.CountOnDevice(-e.ScratchBytes() * len(t.units))
}

// keepResults hands the results to their arrays.
func (r *run) keepResults() {
	take := func(s slot) (b block) {
		if r.kept[s] {
			b, *r.made[s] = *r.made[s], block{}
		}
		return b
	}
	for _, n := range r.held {
		c := r.cells[n]
		c.blocks, c.replaces = make([]block, r.Count), nil
		for unit := range c.blocks {
			c.blocks[unit] = take(slot{n, unit})
		}
		n.Computed()
	}
	for _, v := range r.verdicts {
		v.block = take(slot{v.vector, v.vector.Homes.First()})
	}
}

// owe leaves the results of a failed run to be computed again, apart from those whose inputs it used up.
func (r *run) owe() {
	for _, n := range r.donated {
		r.spoil(n, r.failure)
	}
	for _, n := range r.held {
		r.owed[n] = true
	}
}

func (r *run) freeRest() {
	for _, b := range r.made {
		r.free(b)
	}
}
