package autograd

import "github.com/meshcast/meshcast/dist"

// Planned has revise called once the planner has chosen layouts on a mesh. It may set another kernel, or an exchange.
func (d *Def) Planned(revise func(p *dist.Plan)) { d.revise = revise }

// Exchange sets a step that moves elements between ranks, in place of putting the
// operands where the plan wants them. If it adds the result, no kernel runs.
func (d *Def) Exchange(step func(r *dist.Runner)) { d.exchange = step }

// exchanges runs the plan's exchange, and reports whether that made the result.
func (f *frame) exchanges(p *plan) bool {
	r := &f.runner
	if p.work >= longWork {
		f.scope.Block()
	}
	r.Force(r.In...)
	p.exchange(r)
	return len(r.Out) > 0
}
