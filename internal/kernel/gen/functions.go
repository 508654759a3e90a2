package main

import (
	"math"

	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
)

// Adding this rounds a small float32 to an integer, which is then in the low bits.
const roundingShift = 0x1.8p23

func (w width) relu(x vector) vector { return w.choose(w.compare(x, atMost, 0), w.constant(0), x) }

func (w width) reluGrad(y, grad vector) vector {
	return w.choose(w.compare(y, atMost, 0), w.constant(0), grad)
}

// power is mantissa * 2^exponent, which may be beyond the range of float32.
type power struct{ mantissa, exponent vector }

// expParts returns e^(high + low), for |high| < 170. low is tiny, or nil.
func (w width) expParts(high, low vector) power {
	n := w.subtract(w.multiplyAdd(high, w.constant(math.Log2E), w.constant(roundingShift)), w.constant(roundingShift))
	r := w.subtractProduct(w.subtractProduct(high, n, w.constant(math.Ln2)), n, w.constant(beyondFloat32(math.Ln2)))
	if low != nil {
		r = w.add(r, low)
	}
	tail := fit(func(r float64) float64 { return (math.Expm1(r) - r) / (r * r) }, -0.347, 0.348, 4)
	return power{w.polynomial(r, append([]float64{1, 1}, tail...)), n}
}

// scale returns x * 2^exponent, rounded once.
func (w width) scale(x, exponent vector) vector {
	if w.wide() {
		return w.emit(VSCALEFPS, exponent, x)
	}
	whole := w.vector()
	VCVTPS2DQ(exponent, whole)
	half := w.emit(VPSRAD, U8(1), whole)
	for _, part := range []vector{half, w.emit(VPSUBD, half, whole)} {
		x = w.multiply(x, w.emit(VPSLLD, U8(23), w.emit(VPADDD, w.bits(127), part)))
	}
	return x
}

func (w width) times(p power, factor vector) vector {
	return w.scale(w.multiply(p.mantissa, factor), p.exponent)
}

func (w width) exp(x vector) vector {
	const vanishes, overflows = -104, 89
	p := w.expParts(w.atMost(w.atLeast(x, vanishes), overflows), nil)
	// Underflow is slow on Intel processors, and masked softmax would meet it all the time.
	return w.scale(w.choose(w.compare(x, less, vanishes), w.constant(0), p.mantissa), p.exponent)
}

// log splits x into 2^exponent * (1 + f), with 1 + f within a factor of sqrt(2) from 1.
func (w width) log(x vector) vector {
	subnormal := w.compare(x, less, 0x1p-126)
	normal := w.multiply(x, w.choose(subnormal, w.constant(0x1p23), w.constant(1)))
	whole := w.emit(VPSRAD, U8(23), w.emit(VPSUBD, w.constant(math.Sqrt2/2), normal))
	f := w.subtract(w.emit(VPSUBD, w.emit(VPSLLD, U8(23), whole), normal), w.constant(1))
	exponent := w.subtract(w.emit(VCVTDQ2PS, whole), w.choose(subnormal, w.constant(23), w.constant(0)))
	tail := w.polynomial(f, fit(func(f float64) float64 { return (math.Log1p(f) - f) / (f * f) }, math.Sqrt2/2-1, math.Sqrt2-1, 8))
	y := w.multiplyAdd(w.multiply(f, f), tail, w.multiplyAdd(exponent, w.constant(beyondFloat32(math.Ln2)), f))
	y = w.multiplyAdd(exponent, w.constant(math.Ln2), y)
	y = w.choose(w.compare(x, less, infinity), y, x)
	y = w.choose(w.compare(x, less, 0), w.constant(math.NaN()), y)
	return w.choose(w.compare(x, equal, 0), w.constant(-infinity), y)
}

// oddSeries approximates an odd function up to limit, as a + a * polynomial(a * a).
func (w width) oddSeries(f func(float64) float64, a vector, limit float64, degree int) vector {
	excess := fit(func(s float64) float64 { return f(math.Sqrt(s))/math.Sqrt(s) - 1 }, 0, limit*limit, degree)
	return w.multiplyAdd(a, w.polynomial(w.multiply(a, a), excess), a)
}

func (w width) tanh(x vector) vector {
	const small, saturated = 0.625, 10
	a := w.atMost(w.abs(x), saturated)
	p := w.expParts(w.add(a, a), nil)
	far := w.subtract(w.constant(1), w.divide(w.constant(2), w.add(w.scale(p.mantissa, p.exponent), w.constant(1))))
	return w.xor(w.choose(w.compare(a, less, small), w.oddSeries(math.Tanh, a, small, 5), far), w.sign(x))
}

func (w width) tanhGrad(y, grad vector) vector {
	return w.multiply(w.subtractProduct(w.constant(1), y, y), grad)
}

