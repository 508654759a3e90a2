package kernel

import "math"

// Add sets out to a + b.
func Add[T Number](out, a, b []T) {
	for i := range out {
		out[i] = a[i] + b[i]
	}
}

// Subtract sets out to a - b.
func Subtract[T Number](out, a, b []T) {
	for i := range out {
		out[i] = a[i] - b[i]
	}
}

// Multiply sets out to a * b.
func Multiply[T Number](out, a, b []T) {
	for i := range out {
		out[i] = a[i] * b[i]
	}
}

// Divide sets out to a / b.
func Divide[T float32 | float64](out, a, b []T) {
	for i := range out {
		out[i] = a[i] / b[i]
	}
}

// Maximum sets out to the larger of a and b, or to NaN if either is.
func Maximum[T Number](out, a, b []T) {
	for i := range out {
		out[i] = max(a[i], b[i])
	}
}

// Minimum sets out to the smaller of a and b, or to NaN if either is.
func Minimum[T Number](out, a, b []T) {
	for i := range out {
		out[i] = min(a[i], b[i])
	}
}

// Select sets out to a where the condition holds and to b elsewhere.
func Select[T any](out []T, condition []bool, a, b []T) {
	for i := range out {
		if condition[i] {
			out[i] = a[i]
		} else {
			out[i] = b[i]
		}
	}
}

// Fill sets every element of out to x.
func Fill[T any](out []T, x T) {
	const start = 16
	for i := range min(start, len(out)) {
		out[i] = x
	}
	for filled := start; filled < len(out); filled *= 2 {
		copy(out[filled:], out[:filled])
	}
}

// Sum adds a pairwise.
func Sum[T Number](a []T) T {
	if len(a) > 32 {
		return Sum(a[:len(a)/2]) + Sum(a[len(a)/2:])
	}
	var total T
	for _, x := range a {
		total += x
	}
	return total
}

// Max returns the largest of a, which is not empty, or NaN if any is.
func Max[T Number](a []T) T {
	best := a[0]
	for _, x := range a[1:] {
		best = max(best, x)
	}
	return best
}

// Min returns the smallest of a, which is not empty, or NaN if any is.
func Min[T Number](a []T) T {
	best := a[0]
	for _, x := range a[1:] {
		best = min(best, x)
	}
	return best
}

// Sigmoid is the logistic function.
func Sigmoid(x float64) float64 {
	if x < 0 {
		e := math.Exp(x)
		return e / (1 + e)
	}
	return 1 / (1 + math.Exp(-x))
}

// normalCDF is the standard normal distribution function.
func normalCDF(x float64) float64 { return 0.5 * math.Erfc(-x/math.Sqrt2) }

// Beyond this, both GELUs' gates are exactly 0 or 1. Stopping here keeps infinity times zero out of them.
const gateLimit = 40

// GELU is x times normalCDF(x).
func GELU(x float64) float64 { return max(x, -gateLimit) * normalCDF(x) }

// GELUSlope is the derivative of GELU.
func GELUSlope(x float64) float64 {
	x = min(max(x, -gateLimit), gateLimit)
	return normalCDF(x) + x*math.Exp(-x*x/2)*NormalPeak
}

// The constants of GELU and of its tanh approximation.
const (
	NormalPeak    = 1 / (math.Sqrt2 * math.SqrtPi)
	GELUTanhScale = math.Sqrt2 / math.SqrtPi
	GELUTanhCubic = 0.044715
)

// GELUTanh is the tanh approximation of GELU.
func GELUTanh(x float64) float64 {
	return max(x, -gateLimit) * Sigmoid(2*GELUTanhScale*(x+GELUTanhCubic*x*x*x))
}

// GELUTanhSlope is the derivative of GELUTanh.
func GELUTanhSlope(x float64) float64 {
	x = min(max(x, -gateLimit), gateLimit)
	s := Sigmoid(2 * GELUTanhScale * (x + GELUTanhCubic*x*x*x))
	return s + x*s*(1-s)*2*GELUTanhScale*(1+3*GELUTanhCubic*x*x)
}

// Beyond this, the logistic function is exactly 0 or 1.
const logisticLimit = 800

// SiLU is x times Sigmoid(x).
func SiLU(x float64) float64 { return max(x, -logisticLimit) * Sigmoid(x) }

// SiLUSlope is the derivative of SiLU.
func SiLUSlope(x float64) float64 {
	x = min(max(x, -logisticLimit), logisticLimit)
	return Sigmoid(x) * (1 + x*Sigmoid(-x))
}

// TanhSlope is the derivative of tanh where its value is y.
func TanhSlope(y float64) float64 { return 1 - y*y }

// Chain makes a loop that multiplies a gradient by the slope at a.
func Chain[T Float](slope func(float64) float64) func(out, a, grad []T) {
	return func(out, a, grad []T) {
		for i, x := range a {
			out[i] = T(slope(float64(x)) * float64(grad[i]))
		}
	}
}

// ReLUGrad sets out to 0 where a is at most 0, and to grad elsewhere.
func ReLUGrad[T Float](out, a, grad []T) {
	for i, x := range a {
		out[i] = grad[i]
		if x <= 0 {
			out[i] = 0
		}
	}
}
