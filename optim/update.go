package optim

import (
	"math"

	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/tensor"
)

// updateShard takes a step on one rank's weights, followed in shards by their moments and any master weights.
func (a Algorithm) updateShard(s *tensor.Stream, o *Options, step int, grad tensor.Dense, shards []tensor.Dense) {
	dtype, last := shards[0].DType(), len(shards)-1
	if grad.DType() != dtype {
		grad = s.Cast(grad, dtype.Compute())
	}
	grad = s.Contiguous(grad)
	switch dtype {
	case tensor.Float64:
		updateAll(s, loopFor(a, o, step, kernel.Float64Updates), shards[0], grad, shards[1:])
	case tensor.Float32:
		updateAll(s, loopFor(a, o, step, kernel.Float32Updates), shards[0], grad, shards[1:])
	default:
		updateThroughMaster(s, loopFor(a, o, step, kernel.Float32Updates),
			shards[0], grad, shards[1:last], shards[last])
	}
}

// loop updates a run of weights and of each of their moments.
type loop[T any] func(w, g []T, moments [3][]T)

func loopFor[T float32 | float64](a Algorithm, o *Options, step int, set *kernel.UpdateSet[T]) loop[T] {
	if a == SGD {
		c := descentCoefficients[T](o, step)
		if o.Momentum == 0 {
			return func(w, g []T, _ [3][]T) { set.Descend(w, g, c) }
		}
		return func(w, g []T, m [3][]T) { set.Momentum(w, g, m[0], c) }
	}
	c := adamCoefficients[T](a, o, step)
	if o.AMSGrad {
		return func(w, g []T, m [3][]T) { kernel.AMSGrad(w, g, m[0], m[1], m[2], c) }
	}
	return func(w, g []T, m [3][]T) { set.Adam(w, g, m[0], m[1], c) }
}

func (o *Options) sign() float64 {
	if o.Maximize {
		return -1
	}
	return 1
}

func adamCoefficients[T float32 | float64](a Algorithm, o *Options, step int) *kernel.Adam[T] {
	correction := func(beta float64) float64 { return 1 - math.Pow(beta, float64(step)) }
	c := &kernel.Adam[T]{
		Sign: T(o.sign()), L2: T(o.WeightDecay), Keep: 1,
		MeanRate: T(1 - o.Betas[0]), SquareKeep: T(o.Betas[1]), SquareRate: T(1 - o.Betas[1]),
		RootScale: T(1 / math.Sqrt(correction(o.Betas[1]))), Eps: T(o.Eps), StepSize: T(o.LR / correction(o.Betas[0])),
	}
	if a.ruleFor(o) == AdamW {
		c.L2, c.Keep = 0, T(1-o.LR*o.WeightDecay)
	}
	return c
}

func descentCoefficients[T float32 | float64](o *Options, step int) *kernel.Descent[T] {
	c := &kernel.Descent[T]{
		Sign: T(o.sign()), L2: T(o.WeightDecay), GradientRate: T(o.LR), Keep: T(o.Momentum), Gain: T(1 - o.Dampening),
	}
	switch {
	case o.Momentum == 0:
	case o.Nesterov:
		c.VelocityRate = T(o.LR * o.Momentum)
	default:
		c.GradientRate, c.VelocityRate = 0, T(o.LR)
	}
	if step == 1 {
		c.Gain = 1
	}
	return c
}

// runs returns a function that cuts the same run out of each moment.
func runs[T any](moments []tensor.Dense) func(start, stop int) [3][]T {
	var whole [3][]T
	for i, d := range moments {
		whole[i] = tensor.Data[T](d)
	}
	return func(start, stop int) (parts [3][]T) {
		for i := range moments {
			parts[i] = whole[i][start:stop]
		}
		return parts
	}
}

func updateAll[T any](s *tensor.Stream, update loop[T], weights, grad tensor.Dense, moments []tensor.Dense) {
	w, g, run := tensor.Data[T](weights), tensor.Data[T](grad), runs[T](moments)
	s.ForRange(len(w), 2, func(start, stop int) { update(w[start:stop], g[start:stop], run(start, stop)) })
}

// updateThroughMaster steps the float32 copy of 16-bit weights, and rounds it into them. A weight
// that is no longer its master's rounding was written from outside, so the master takes its value.
func updateThroughMaster(
	s *tensor.Stream, update loop[float32], weights, grad tensor.Dense, moments []tensor.Dense, master tensor.Dense,
) {
	widen, narrow := kernel.Float32.FromFloat16, kernel.Float32.ToFloat16
	if weights.DType() == tensor.BFloat16 {
		widen, narrow = kernel.Float32.FromBFloat16, kernel.Float32.ToBFloat16
	}
	const tile = 1024
	w, exact, run := tensor.Data[uint16](weights), tensor.Data[float32](master), runs[float32](moments)
	s.ForRange(len(w), 2, func(first, end int) {
		rounded, wide := make([]uint16, tile), make([]float32, tile)
		for start := first; start < end; start += tile {
			stop := min(start+tile, end)
			narrow(rounded, exact[start:stop])
			for i := start; i < stop; i++ {
				if w[i] != rounded[i-start] {
					widen(exact[i:i+1], w[i:i+1])
				}
			}
			g := wide[:stop-start]
			if grad.DType() == tensor.Float32 {
				g = tensor.Data[float32](grad)[start:stop]
			} else {
				widen(g, tensor.Data[uint16](grad)[start:stop])
			}
			update(exact[start:stop], g, run(start, stop))
			narrow(w[start:stop], exact[start:stop])
		}
	})
}
