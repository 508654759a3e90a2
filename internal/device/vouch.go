package device

import (
	"slices"

	"github.com/meshcast/meshcast/internal/prim"
)

// Vouch starts all that waits, and raises the fault that it will have, as Sync would. Where it can, it finds that from
// a program of the checks alone, and so returns while the device still works.
func (q *Queue) Vouch() {
	q.lock.Lock()
	defer q.lock.Unlock()
	if q.RefusesAtOnce && q.Count == 1 && q.unreported == nil && q.startAfterChecks() {
		return
	}
	q.finish()
	q.report()
}

// startAfterChecks reports whether it has started all the work, and nothing is wrong with that.
func (q *Queue) startAfterChecks() bool {
	checks := q.newFlight(nil, slices.Clone(q.checks))
	if checks != nil && q.isHeavy(checks.program) || q.fly(checks, false) != nil {
		return false
	}
	covered := map[*prim.Node]bool{}
	for _, c := range q.checks {
		covered[c.verdict] = true
	}
	q.launch(false)
	isOpen := func(v *verdicts) bool {
		return slices.ContainsFunc(v.checks, func(c *Check) bool { return !covered[c.verdict] })
	}
	for i, f := range slices.Backward(q.flights) {
		if f == checks || !f.isVouchedFor && slices.ContainsFunc(f.verdicts, isOpen) {
			q.land(len(q.flights) - 1 - i)
			break
		}
	}
	for _, f := range q.flights {
		f.isVouchedFor = true
	}
	return q.unreported == nil
}

// isHeavy reports whether a program is too much work to run twice.
func (q *Queue) isHeavy(p *prim.Program) bool {
	if p.HasCalls() {
		p = q.inline(p).Program
	}
	return slices.ContainsFunc(p.Steps, func(n *prim.Node) bool {
		return n.Op == prim.Product || n.Op == prim.Convolution || n.Op == prim.Flash ||
			n.Op == prim.ArgSort || n.Op.IsCollective()
	})
}
