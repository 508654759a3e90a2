package main

import "math"

// Adding this rounds a small float32 to an integer, which is then in the low bits.
const roundingShift = 0x1.8p23

// exactProduct returns a*b rounded, and what the rounding lost.
func (w formulas[V, M]) exactProduct(a, b V) (high, low V) {
	high = w.multiply(a, b)
	return high, w.multiplySubtract(a, b, high)
}

func (w formulas[V, M]) relu(x V) V { return w.choose(w.compare(x, atMost, 0), w.constant(0), x) }

func (w formulas[V, M]) reluGrad(y, grad V) V {
	return w.choose(w.compare(y, atMost, 0), w.constant(0), grad)
}

// power is mantissa * 2^exponent, which may be beyond the range of float32.
type power[V any] struct{ mantissa, exponent V }

// expParts returns e^(high + low), for |high| < 170. low is tiny, or left out.
func (w formulas[V, M]) expParts(high V, low ...V) power[V] {
	n := w.subtract(w.multiplyAdd(high, w.constant(math.Log2E), w.constant(roundingShift)), w.constant(roundingShift))
	r := w.subtractProduct(w.subtractProduct(high, n, w.constant(math.Ln2)), n, w.constant(beyondFloat32(math.Ln2)))
	for _, part := range low {
		r = w.add(r, part)
	}
	tail := fit(func(r float64) float64 { return (math.Expm1(r) - r) / (r * r) }, -0.347, 0.348, 4)
	return power[V]{w.polynomial(r, append([]float64{1, 1}, tail...)), n}
}

func (w formulas[V, M]) times(p power[V], factor V) V {
	return w.scale(w.multiply(p.mantissa, factor), p.exponent)
}

func (w formulas[V, M]) exp(x V) V {
	const vanishes, overflows = -104, 89
	p := w.expParts(w.atMost(w.atLeast(x, vanishes), overflows))
	// Underflow is slow on Intel processors, and masked softmax would meet it all the time.
	return w.scale(w.choose(w.compare(x, less, vanishes), w.constant(0), p.mantissa), p.exponent)
}

// log splits x into 2^exponent * (1 + f), with 1 + f within a factor of sqrt(2) from 1.
func (w formulas[V, M]) log(x V) V {
	subnormal := w.compare(x, less, 0x1p-126)
	normal := w.multiply(x, w.choose(subnormal, w.constant(0x1p23), w.constant(1)))
	whole := w.shiftRight(w.subtractIntegers(normal, w.constant(math.Sqrt2/2)), 23)
	f := w.subtract(w.subtractIntegers(normal, w.shiftLeft(whole, 23)), w.constant(1))
	exponent := w.subtract(w.toFloat(whole), w.choose(subnormal, w.constant(23), w.constant(0)))
	tail := w.polynomial(f,
		fit(func(f float64) float64 { return (math.Log1p(f) - f) / (f * f) }, math.Sqrt2/2-1, math.Sqrt2-1, 8))
	y := w.multiplyAdd(w.multiply(f, f), tail, w.multiplyAdd(exponent, w.constant(beyondFloat32(math.Ln2)), f))
	y = w.multiplyAdd(exponent, w.constant(math.Ln2), y)
	y = w.choose(w.compare(x, less, infinity), y, x)
	y = w.choose(w.compare(x, less, 0), w.constant(math.NaN()), y)
	return w.choose(w.compare(x, equal, 0), w.constant(-infinity), y)
}

// oddSeries approximates an odd function up to limit, as a + a * polynomial(a * a).
func (w formulas[V, M]) oddSeries(f func(float64) float64, a V, limit float64, degree int) V {
	excess := fit(func(s float64) float64 { return f(math.Sqrt(s))/math.Sqrt(s) - 1 }, 0, limit*limit, degree)
	return w.multiplyAdd(a, w.polynomial(w.multiply(a, a), excess), a)
}

func (w formulas[V, M]) tanh(x V) V {
	const small, saturated = 0.625, 10
	a := w.atMost(w.abs(x), saturated)
	p := w.expParts(w.add(a, a))
	far := w.subtract(w.constant(1), w.divide(w.constant(2), w.add(w.scale(p.mantissa, p.exponent), w.constant(1))))
	return w.xor(w.choose(w.compare(a, less, small), w.oddSeries(math.Tanh, a, small, 5), far), w.sign(x))
}

