package tensor

import "math"

// Limits describes the numbers that a dtype holds.
type Limits struct {
	Bits int
	// Min and Max are the least and the greatest finite value.
	Min, Max Scalar
	// Epsilon is the step from 1 to the next float. It and SmallestNormal are 0 for integers.
	Epsilon, SmallestNormal float64
}

var floatFormats = [dtypeCount]struct{ fractionBits, largestExponent int }{
	Float16: {10, 15}, BFloat16: {7, 127}, Float32: {23, 127}, Float64: {52, 1023},
}

// Limits returns the range and the precision of t.
func (t DType) Limits() Limits {
	if !t.IsFloat() {
		return Limits{Bits: 8 * t.Size(), Min: Max.Identity(t).Dense(t).Item(), Max: Min.Identity(t).Dense(t).Item()}
	}
	format := floatFormats[t]
	epsilon := math.Ldexp(1, -format.fractionBits)
	largest := math.Ldexp(2-epsilon, format.largestExponent)
	return Limits{
		8 * t.Size(), FloatScalar(-largest), FloatScalar(largest), epsilon, math.Ldexp(1, 1-format.largestExponent),
	}
}

// CanCast reports whether t promotes to another dtype of its own kind, which then holds all of its values.
func (t DType) CanCast(to DType) bool {
	promoted, _ := Promote(t, to)
	return promoted == to && t.IsFloat() == to.IsFloat() && t.IsInteger() == to.IsInteger()
}
