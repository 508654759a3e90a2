package autoplan

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"sync/atomic"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
)

// A pipeline has too many choices to simulate each as a whole step. So the segments are priced once for each way to cut
// the matrices and each size of micro-batch.
// Sums of those prices choose the rest, and the user's own code is estimated under the best.

// pipelining is a search's state for that.
type pipelining struct {
	segments []*segment
	families []*family
	// piped is the best that fits, if any does. refusal says why there can be none.
	piped   *verdict
	refusal string
	priced  atomic.Int64
}

// family is some grids that share their layouts, and so their profiles. One goroutine at a time works on it.
type family struct {
	grids []grid
	// solved is nil for the recipe.
	solved   choices
	profiles map[profileKey][]passage
	failure  error
}

// profileKey has the ranks for the batch only where those change a rank's work.
type profileKey struct {
	rows, ranks int
	recomputes  bool
}

// trial is a family's layouts on a grid, with a number of micro-batches.
// Its mesh has those in the place of the positions.
type trial struct {
	*candidate
	grid
	family       *family
	microbatches int
	// cluster is as one position finds it, and so many share its cores.
	cluster *estimate.Cluster
	sharing int
	upkeeps []upkeep
	// passages profiles the segments when it is first asked.
	passages func(recomputed bool) []passage
}

// wantsPipeline has one by default only for a model that is too large to train on one node,
// since it changes how a step is taken.
func (f *search) wantsPipeline() bool {
	if f.Pipelines != nil {
		return *f.Pipelines
	}
	if f.given() != nil {
		return f.isToBeCut()
	}
	// With AdamW, a weight, its gradient and its state take at least this many bytes.
	const bytesToTrain = 16
	bytes := 0
	for _, v := range f.g.parameters {
		bytes += map[bool]int{true: bytesToTrain * v.spec.Shape.Size(), false: v.spec.Bytes()}[v.needsGrad]
	}
	return f.ranks() > f.Cluster.DevicesPerNode && float64(bytes) > f.Cluster.Memory*float64(f.Cluster.DevicesPerNode)
}

// obstacle says why there can be no pipeline, if that is plain from the graph.
func (f *search) obstacle() string {
	dim := f.givenDim()
	isCutThere := func(v *value) bool { return v.spec.IsDist() && !v.spec.Placements[dim].IsReplicate() }
	switch {
	case !f.g.trains:
		return "only a training step is planned with one"
	case f.g.isImpure || f.g.root.writes:
		return "the call changes some state, and would do so for each micro-batch"
	case f.g.rows() == 0:
		return "the tensors of the batch differ in their numbers of rows"
	case f.given() != nil && dim < 0 && (f.g.mesh != nil || f.given().NDim() == mostMeshDims):
		return "the mesh has no dim " + PipelineDim
	case dim >= 0 && slices.ContainsFunc(slices.Concat(f.g.parameters, f.g.inputs), isCutThere):
		return "a tensor is sharded along " + PipelineDim
	case dim >= 0 && f.given().Shape()[dim] > len(f.segments):
		return "the model has too few layers for the mesh"
	}
	return ""
}

// findPipeline sets piped or refusal, unless none is wanted or none fits.
func (f *search) findPipeline() {
	if !f.wantsPipeline() {
		return
	}
	f.segments = f.g.segments()
	f.refusal = f.obstacle()
	if f.refusal != "" {
		return
	}
	for _, grids := range f.grids() {
		f.families = append(f.families, &family{grids: grids, profiles: map[profileKey][]passage{}})
	}
	found := f.arrangeAll(f.families, f.limit)
	solved := f.solveAll(found)
	found = append(found, f.arrangeAll(solved, f.limit)...)
	f.families = append(f.families, solved...)
	for tries := 1; len(found) > 0; tries++ {
		best := slices.MinFunc(found, byTime)
		v := f.verdictOnPipeline(best)
		if f.holds(v) {
			f.piped = v
		}
		if v == nil || f.piped != nil || tries == mostVerdicts {
			break
		}
		found = f.arrangeAll(f.families, f.tighter(best.peak, v))
	}
	if f.priced.Load() == 0 && f.families[0].failure != nil {
		f.refusal = fault.From(f.families[0].failure).Message
	}
	if f.piped == nil && f.isToBeCut() {
		if least := f.leanestPipeline(); f.holds(least) {
			f.piped = least
		}
	}
}

func byTime(a, b *arrangement) int { return cmp.Compare(a.seconds, b.seconds) }

// leanestPipeline returns the one with the least peak, or nil.
// It has a recipe's layouts, since the others depend on the limit.
func (f *search) leanestPipeline() *verdict {
	if f.refusal != "" {
		return nil
	}
	found := f.arrangeAll(slices.DeleteFunc(slices.Clone(f.families),
		func(own *family) bool { return own.solved != nil }), 0)
	if len(found) == 0 {
		return nil
	}
	return f.verdictOnPipeline(slices.MinFunc(found, func(a, b *arrangement) int { return a.peak - b.peak }))
}