func (w formulas[V, M]) tanhGrad(y, grad V) V {
	return w.multiply(w.subtractProduct(w.constant(1), y, y), grad)
}

func (w formulas[V, M]) erf(x V) V {
	const small, saturated = 1, 4
	a := w.atMost(w.abs(x), saturated)
	logComplement := fit(func(d float64) float64 { return math.Log(math.Erfc(small + d)) }, 0, saturated-small, 8)
	p := w.expParts(w.polynomial(w.subtract(a, w.constant(small)), logComplement))
	far := w.subtract(w.constant(1), w.scale(p.mantissa, p.exponent))
	return w.xor(w.choose(w.compare(a, less, small), w.oddSeries(math.Erf, a, small, 6), far), w.sign(x))
}

func (w formulas[V, M]) sigmoid(x V) V {
	e := w.exp(w.or(x, w.bits(signBit)))
	return w.divide(w.choose(w.signSet(x), e, w.constant(1)), w.add(e, w.constant(1)))
}

// normalTail returns a, which is |x| up to where the tail vanishes, and the
// probability beyond a as bell * ratio, where bell is e^(-a*a/2).
func (w formulas[V, M]) normalTail(x V) (a V, bell power[V], ratio V) {
	const vanishes, pole = 16, 2.0
	a = w.atMost(w.abs(x), vanishes)
	// In terms of u = 1/2 - pole/(a + pole), the ratio times (a + pole) is nearly a straight line.
	t := w.divide(w.constant(1), w.add(a, w.constant(pole)))
	ratio = w.multiply(t,
		w.polynomial(w.subtractProduct(w.constant(0.5), w.constant(pole), t), fit(func(u float64) float64 {
			a := pole/(0.5-u) - pole
			return math.Erfc(a/math.Sqrt2) / 2 * math.Exp(a*a/2) * (a + pole)
		}, -0.5, 0.5-pole/(vanishes+pole), 10)))
	return a, w.expParts(w.exactProduct(a, w.multiply(a, w.constant(-0.5)))), ratio
}

// gated returns x * gate(x) from a * gate(-a), for a gate with gate(x) + gate(-x) = 1.
func (w formulas[V, M]) gated(x, leak V) V {
	return w.choose(w.signSet(x), w.negative(leak), w.subtract(x, leak))
}

// gatedSlope returns the slope of x * gate(x) from its slope at -a.
func (w formulas[V, M]) gatedSlope(x, mirrored V) V {
	return w.choose(w.signSet(x), mirrored, w.subtract(w.constant(1), mirrored))
}

func (w formulas[V, M]) gelu(x V) V {
	a, bell, ratio := w.normalTail(x)
	return w.gated(x, w.times(bell, w.multiply(a, ratio)))
}

func (w formulas[V, M]) geluSlope(x V) V {
	a, bell, ratio := w.normalTail(x)
	return w.gatedSlope(x, w.times(bell, w.subtractProduct(ratio, a, w.constant(1/(math.Sqrt2*math.SqrtPi)))))
}

// The gate of the tanh approximation is sigmoid(gateLinear*x + gateCubic*x*x*x).
const (
	gateLinear = 2 * math.Sqrt2 / math.SqrtPi
	gateCubic  = gateLinear * 0.044715
)

// tanhGate returns a, which is |x| up to where the gate closes, and two forms of the e for
// which the gate at -a is e / (1 + e). An error in the cubic is magnified
// a hundredfold in e, so it is computed to twice the precision.
func (w formulas[V, M]) tanhGate(x V) (a V, e power[V], rounded V) {
	const closed = 12
	a = w.atMost(w.abs(x), closed)
	square, squareLow := w.exactProduct(a, a)
	// With few bits in this, its difference from q is exact.
	coarse := math.Round(gateLinear*0x1p16) / 0x1p16
	linear, cubic := w.constant(-coarse), w.constant(-gateCubic)
	q := w.multiplyAdd(cubic, square, linear)
	qLow := w.multiplyAdd(cubic, squareLow, w.multiplyAdd(cubic, square, w.subtract(linear, q)))
	qLow = w.add(qLow, w.polynomial(square, []float64{coarse - gateLinear, -beyondFloat32(gateCubic)}))
	high, low := w.exactProduct(a, q)
	e = w.expParts(high, w.multiplyAdd(a, qLow, low))
	return a, e, w.scale(e.mantissa, e.exponent)
}

