// Package half converts the two 16-bit float formats, rounding to nearest even.
package half

import "math"

// Float16 holds the bits of an IEEE 754 binary16 value.
type Float16 uint16

// BFloat16 holds the upper half of a float32.
type BFloat16 uint16

// Float32 widens h exactly.
func (h Float16) Float32() float32 {
	sign, rest := uint32(h&0x8000)<<16, uint32(h&0x7fff)
	switch {
	case rest > 0x7c00:
		return math.Float32frombits(sign | 0x7fc00000 | rest<<13)
	case rest == 0x7c00:
		return math.Float32frombits(sign | 0x7f800000)
	case rest >= 0x0400:
		return math.Float32frombits(sign | (rest<<13 + (127-15)<<23))
	default:
		return math.Float32frombits(sign | math.Float32bits(float32(rest)*0x1p-24))
	}
}

// ToFloat16 rounds f.
func ToFloat16(f float32) Float16 {
	bits := math.Float32bits(f)
	sign, rest := Float16(bits>>16&0x8000), bits&0x7fffffff
	switch {
	case rest > 0x7f800000:
		return sign | 0x7e00 | Float16(rest>>13&0x3ff)
	case rest >= (127+16)<<23:
		return sign | 0x7c00
	case rest >= (127-14)<<23:
		rest -= (127 - 15) << 23
		return sign | Float16((rest+0xfff+rest>>13&1)>>13)
	default:
		// Near 0.5 a float32 steps by 2^-24, as subnormal halves do, so the addition rounds.
		return sign | Float16(math.Float32bits(math.Float32frombits(rest)+0.5)-math.Float32bits(0.5))
	}
}

// Float32 widens b exactly.
func (b BFloat16) Float32() float32 { return math.Float32frombits(uint32(b) << 16) }

// ToBFloat16 rounds f.
func ToBFloat16(f float32) BFloat16 {
	bits := math.Float32bits(f)
	if bits&0x7fffffff > 0x7f800000 {
		return BFloat16(bits>>16 | 0x40)
	}
	return BFloat16((bits + 0x7fff + bits>>16&1) >> 16)
}

// Narrow rounds f to the neighbouring float32 with an odd last bit, unless it
// is exact. Rounding that to 16 bits equals rounding f once.
func Narrow(f float64) float32 {
	nearest := float32(f)
	bits := math.Float32bits(nearest)
	if float64(nearest) == f || math.IsNaN(f) || bits&1 == 1 {
		return nearest
	}
	if math.Abs(float64(nearest)) > math.Abs(f) {
		return math.Float32frombits(bits - 1)
	}
	return math.Float32frombits(bits + 1)
}
