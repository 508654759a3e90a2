package half

import (
	"math"
	"testing"

	"github.com/stretchr/testify/require"
)

var formats = []struct {
	fractionBits, bias int
	widen              func(int) float32
	round              func(float32) int
}{
	{10, 15, func(bits int) float32 { return Float16(bits).Float32() }, func(f float32) int { return int(ToFloat16(f)) }},
	{7, 127, func(bits int) float32 { return BFloat16(bits).Float32() }, func(f float32) int { return int(ToBFloat16(f)) }},
}

func TestEveryFiniteValueAndEveryTie(t *testing.T) {
	for _, f := range formats {
		value := func(bits int) float64 {
			exponent, fraction := bits>>f.fractionBits, bits%(1<<f.fractionBits)
			return math.Ldexp(float64(min(exponent, 1)<<f.fractionBits+fraction), max(exponent, 1)-f.bias-f.fractionBits)
		}
		for bits := range (2*f.bias + 1) << f.fractionBits {
			for signBit, sign := range map[int]float64{0: 1, 0x8000: -1} {
				exact, tie, own := sign*value(bits), sign*(value(bits)+value(bits+1))/2, signBit|bits
				require.Equal(t, math.Float32bits(float32(exact)), math.Float32bits(f.widen(own)))
				var got [4]int
				for i, x := range []float64{exact, math.Nextafter(tie, 0), tie, math.Nextafter(tie, 2*tie)} {
					got[i] = f.round(Narrow(x))
				}
				require.Equal(t, [4]int{own, own, own + own%2, own + 1}, got)
			}
		}
	}
}

func TestValuesOutOfRange(t *testing.T) {
	for _, f := range formats {
		for x, want := range map[float64]float64{math.Inf(1): math.Inf(1), -1e300: math.Inf(-1), 1e-300: 0} {
			require.Equal(t, want, float64(f.widen(f.round(Narrow(x)))))
		}
		for _, bits := range []uint32{0x7f800001, 0x7fc00000, 0xffffffff} {
			require.True(t, math.IsNaN(float64(f.widen(f.round(math.Float32frombits(bits))))))
		}
	}
}