func (w formulas[V, M]) geluTanh(x V) V {
	a, e, rounded := w.tanhGate(x)
	return w.gatedBy(x, a, e, rounded)
}

// gatedBy is gated for a gate that is e / (1 + e) at -a.
func (w formulas[V, M]) gatedBy(x, a V, e power[V], rounded V) V {
	return w.gated(x, w.times(e, w.divide(a, w.add(rounded, w.constant(1)))))
}

// slopeBy is the slope of gatedBy, where lead is 1 less a times the rate at which log(e) falls.
func (w formulas[V, M]) slopeBy(x, lead V, e power[V], rounded V) V {
	return w.gatedSlope(x, w.times(e, w.divide(w.add(lead, rounded), w.polynomial(rounded, []float64{1, 2, 1}))))
}

func (w formulas[V, M]) geluTanhSlope(x V) V {
	a, e, rounded := w.tanhGate(x)
	steepness := w.polynomial(w.multiply(a, a), []float64{gateLinear, 3 * gateCubic})
	return w.slopeBy(x, w.subtractProduct(w.constant(1), a, steepness), e, rounded)
}

// logisticGate is tanhGate for the logistic function.
func (w formulas[V, M]) logisticGate(x V) (a V, e power[V], rounded V) {
	const closed = 120
	a = w.atMost(w.abs(x), closed)
	e = w.expParts(w.negative(a))
	return a, e, w.scale(e.mantissa, e.exponent)
}

func (w formulas[V, M]) silu(x V) V {
	a, e, rounded := w.logisticGate(x)
	return w.gatedBy(x, a, e, rounded)
}

func (w formulas[V, M]) siluSlope(x V) V {
	a, e, rounded := w.logisticGate(x)
	return w.slopeBy(x, w.subtract(w.constant(1), a), e, rounded)
}

// wave returns the sine of |x| plus some quarter turns, with its sign flipped by
// flip. An x too large to reduce accurately is returned as it is, for Go to finish.
func (w formulas[V, M]) wave(x, flip V, quarters float64) V {
	const largest, reach = 0x1p17, 0.8
	// A quarter turn as three float32 values.
	const first, second = 0x1.921fb6p0, -0x1.777a5cp-25
	r, shift := w.abs(x), w.constant(roundingShift+quarters)
	huge := w.compare(r, greater, largest)
	quadrant := w.multiplyAdd(r, w.constant(2/math.Pi), shift)
	n := w.subtract(quadrant, shift)
	for _, part := range []float64{first, second, math.Pi/2 - first - second} {
		r = w.subtractProduct(r, n, w.constant(part))
	}
	cosineTail := fit(func(s float64) float64 { return (math.Cos(math.Sqrt(s)) - 1) / s }, 0, reach*reach, 3)
	cosine := w.polynomial(w.multiply(r, r), append([]float64{1}, cosineTail...))
	y := w.choose(w.signSet(w.shiftLeft(quadrant, 31)), cosine, w.oddSeries(math.Sin, r, reach, 4))
	return w.choose(huge, x, w.xor(y, w.sign(w.xor(flip, w.shiftLeft(quadrant, 30)))))
}

func (w formulas[V, M]) sin(x V) V { return w.wave(x, x, 0) }
func (w formulas[V, M]) cos(x V) V { return w.wave(x, w.constant(0), 1) }

// fit returns the polynomial that equals f at the Chebyshev points of an
// interval, whose largest error is close to the least possible.
func fit(f func(float64) float64, from, to float64, degree int) []float64 {
	points, c := make([]float64, degree+1), make([]float64, degree+1)
	for i := range points {
		points[i] = (from+to)/2 + (to-from)/2*math.Cos(math.Pi*(float64(i)+0.5)/float64(degree+1))
		c[i] = f(points[i])
	}
	// Newton's divided differences, which are then multiplied out.
	for order := 1; order <= degree; order++ {
		for i := degree; i >= order; i-- {
			c[i] = (c[i] - c[i-1]) / (points[i] - points[i-order])
		}
	}
	for order := degree - 1; order >= 0; order-- {
		for i := order; i < degree; i++ {
			c[i] -= points[order] * c[i+1]
		}
	}
	return c
}
