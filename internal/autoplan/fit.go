package autoplan

import (
	"cmp"
	"maps"
	"math"
	"slices"

	"github.com/meshcast/meshcast/autograd"
)

func (f *search) fits(c *candidate, limit float64) bool { return float64(c.PeakBytes) <= limit }

func bySeconds(a, b *candidate) int { return cmp.Compare(a.Seconds, b.Seconds) }

// quickest returns the first of the best that fit, or nil.
func (f *search) quickest(among []*candidate, limit float64) (best *candidate) {
	for _, c := range among {
		if f.fits(c, limit) && (best == nil || c.Seconds < best.Seconds*(1-1e-9)) {
			best = c
		}
	}
	return best
}

func (f *search) timeToBeat(among []*candidate, limit float64) float64 {
	if best := f.quickest(among, limit); best != nil {
		return best.Seconds
	}
	return math.Inf(1)
}

// fitAll tries stages and recomputation on each layout that might then be the best.
// It takes two at a time, whatever the number of threads, since what is left out must not depend on that.
func (f *search) fitAll(limit float64) {
	for pair := range slices.Chunk(slices.SortedStableFunc(slices.Values(f.layouts), bySeconds), 2) {
		bound := f.timeToBeat(f.tried, limit)
		if f.piped != nil {
			bound = min(bound, f.piped.Seconds)
		}
		f.tried = append(f.tried, each(f, len(pair), func(s *autograd.Scope, i int) []*candidate {
			isHopeless := pair[i].Seconds > hopeless*bound && len(f.g.nodes) > smallGraph &&
				pair[i].recipe != dataParallel
			if isHopeless || !f.g.trains {
				return nil
			}
			return (&fitting{f, s, pair[i], limit, bound, nil}).run()
		})...)
	}
}

// fitting is the search among the stages and the amounts of recomputation, for one layout.
type fitting struct {
	*search
	scope        *autograd.Scope
	base         *candidate
	limit, bound float64
	found        []*candidate
}

// with returns the layout with a stage and some blocks recomputed, or nil if it is too late to try.
func (f *fitting) with(stage, recomputed int) *candidate {
	for _, c := range slices.Concat(f.tried, f.found) {
		if c.mesh == f.base.mesh && c.stage == stage && c.recomputed == recomputed &&
			maps.Equal(c.choices, f.base.choices) {
			return c
		}
	}
	// Past the time limit, only the search for anything that fits goes on.
	if !math.IsInf(f.bound, 1) && f.isLate() {
		return nil
	}
	c := &candidate{
		recipe: f.base.recipe, mesh: f.base.mesh, choices: f.base.choices, stage: stage, recomputed: recomputed,
	}
	f.found = append(f.found, f.simulated(f.scope, c)...)
	if c.Estimate == nil {
		return nil
	}
	f.bound = min(f.bound, f.timeToBeat(f.found, f.limit))
	return c
}

func (f *fitting) run() []*candidate {
	ranks, stages := f.base.mesh.Shape()[0], []int{0}
	if ranks > 1 {
		stages = []int{1, 3, 2, 0}
		if f.base.stage == 1 && float64(f.base.Split.State*ranks) > f.limit {
			stages = stages[:3]
		}
	}
	var tight []*candidate
	for _, stage := range stages {
		// Stage 2 differs from stage 1 only in when it frees gradients.
		if one := f.with(min(ranks-1, 1), 0); stage == 2 && (one == nil || f.fits(one, f.limit) || !f.mayFit(one)) {
			continue
		}
		if c := f.with(stage, 0); c != nil && !f.fits(c, f.limit) {
			tight = append(tight, c)
		}
	}
	for _, c := range tight {
		if c.Seconds < f.bound && f.mayFit(c) && (c.stage > 0 || ranks == 1 || f.base.stage == 0) {
			f.recompute(c)
		}
	}
	return f.found
}

// mayFit reports whether the parameters and the state leave any room. With no limit, the least peak is wanted.
func (f *fitting) mayFit(c *candidate) bool {
	return f.limit == 0 || float64(c.Split.Parameters+c.Split.State) <= f.limit
}

// recompute looks for the fewest blocks with which a candidate fits.
func (f *fitting) recompute(none *candidate) {
	blocks := len(f.g.blocks())
	if blocks == 0 || f.g.isImpure {
		return
	}
	tooFew, enough := none, f.with(none.stage, blocks)
	if enough == nil || !f.fits(enough, f.limit) {
		return
	}
	// A block saves at most its share of the activations, or of the whole difference if that is more.
	saving := max(float64(none.Split.Activations), float64(none.PeakBytes-enough.PeakBytes)) / float64(blocks)
	for tries := 0; tries < 4 && enough.recomputed-tooFew.recomputed > 1; tries++ {
		count := tooFew.recomputed + int(math.Ceil((float64(tooFew.PeakBytes)-f.limit)/saving))
		count = min(max(count, tooFew.recomputed+1), enough.recomputed-1)
		if none.Seconds+(enough.Seconds-none.Seconds)*float64(count)/float64(enough.recomputed) > f.bound {
			return
		}
		c := f.with(none.stage, count)
		if c == nil || f.fits(c, f.limit) {
			return
		}
		saving, tooFew = max(float64(tooFew.PeakBytes-c.PeakBytes), 1)/float64(count-tooFew.recomputed), c
	}
}

// polish changes one choice at a time in a small graph, for what the solver's sums of costs cannot see.
func (f *search) polish() {
	best := f.quickest(f.tried, f.limit)
	if best == nil || len(f.g.nodes) > smallGraph {
		return
	}
	const mostNodes = 200 * smallGraph
	budget := mostNodes / max(len(f.g.nodes), smallGraph/4)
	for _, v := range slices.Concat(f.g.inputs, f.g.parameters, f.g.inputs) {
		options := slices.DeleteFunc(cuts(v.spec, best.mesh.Shape(), 2), func(l layout) bool {
			return l == best.layoutOf(v)
		})
		budget -= len(options)
		if v.spec.IsDist() || v.first < 0 || budget < 0 || f.isLate() {
			continue
		}
		changed := each(f, len(options), func(s *autograd.Scope, i int) []*candidate {
			c := &candidate{
				mesh: best.mesh, choices: maps.Clone(best.choices), stage: best.stage, recomputed: best.recomputed,
			}
			c.choices[v] = options[i]
			return f.simulated(s, c)
		})
		if better := f.quickest(changed, f.limit); better != nil && better.Seconds < best.Seconds*0.999 {
			best = better
			f.tried = append(f.tried, better)
		}
	}
}
