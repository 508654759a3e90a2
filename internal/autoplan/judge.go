package autoplan

import (
	"cmp"
	"slices"

	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
)

// verdict is a plan with the estimate of the user's own code under it. One with a pipeline has no candidate.
type verdict struct {
	plan      *Plan
	candidate *candidate
	*estimate.Estimate
}

// mostVerdicts bounds the tries at a plan whose code needs more memory than was foreseen.
const mostVerdicts = 4

func (f *search) verdictOn(c *candidate) *verdict {
	plan := f.planOf(c)
	return &verdict{plan, c, f.Judge(plan)}
}

func (f *search) holds(v *verdict) bool { return v != nil && float64(v.PeakBytes) <= f.limit }

// tighter returns a limit that allows for what a foreseen peak has left out.
// Python holds some tensors for longer than a replay does.
func (f *search) tighter(foreseen int, v *verdict) float64 {
	return min(f.limit*float64(foreseen)/float64(v.PeakBytes), float64(foreseen-1))
}

// judge returns the best plan with which the user's own code fits.
func (f *search) judge() *verdict {
	limit := f.limit
	for range mostVerdicts {
		best := f.quickest(f.tried, limit)
		if best == nil || f.piped != nil && f.piped.Seconds < best.Seconds {
			break
		}
		found := f.verdictOn(best)
		if !f.holds(found) {
			limit = f.tighter(best.PeakBytes, found)
			f.fitAll(limit)
			continue
		}
		found = f.orRecipe(found)
		if f.piped == nil || found.Seconds <= f.piped.Seconds {
			return found
		}
		break
	}
	if f.piped != nil {
		return f.piped
	}
	return f.leanest()
}

// leanest returns the plan with the least peak, if that fits.
func (f *search) leanest() *verdict {
	f.fitAll(0)
	least := f.verdictOn(slices.MinFunc(f.tried, func(a, b *candidate) int {
		return cmp.Compare(a.PeakBytes, b.PeakBytes)
	}))
	if !f.holds(least) {
		if piped := f.leanestPipeline(); piped != nil && piped.PeakBytes < least.PeakBytes {
			least = piped
		}
	}
	if !f.holds(least) {
		advice := ""
		if f.Pipelines == nil && f.g.trains && !f.wantsPipeline() {
			advice = ", or perhaps less with pipeline=True"
		}
		fault.Raise(fault.Value, "no plan fits in %.0f bytes a rank (%s); the least that would is %d bytes (%s)%s",
			f.limit, estimate.Size(int(f.limit)), least.PeakBytes, estimate.Size(least.PeakBytes), advice)
	}
	return least
}

// orRecipe has a recipe that comes close judged too, so that none is ever estimated to be faster than the plan.
func (f *search) orRecipe(best *verdict) *verdict {
	usual := f.quickest(slices.DeleteFunc(slices.Clone(f.tried), func(c *candidate) bool { return c.recipe == "" }),
		f.limit)
	if usual == nil || usual == best.candidate || usual.Seconds > 1.01*max(best.candidate.Seconds, best.Seconds) {
		return best
	}
	if other := f.verdictOn(usual); other.Seconds <= best.Seconds && f.holds(other) {
		return other
	}
	return best
}
