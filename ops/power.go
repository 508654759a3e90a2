package ops

import "math"

// precisePower is floatPower for float64. The standard library multiplies
// repeatedly, so its error grows with the exponent: (1 + 1e-9) ** 1e9 keeps eight digits.
func precisePower(x, y float64) float64 {
	rough := floatPower(x, y)
	size := math.Abs(rough)
	if y == 2 || y == 0.5 || math.Abs(x) == 1 || y == 0 || !(size > 0x1p-1022 && size < math.MaxFloat64/2) {
		return rough
	}
	exponent := preciseLog(math.Abs(x)).times(twofold{y, 0})
	precise := exp(exponent.high)
	precise = math.Copysign(precise+float64(precise*exponent.low), rough)
	// The rough result is exact where the power is a float, as 10 ** 5 is.
	if math.Abs(precise-rough) <= 0x1p-51*math.Abs(rough) {
		return rough
	}
	return precise
}

// twofold is an unevaluated sum of two floats, which has about twice their precision.
type twofold struct{ high, low float64 }

func (a twofold) plus(b twofold) twofold {
	sum := a.high + b.high
	share := sum - a.high
	low := (a.high - (sum - share)) + (b.high - share) + a.low + b.low
	return twofold{sum + low, low - (sum + low - sum)}
}

func (a twofold) times(b twofold) twofold {
	product := float64(a.high * b.high)
	return twofold{product, math.FMA(a.high, b.high, -product) + a.high*b.low + a.low*b.high}
}

// preciseLog sums the series of log((1 + s) / (1 - s)), for a positive, finite x.
func preciseLog(x float64) twofold {
	ln2, twoThirds := twofold{math.Ln2, 2.3190468138462996e-17}, twofold{2.0 / 3, 3.700743415417188e-17}
	m, power := math.Frexp(x)
	if m < 1/math.Sqrt2 {
		m, power = 2*m, power-1
	}
	divisor := twofold{m, 0}.plus(twofold{1, 0})
	s := twofold{high: (m - 1) / divisor.high}
	s.low = (math.FMA(-s.high, divisor.high, m-1) - s.high*divisor.low) / divisor.high
	squared, tail := s.times(s), 0.0
	for n := 27.0; n >= 5; n -= 2 {
		tail = (tail + 2/n) * squared.high
	}
	series := twoThirds.plus(twofold{tail, 0}).times(squared).plus(twofold{2, 0}).times(s)
	return ln2.times(twofold{float64(power), 0}).plus(series)
}
