package kernel

import (
	"math"

	"golang.org/x/exp/constraints"
)

// The assembly reads the coefficients of each update in the order of their fields.

// Adam holds the coefficients of one step of Adam.
type Adam[T constraints.Float] struct {
	// The gradient used is Sign*g + L2*w, and Keep is what decoupled decay leaves of a weight.
	Sign, L2, Keep                   T
	MeanRate, SquareKeep, SquareRate T
	// A weight moves by StepSize * mean / (RootScale*sqrt(square) + Eps).
	RootScale, Eps, StepSize T
}

// Descent holds the coefficients of one step of gradient descent.
type Descent[T constraints.Float] struct {
	// The gradient used is Sign*g + L2*w.
	// A weight moves by GradientRate times that and VelocityRate times the velocity.
	Sign, L2, GradientRate, VelocityRate T
	// The next velocity is Keep times the last and Gain times the gradient.
	Keep, Gain T
}

// UpdateSet holds the optimizers' loops for one element type. They write in place.
type UpdateSet[T constraints.Float] struct {
	Adam       func(w, g, mean, square []T, c *Adam[T])
	Descend    func(w, g []T, c *Descent[T])
	Momentum   func(w, g, velocity []T, c *Descent[T])
	SumSquares func(a []T) float64
}

// The update loops in use.
var (
	Float32Updates = float32Updates()
	Float64Updates = portableUpdates[float64]()
)

// term is rate * x, for a term that a rate of zero leaves out, even if x is infinite.
func term[T constraints.Float](rate, x T) T {
	if rate == 0 {
		return 0
	}
	return rate * x
}

func portableUpdates[T constraints.Float]() *UpdateSet[T] {
	return &UpdateSet[T]{
		Adam: func(w, g, mean, square []T, c *Adam[T]) { AMSGrad(w, g, mean, square, nil, c) },
		Descend: func(w, g []T, c *Descent[T]) {
			for i := range w {
				w[i] -= c.GradientRate * (c.Sign*g[i] + term(c.L2, w[i]))
			}
		},
		Momentum: func(w, g, velocity []T, c *Descent[T]) {
			for i := range w {
				gradient := c.Sign*g[i] + term(c.L2, w[i])
				velocity[i] = c.Keep*velocity[i] + c.Gain*gradient
				w[i] -= term(c.GradientRate, gradient) + c.VelocityRate*velocity[i]
			}
		},
		SumSquares: func(a []T) (total float64) {
			for _, x := range a {
				total += float64(x) * float64(x)
			}
			return total
		},
	}
}

// AMSGrad is Adam that divides by the largest square so far, unless largest is nil.
func AMSGrad[T constraints.Float](w, g, mean, square, largest []T, c *Adam[T]) {
	for i := range w {
		gradient := c.Sign*g[i] + term(c.L2, w[i])
		mean[i] += c.MeanRate * (gradient - mean[i])
		square[i] = c.SquareKeep*square[i] + c.SquareRate*gradient*gradient
		divisor := square[i]
		if largest != nil {
			divisor = max(divisor, largest[i])
			largest[i] = divisor
		}
		w[i] = c.Keep*w[i] - c.StepSize*(mean[i]/(c.RootScale*T(math.Sqrt(float64(divisor)))+c.Eps))
	}
}
