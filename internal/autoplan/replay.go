package autoplan

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/friend"
	"github.com/meshcast/meshcast/nn"
	"github.com/meshcast/meshcast/optim"
	"github.com/meshcast/meshcast/tensor"
)

// candidate is a plan, in the graph's own terms.
type candidate struct {
	// recipe names it, if it is one of the usual ones.
	recipe string
	mesh   *dist.Mesh
	choices
	// The stage shards along the first mesh dim, and so many of the first blocks are recomputed.
	stage, recomputed int
	*estimate.Estimate
	// rows is added to the layout of each tensor of the batch, where a mesh dim stands for the micro-batches.
	rows layout
}

func (c *candidate) layoutOf(v *value) layout {
	l := c.choices[v]
	if v.spec.IsDist() || v.role == constant {
		l = layoutOf(v.spec)
	}
	if v.role == input && v.spec.NDim() > 0 {
		l |= c.rows
	}
	return l
}

func (n *node) apply(s *autograd.Scope, operands []*autograd.Tensor) []*autograd.Tensor {
	return s.Apply(nil, n.op, settings.MapArgs(n.args, func(a bridge.Arg) bridge.Arg {
		if at, isOperand := a.Object.(operand); isOperand {
			a.Object = operands[at]
		}
		return a
	}))
}

// replay is one step of a candidate, in a dry run.
type replay struct {
	*graph
	*candidate
	// found has the tensors that outlive the step.
	found   map[*value]*autograd.Tensor
	trained []*autograd.Tensor
}

// dryRun returns the log of some work on a candidate's tensors.
func (g *graph) dryRun(s *autograd.Scope, c *candidate, work func(*autograd.Scope, *dry.Log, *replay)) *dry.Log {
	r, held := &replay{graph: g, candidate: c, found: map[*value]*autograd.Tensor{}}, s.Inner("")
	defer held.Close()
	var named []nn.Named
	for _, v := range slices.Concat(g.parameters, g.inputs, g.constants) {
		t := held.Wrap(values.Uniform(c.layoutOf(v).of(v, c.mesh), tensor.IntScalar(0), tensor.Meta))
		if v.role == parameter {
			t = held.Own([]*autograd.Tensor{s.NewParameter(t, v.needsGrad && g.trains)})[0]
		}
		r.found[v] = t
		if t.RequiresGrad() {
			r.trained = append(r.trained, t)
			named = append(named, nn.Named{Name: v.name, Tensor: t})
		}
	}
	optim.Internal(friend.Key{}).NoteModel(named)
	return tape.DryRun(s, func(s *autograd.Scope, log *dry.Log) {
		log.NeedsNoSites, s.NoGrad, s.Quiet = true, !g.trains, true
		for _, v := range g.parameters {
			r.found[v].Device()
		}
		work(s, log, r)
	})
}

// simulate gives a candidate its estimate: that of a step with AdamW, or of a forward pass.
func (g *graph) simulate(s *autograd.Scope, cluster *estimate.Cluster, c *candidate) {
	log := g.dryRun(s, c, func(s *autograd.Scope, log *dry.Log, r *replay) {
		optimizer := optim.New(optim.AdamW)
		log.OnStop(optimizer.Release)
		if g.trains {
			optimizer.AddGroup(s, r.trained, optim.AdamW.Defaults())
		}
		if c.stage > 0 {
			optimizer.Shard(s, optim.NewStage(c.stage, c.mesh, c.mesh.DimNames()[0]))
		}
		tape.RestartDryRun()
		made := map[*value]*autograd.Tensor{}
		r.run(s, made, 0, len(g.nodes), g.blocks()[:c.recomputed])
		if g.trains {
			s.Backward(made[g.outputs[0]], nil, autograd.GradOptions{})
			optimizer.Step(s)
		}
	})
	c.Estimate = estimate.Simulate(log, cluster, false)
}

// run applies some nodes, in a scope that owns nothing. It lets go of each tensor after its last use.
func (r *replay) run(s *autograd.Scope, made map[*value]*autograd.Tensor, first, end int, recomputed []*span) {
	for i := first; i < end; {
		next := i + 1
		if len(recomputed) > 0 && recomputed[0].first == i {
			next = recomputed[0].end
			r.recompute(s, made, recomputed[0])
			recomputed = recomputed[1:]
		} else {
			r.step(s, made, r.nodes[i])
		}
		r.letGo(made, i, next)
		i = next
	}
}

// letGo releases the tensors whose last use is among some nodes.
func (r *replay) letGo(made map[*value]*autograd.Tensor, first, end int) {
	for _, n := range r.nodes[first:end] {
		for _, list := range [2][]*value{n.operands, n.results} {
			for _, v := range list {
				if v.last < end {
					made[v].Release()
					delete(made, v)
				}
			}
		}
	}
}

func (r *replay) step(s *autograd.Scope, made map[*value]*autograd.Tensor, n *node) {
	operands := make([]*autograd.Tensor, len(n.operands))
	for i, v := range n.operands {
		operands[i] = made[v]
		if v.role != computed {
			operands[i] = r.found[v]
		}
	}
	if n.op == nil {
		target, moves := r.choices[n.results[0]]
		made[n.results[0]] = operands[0]
		if moves {
			made[n.results[0]] = s.MoveLike(operands[0], target.of(n.results[0], r.candidate.mesh))
		}
		if made[n.results[0]] == operands[0] {
			operands[0].Retain()
		}
		return
	}
	if n.isOutsideGraph {
		s = s.Nest()
		s.NoGrad = true
	}
	for i, t := range n.apply(s, operands) {
		made[n.results[i]] = t
	}
}

// recompute runs a block as a module does that a plan has marked: its gate comes first, and is not run again.
func (r *replay) recompute(s *autograd.Scope, made map[*value]*autograd.Tensor, block *span) {
	b := &rerun{replay: r, first: block.first, end: block.end}
	if gate := r.nodes[b.first]; gate.op == nil {
		r.step(s, made, gate)
		b.first++
	}
	var given []*autograd.Tensor
	for _, n := range r.nodes[b.first:b.end] {
		for _, v := range n.operands {
			if made[v] != nil && !slices.Contains(b.in, v) {
				b.in = append(b.in, v)
				given = append(given, made[v])
			}
		}
		for _, v := range n.results {
			if v.last >= b.end {
				b.out = append(b.out, v)
			}
		}
	}
	for i, t := range s.Recompute(b, given) {
		made[b.out[i]] = t
	}
}

// rerun is a block as an autograd.Callback.
type rerun struct {
	*replay
	first, end int
	in, out    []*value
}

func (*rerun) Retain()  {}
func (*rerun) Release() {}

func (b *rerun) Call(s *autograd.Scope, args []*autograd.Tensor) (results []*autograd.Tensor) {
	made := map[*value]*autograd.Tensor{}
	for i, v := range b.in {
		made[v] = args[i]
	}
	b.run(s, made, b.first, b.end, nil)
	for _, v := range b.out {
		results = append(results, made[v].Retain())
	}
	for _, t := range made {
		t.Release()
	}
	return results
}