// verdictOnPipeline returns nil if the user's code cannot run in micro-batches.
func (f *search) verdictOnPipeline(a *arrangement) *verdict {
	mesh, onMesh := f.meshOf(a.grid)
	v := &verdict{plan: f.planWith(a.candidate, mesh, func(l layout) layout { return onMesh(l.on(a.mesh.Shape())) })}
	v.plan.Pipeline = &Pipeline{Microbatches: a.microbatches, Schedule: a.schedule}
	for i, part := range f.segments {
		if i > 0 && slices.Contains(a.starts, i) {
			v.plan.Pipeline.SplitAt = append(v.plan.Pipeline.SplitAt, part.name)
		}
		for _, block := range part.blocks {
			if a.isRecomputed[i] {
				v.plan.Recompute = append(v.plan.Recompute, block.name)
			}
		}
	}
	if err := fault.Try(func() { v.Estimate = f.Judge(v.plan) }); err != nil {
		if fault.From(err).Kind != fault.Value {
			panic(err)
		}
		f.refusal = fault.From(err).Message
		return nil
	}
	return v
}

// arrangeAll returns the best of each family that has any: the quickest within a limit, or if that is 0, the leanest.
func (f *search) arrangeAll(families []*family, limit float64) []*arrangement {
	return each(f, len(families), func(s *autograd.Scope, i int) (best []*arrangement) {
		bound := math.Inf(1)
		for _, g := range families[i].grids {
			if len(best) > 0 && f.isLate() {
				break
			}
			err := fault.Try(func() {
				a := f.sweep(s, families[i], g, limit, bound)
				if a != nil && (limit > 0 || best == nil || a.peak < best[0].peak) {
					best, bound = []*arrangement{a}, a.seconds
				}
			})
			// An op may refuse a grid's layouts.
			families[i].failure = cmp.Or(families[i].failure, err)
		}
		return best
	})
}

// sweep tries fewer and larger micro-batches on a grid while they fit and gain.
func (f *search) sweep(s *autograd.Scope, own *family, g grid, limit, bound float64) (best *arrangement) {
	// No bound is used meanwhile, since the time may fall from above it.
	last := math.Inf(1)
	for _, count := range f.counts(g) {
		t := f.newTrial(s, own, g, count)
		if lasting := sumOf(t.upkeeps); limit > 0 && float64((lasting.bytes+lasting.gradients)/g.positions) > limit {
			break
		}
		a := f.arrange(t, limit, last)
		if a == nil || limit == 0 {
			return cmp.Or(best, a)
		}
		last = a.seconds
		if last < bound {
			best = a
		}
	}
	return best
}

func (f *search) newTrial(s *autograd.Scope, own *family, g grid, microbatches int) *trial {
	mesh := values.Imagine(g.shape.With(g.dim, microbatches)...)
	c := &candidate{mesh: mesh, choices: own.solved, rows: layout(0).with(g.dim, firstShard)}
	if c.choices == nil {
		c.choices = f.g.recipe(g.shape, g.data, g.tensor)
	}
	if g.size(g.data) > 1 {
		c.stage = 1
	}
	t := &trial{candidate: c, grid: g, family: own, microbatches: microbatches}
	t.cluster, t.sharing = f.Cluster.ForPosition(g.shape.Size() / g.positions)
	for _, part := range f.segments {
		t.upkeeps = append(t.upkeeps, t.upkeepOf(part))
	}
	ranks := g.size(g.data)
	key := profileKey{rows: (f.g.rows()/microbatches + ranks - 1) / ranks}
	if f.cutsSequence(g) || f.Cluster.IsMeasured() || f.cutsParameters(t) {
		key = profileKey{rows: f.g.rows() / microbatches, ranks: ranks}
	}
	var known [2][]passage
	t.passages = func(recomputed bool) []passage {
		found := &known[map[bool]int{true: 1}[recomputed]]
		key.recomputes = recomputed
		if *found == nil && own.profiles[key] == nil {
			own.profiles[key] = f.profile(s, t.cluster, c, recomputed)
		}
		if *found == nil {
			*found = own.profiles[key]
		}
		return *found
	}
	return t
}

// cutsParameters reports whether any is sharded where the batch is, as experts are.
func (f *search) cutsParameters(t *trial) bool {
	return t.data >= 0 &&
		slices.ContainsFunc(f.g.parameters, func(v *value) bool { return t.layoutOf(v).at(t.data) != replicate })
}

// solveAll returns families with the solver's ways to cut the matrices and the activations,
// for the best of some arrangements.
func (f *search) solveAll(found []*arrangement) []*family {
	found = slices.DeleteFunc(slices.SortedStableFunc(slices.Values(found), byTime), func(a *arrangement) bool {
		return a.size(a.tensor) == 1
	})
	return each(f, min(len(found), mostMeshesSolved), func(s *autograd.Scope, i int) (solved []*family) {
		t := found[i].trial
		// The layouts serve any grid on which the recipe places the batch and the parameters in the same way.
		grids := slices.DeleteFunc(slices.Clone(t.family.grids), func(g grid) bool {
			return !maps.Equal(f.g.recipe(g.shape, g.data, g.tensor), t.choices)
		})
		f.withSolver(s, t.cluster, t.mesh, func(solver *solver) {
			solver.base, solver.free = t.candidate, t.tensor
			unit := 0.0
			for _, price := range []float64{0, 1, 100} {
				solver.price = price * unit
				chosen, total := solver.solve()
				if chosen == nil {
					return
				}
				for _, v := range f.g.inputs {
					chosen[v] = t.choices[v]
				}
				unit = cmp.Or(unit, total.seconds/max(total.bytes, 1))
				if solved == nil || !maps.Equal(solved[len(solved)-1].solved, chosen) {
					solved = append(solved, &family{grids: grids, solved: chosen, profiles: map[profileKey][]passage{}})
				}
			}
		})
		return solved
	})
}