func (w width) erf(x vector) vector {
	const small, saturated = 1, 4
	a := w.atMost(w.abs(x), saturated)
	logComplement := fit(func(d float64) float64 { return math.Log(math.Erfc(small + d)) }, 0, saturated-small, 8)
	p := w.expParts(w.polynomial(w.subtract(a, w.constant(small)), logComplement), nil)
	far := w.subtract(w.constant(1), w.scale(p.mantissa, p.exponent))
	return w.xor(w.choose(w.compare(a, less, small), w.oddSeries(math.Erf, a, small, 6), far), w.sign(x))
}

func (w width) sigmoid(x vector) vector {
	e := w.exp(w.emit(VORPS, w.bits(signBit), x))
	return w.divide(w.choose(w.signSet(x), e, w.constant(1)), w.add(e, w.constant(1)))
}

// normalTail returns a, which is |x| up to where the tail vanishes, and the
// probability beyond a as bell * ratio, where bell is e^(-a*a/2).
func (w width) normalTail(x vector) (a vector, bell power, ratio vector) {
	const vanishes, pole = 16, 2.0
	a = w.atMost(w.abs(x), vanishes)
	// In terms of u = 1/2 - pole/(a + pole), the ratio times (a + pole) is nearly a straight line.
	t := w.divide(w.constant(1), w.add(a, w.constant(pole)))
	ratio = w.multiply(t, w.polynomial(w.subtractProduct(w.constant(0.5), w.constant(pole), t), fit(func(u float64) float64 {
		a := pole/(0.5-u) - pole
		return math.Erfc(a/math.Sqrt2) / 2 * math.Exp(a*a/2) * (a + pole)
	}, -0.5, 0.5-pole/(vanishes+pole), 10)))
	return a, w.expParts(w.exactProduct(a, w.multiply(a, w.constant(-0.5)))), ratio
}

// gated returns x * gate(x) from a * gate(-a), for a gate with gate(x) + gate(-x) = 1.
func (w width) gated(x, leak vector) vector {
	return w.choose(w.signSet(x), w.negative(leak), w.subtract(x, leak))
}

// gatedSlope returns the slope of x * gate(x) from its slope at -a.
func (w width) gatedSlope(x, mirrored vector) vector {
	return w.choose(w.signSet(x), mirrored, w.subtract(w.constant(1), mirrored))
}

func (w width) gelu(x vector) vector {
	a, bell, ratio := w.normalTail(x)
	return w.gated(x, w.times(bell, w.multiply(a, ratio)))
}

func (w width) geluSlope(x vector) vector {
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
func (w width) tanhGate(x vector) (a vector, e power, rounded vector) {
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

func (w width) geluTanh(x vector) vector {
	a, e, rounded := w.tanhGate(x)
	return w.gatedBy(x, a, e, rounded)
}

// gatedBy is gated for a gate that is e / (1 + e) at -a.
func (w width) gatedBy(x, a vector, e power, rounded vector) vector {
	return w.gated(x, w.times(e, w.divide(a, w.add(rounded, w.constant(1)))))
}

// slopeBy is the slope of gatedBy, where lead is 1 less a times the rate at which log(e) falls.
func (w width) slopeBy(x, lead vector, e power, rounded vector) vector {
	return w.gatedSlope(x, w.times(e, w.divide(w.add(lead, rounded), w.polynomial(rounded, []float64{1, 2, 1}))))
}

func (w width) geluTanhSlope(x vector) vector {
	a, e, rounded := w.tanhGate(x)
	steepness := w.polynomial(w.multiply(a, a), []float64{gateLinear, 3 * gateCubic})
	return w.slopeBy(x, w.subtractProduct(w.constant(1), a, steepness), e, rounded)
}

// logisticGate is tanhGate for the logistic function.
func (w width) logisticGate(x vector) (a vector, e power, rounded vector) {
	const closed = 120
	a = w.atMost(w.abs(x), closed)
	e = w.expParts(w.negative(a), nil)
	return a, e, w.scale(e.mantissa, e.exponent)
}

func (w width) silu(x vector) vector {
	a, e, rounded := w.logisticGate(x)
	return w.gatedBy(x, a, e, rounded)
}

func (w width) siluSlope(x vector) vector {
	a, e, rounded := w.logisticGate(x)
	return w.slopeBy(x, w.subtract(w.constant(1), a), e, rounded)
}

// wave returns the sine of |x| plus some quarter turns, with its sign flipped by
// flip. An x too large to reduce accurately is returned as it is, for Go to finish.
func (w width) wave(x, flip vector, quarters float64) vector {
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
	y := w.choose(w.signSet(w.emit(VPSLLD, U8(31), quadrant)), cosine, w.oddSeries(math.Sin, r, reach, 4))
	return w.choose(huge, x, w.xor(y, w.sign(w.xor(flip, w.emit(VPSLLD, U8(30), quadrant)))))
}

func (w width) sin(x vector) vector { return w.wave(x, x, 0) }
func (w width) cos(x vector) vector { return w.wave(x, w.constant(0), 1) }
