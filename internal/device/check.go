package device

import (
	"errors"
	"runtime"
	"slices"
	"strings"
	"unsafe"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/prim"
)

// Check is a fault that depends on values. A device raises nothing, so the host reads a verdict with the results.
type Check struct {
	// verdict is an int64 pair: whether anything is wrong, and a value that is.
	verdict *prim.Node
	test
}

// test is what a check is besides its verdict.
type test struct {
	unit int
	fail func(culprit int64) *fault.Error
}

// Check has a unit test a vector of int64 values. It returns a node for the results that it spoils to come After.
func (q *Queue) Check(unit int, values, wrong *prim.Node, fail func(culprit int64) *fault.Error) *prim.Node {
	count := values.Size()
	first := prim.Where(wrong, prim.Positions(values.Shape, 0), count).Fold(prim.Minimum, count, 0)
	return q.addCheck(&Check{prim.Join(0, first.Lt(count).As(prim.Int64), values.Take(first)), test{unit, fail}})
}

func (q *Queue) addCheck(c *Check) (verdict *prim.Node) {
	q.tests.Store(c.verdict.Serial, c.test)
	runtime.AddCleanup(c.verdict, func(serial uint64) { q.tests.Delete(serial) }, c.verdict.Serial)
	q.lock.Lock()
	defer q.lock.Unlock()
	q.checks = append(q.checks, c)
	return c.verdict
}

// verdicts is one vector with those of a unit's checks.
type verdicts struct {
	checks []*Check
	vector *prim.Node
	block  block
}

func joinVerdicts(checks []*Check, units int) (all []*verdicts) {
	for unit := range units {
		v, pairs := &verdicts{}, []*prim.Node(nil)
		for _, c := range checks {
			if c.unit == unit {
				v.checks = append(v.checks, c)
				pairs = append(pairs, c.verdict)
			}
		}
		if pairs != nil {
			v.vector = prim.Join(0, pairs...).On(prim.Unit(unit))
			all = append(all, v)
		}
	}
	return all
}

// flight is a launch that may not have ended.
type flight struct {
	program  *prim.Program
	held     []*prim.Node
	verdicts []*verdicts
	waits    []func() error
	failure  *fault.Error
	// isVouchedFor says that its checks are known to pass.
	isVouchedFor bool
}

// wait returns the failure of the device, if there was one.
func (f *flight) wait() *fault.Error {
	for _, wait := range f.waits {
		if err := wait(); err != nil && f.failure == nil {
			f.failure = fault.From(err)
		}
	}
	f.waits = nil
	return f.failure
}

// land looks at how the oldest flights ended, until only so many are left.
// After a fault, it follows that through them all.
func (q *Queue) land(left int) {
	faults := map[*prim.Node]*fault.Error{}
	for len(q.flights) > left || len(q.flights) > 0 && len(faults) > 0 {
		f := q.flights[0]
		q.flights = slices.Delete(q.flights, 0, 1)
		q.judge(f, faults)
		if len(faults) == 0 {
			continue
		}
		spread(f.program, faults)
		for _, n := range f.held {
			if faults[n] != nil {
				q.spoil(n, faults[n])
			}
		}
	}
}

// judge waits for a flight, and adds the nodes that it finds at fault.
func (q *Queue) judge(f *flight, faults map[*prim.Node]*fault.Error) {
	var first *Check
	for _, v := range f.verdicts {
		defer q.free(&v.block)
		pairs := make([][2]int64, len(v.checks))
		if f.wait() != nil {
			continue
		}
		download := func() { q.backend.Download(v.block.Buffer, unsafe.Pointer(&pairs[0]), 16*len(pairs)) }
		if err := fault.Try(download); err != nil {
			f.failure = fault.From(err)
		}
		for i, c := range v.checks {
			if pairs[i][0] == 0 {
				continue
			}
			faults[c.verdict] = c.fail(pairs[i][1])
			if first == nil || c.verdict.Serial < first.verdict.Serial {
				first = c
			}
		}
	}
	if f.wait() != nil {
		for _, n := range f.held {
			faults[n] = f.failure
		}
		q.note(f.failure)
	} else if first != nil {
		q.note(faults[first.verdict])
	}
}

// spread adds every step that is computed from one at fault.
func spread(p *prim.Program, faults map[*prim.Node]*fault.Error) {
	for i, n := range p.Steps {
		for _, operand := range p.Operands(i) {
			if failure := faults[p.Steps[operand]]; failure != nil {
				faults[n] = failure
			}
		}
	}
}

const spoiledText = "the tensor was spoiled by an earlier failure: "

// spoil makes a node raise an error when it is used. Its memory stays, since a Fetch may be reading that.
func (q *Queue) spoil(n *prim.Node, cause *fault.Error) {
	if c := q.cells[n]; c != nil {
		message := spoiledText + strings.TrimPrefix(cause.Error(), spoiledText)
		c.failure, c.replaces = &fault.Error{Kind: cause.Kind, Message: message}, nil
		n.Computed()
	}
}

func (q *Queue) note(failure *fault.Error) {
	if q.unreported == nil {
		own := *failure
		q.unreported = &own
	}
}

// Herald is the Cause of a fault in this process's share of an op. The queue has it tell the others as it raises that.
type Herald struct{ Tell func() }

func (*Herald) Error() string { return "a fault in this process's share of the op" }

func (q *Queue) report() {
	if failure := q.unreported; failure != nil {
		q.unreported = nil
		if herald, ok := errors.AsType[*Herald](failure.Cause); ok {
			herald.Tell()
		}
		panic(failure)
	}
}
