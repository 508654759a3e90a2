package customop

import (
	"cmp"
	"math"
	"slices"

	"github.com/meshcast/meshcast/tensor"
)

// mostProbes bounds how many elements of one input are moved.
const mostProbes = 256

// probe takes finite differences of the weighted sum that checker.gradients differentiates.
type probe struct {
	*checker
	at     []array
	center outcome
	// weights is nil for a result that is left out of the sum.
	weights [][]float64
}

// slopes are the differences on each side of one element.
type slopes struct {
	below, above float64
	// rounding is the error that they would have in a dtype with a spacing of 1.
	rounding float64
}

func (s slopes) central() float64 { return (s.below + s.above) / 2 }

// allow reports whether a derivative fits. At a kink or a step, anything between the two sides does.
func (s slopes) allow(derivative, epsilon, slack float64) bool {
	return math.Abs(derivative-s.central()) <= math.Abs(s.above-s.below)/2+8*epsilon*s.rounding+slack
}

func (c *checker) compareDifferences(dense outcome) {
	anyTracked := slices.Contains(dense.tracked, true)
	if dense.grads == nil || (!anyTracked && !c.chosen) {
		return
	}
	p := c.widest(dense)
	for slot, result := range p.center.results {
		p.weights = append(p.weights, nil)
		if p.center.tracked[slot] || !anyTracked {
			p.weights[slot] = weights(slot, len(result.floats))
		}
	}
	for n, input := range c.differentiated {
		grad := p.center.grads[n]
		typicalGrad, typicalInput := grad.typical(), cmp.Or(p.at[input].typical(), 1)
		for _, element := range c.probed(len(grad.floats)) {
			x, derivative := p.at[input].floats[element], grad.floats[element]
			if estimate, ok := p.fits(input, element, derivative, max(math.Abs(x), typicalInput), typicalGrad); !ok {
				c.fail(nil, "the gradient of input %d is %.6g at index %s, but finite differences give %.6g",
					input, derivative, grad.index(element), estimate)
			}
		}
	}
}

// widest returns a probe in the widest dtype that the function accepts.
func (c *checker) widest(dense outcome) *probe {
	for _, dtype := range []tensor.DType{tensor.Float64, tensor.Float32} {
		p := &probe{checker: c, at: slices.Clone(c.inputs)}
		for i, in := range p.at {
			if in.dtype.IsFloat() && in.dtype.Size() < dtype.Size() {
				p.at[i].dtype = dtype
			}
		}
		if attempt(func() { p.center = c.run(p.at, nil, true) }) == nil && p.center.grads != nil {
			return p
		}
	}
	return &probe{checker: c, at: c.inputs, center: dense}
}

func (c *checker) probed(size int) []int {
	chosen := c.random.Perm(size)
	if size > mostProbes {
		chosen = append(chosen[:mostProbes], 0, size-1)
	}
	slices.Sort(chosen)
	return chosen
}

// fits compares one derivative with finite differences, whose steps are fractions of scale.
func (p *probe) fits(input, element int, derivative, scale, typical float64) (estimate float64, ok bool) {
	if fine := precisions[tensor.Float64]; coarsest(tensor.Float64, p.at, p.center.results) == fine {
		s := p.slopes(input, element, 1e-5*scale)
		slack := 1e-6 * (math.Abs(s.central()) + typical)
		if s.allow(derivative, fine.epsilon, slack) {
			return 0, true
		}
		tiny := p.slopes(input, element, 1e-8*scale)
		if tiny.allow(derivative, fine.epsilon, slack) && tiny.central() != 0 {
			return 0, true
		}
		// A kernel may take float64 and compute in less. It does not if so small a step gives the same slope.
		if s.central() != 0 &&
			math.Abs(tiny.central()-s.central()) < min(math.Abs(derivative-s.central())/10,
				1e-3*math.Abs(s.central())) {
			return s.central(), false
		}
	}
	epsilon := coarsest(tensor.Float32, p.inputs, p.center.results).epsilon
	ok = true
	for _, step := range []float64{math.Cbrt(epsilon) / 4, math.Cbrt(epsilon)} {
		s := p.slopes(input, element, step*scale)
		if !isFinite(s.central()) {
			continue
		}
		if s.allow(derivative, epsilon, math.Sqrt(epsilon)*(math.Abs(s.central())+typical)) {
			return 0, true
		}
		// Across a jump there is no derivative, and a step four times as long gives a quarter of the slope.
		estimate, ok = s.central(), math.Abs(estimate/s.central()-4) < 0.5
	}
	return estimate, ok
}

// slopes are NaN where a step leaves the function's domain or changes a result's shape.
func (p *probe) slopes(input, element int, step float64) (s slopes) {
	side := func(step float64) float64 {
		at := slices.Clone(p.at)
		moved, x := &at[input], at[input].floats[element]
		moved.floats = slices.Clone(moved.floats)
		moved.floats[element] = rounded(x+step, moved.dtype)
		var o outcome
		sameShape := func(a, b array) bool { return a.shape.Equal(b.shape) && a.dtype == b.dtype }
		if attempt(func() { o = p.run(at, nil, false) }) != nil ||
			!slices.EqualFunc(o.results, p.center.results, sameShape) {
			return math.NaN()
		}
		change, size := p.change(o.results)
		s.rounding = max(s.rounding, size/math.Abs(step))
		return change / (moved.floats[element] - x)
	}
	below, above := side(-step), side(step)
	return slopes{below, above, s.rounding}
}

// change returns how far the weighted sum has moved, and the size of the terms whose rounding that carries.
func (p *probe) change(results []array) (change, size float64) {
	for slot, weights := range p.weights {
		for i, weight := range weights {
			if before, after := p.center.results[slot].floats[i], results[slot].floats[i]; !sameFloat(before, after) {
				change, size = change+weight*(after-before), math.Hypot(size, weight*before)
			}
		}
		if weights != nil {
			// A change too small to show is lost to rounding as well.
			size = math.Hypot(size, p.center.results[slot].typical())
		}
	}
	return change, size
}
