package autoplan

import (
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/schedule"
)

// The graph has the whole batch's shapes. So one micro-batch is priced on a mesh with a dim that stands for the
// micro-batches, along which the batch is sharded. A rank there does just what it would do for one of them.

// effort is what some work takes: its time, the memory that it leaves, and the most that it adds meanwhile.
type effort struct {
	seconds     float64
	kept, crest int
}

func (e effort) then(next effort) effort {
	return effort{e.seconds + next.seconds, e.kept + next.kept, max(e.crest, e.kept+next.crest)}
}

// passage is one micro-batch's through a segment.
type passage struct {
	// efforts has one for each kind of action.
	efforts [3]effort
	// sent is the bytes that a rank hands on.
	sent int
}

// profile returns a passage for each segment. Of a run of like ones, it replays only the first two.
func (f *search) profile(s *autograd.Scope, cluster *estimate.Cluster, c *candidate, recomputes bool) []passage {
	all, like := make([]passage, len(f.segments)), make([]int, len(f.segments))
	log := f.g.dryRun(s, c, func(s *autograd.Scope, log *dry.Log, r *replay) {
		tape.RestartDryRun()
		backward := tape.BackwardInParts(s)
		defer backward.Close()
		defer log.Run(&dry.Pipeline{})()
		// Only the second micro-batch has gradients to add to.
		for microbatch := range 2 {
			act := func(kind schedule.Kind, at int, work func()) {
				defer log.Act(schedule.Action{Kind: kind, Stage: at, Microbatch: microbatch})()
				work()
			}
			made, counts := map[*value]*autograd.Tensor{}, []uint64{tape.NodeCount()}
			for i, part := range f.segments {
				like[i] = i
				if i > 1 && r.areAlike(f.segments[i-2], f.segments[i-1]) && r.skip(made, f.segments[i-1], part) {
					like[i] = like[i-1]
				} else {
					blocks := map[bool][]*span{true: part.blocks}[recomputes]
					act(schedule.Forward, i, func() { r.run(s, made, part.first, part.end, blocks) })
				}
				all[i].sent, counts = bytesToSend(made), append(counts, tape.NodeCount())
			}
			backward.Seed(made[f.g.outputs[0]])
			for i := len(like) - 1; i >= 0; i-- {
				if like[i] == i {
					var rest func(run bool)
					act(schedule.Backward, i, func() { rest = backward.Run(counts[i], counts[i+1], true) })
					act(schedule.Weights, i, func() { rest(true) })
				}
			}
			made[f.g.outputs[0]].Release()
		}
	})
	costs := estimate.Costs(log, cluster)
	for i := range all {
		for _, kind := range []schedule.Kind{schedule.Forward, schedule.Backward, schedule.Weights} {
			cost := costs[schedule.Action{Kind: kind, Stage: like[i], Microbatch: 1}]
			all[i].efforts[kind] = effort{cost.Seconds, cost.Kept, cost.Crest}
		}
	}
	return all
}

func bytesToSend(made map[*value]*autograd.Tensor) (bytes int) {
	for v, t := range made {
		if v.needsGrad {
			bytes += values.FirstBytes(t.Spec())
		}
	}
	return bytes
}

// areAlike reports whether two segments do the same, with the same choices.
func (r *replay) areAlike(a, b *segment) bool {
	sameLayout := func(v, w *value) bool { return r.layoutOf(v) == r.layoutOf(w) }
	return slices.EqualFunc(a.parameters, b.parameters, sameLayout) &&
		slices.EqualFunc(r.nodes[a.first:a.end], r.nodes[b.first:b.end], func(m, n *node) bool {
			if m.kind != n.kind || m.op != nil {
				return m.kind == n.kind
			}
			_, moves := r.choices[m.results[0]]
			_, movesToo := r.choices[n.results[0]]
			return moves == movesToo && sameLayout(m.results[0], n.results[0])
		})
}

// skip has the results of the segment before stand for a segment's own, and reports whether they can.
func (r *replay) skip(made map[*value]*autograd.Tensor, before, part *segment) bool {
	if !r.areAlike(before, part) {
		return false
	}
	twins := map[*value]*autograd.Tensor{}
	for i, n := range r.nodes[part.first:part.end] {
		for j, v := range n.results {
			if v.last < part.end {
				continue
			}
			twins[v] = made[r.nodes[before.first+i].results[j]]
			if twins[v] == nil {
				return false
			}
		}
	}
	for v, t := range twins {
		made[v] = t.Retain()
	}
	r.letGo(made, part.first, part.end)
	return true
}
