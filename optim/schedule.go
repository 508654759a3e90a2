package optim

import (
	"math"

	"github.com/meshcast/meshcast/internal/fault"
)

// WarmupCosine is a schedule that rises in a line for WarmupSteps, and then falls
// along half a cosine to MinRatio at TotalSteps, where it stays.
type WarmupCosine struct {
	WarmupSteps, TotalSteps int
	MinRatio                float64
}

// Factor returns the share of the full learning rate at a step, counted from 0.
func (w WarmupCosine) Factor(step int) float64 {
	defer fault.Name("WarmupCosineLR")
	if w.WarmupSteps < 0 || w.TotalSteps < max(w.WarmupSteps, 1) {
		fault.Raise(fault.Value,
			"warmup_steps must be between 0 and total_steps, which must be at least 1; got %d and %d",
			w.WarmupSteps, w.TotalSteps)
	}
	if !(w.MinRatio >= 0 && w.MinRatio <= 1) {
		fault.Raise(fault.Value, "min_ratio must be in [0, 1], got %v", w.MinRatio)
	}
	switch {
	case step < 0:
		fault.Raise(fault.Value, "the step must be at least 0, got %d", step)
	case step < w.WarmupSteps:
		return float64(step+1) / float64(w.WarmupSteps)
	case step >= w.TotalSteps:
		return w.MinRatio
	}
	progress := float64(step-w.WarmupSteps) / float64(w.TotalSteps-w.WarmupSteps)
	return w.MinRatio + (1-w.MinRatio)*(1+math.Cos(math.Pi*progress))/2
}
