package ops

import (
	"math"

	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/prim"
	"github.com/meshcast/meshcast/tensor"
)

func bitAnd[T uint8 | uint64](out, a, b []T) {
	for i, x := range a {
		out[i] = x & b[i]
	}
}

func bitOr[T uint8 | uint64](out, a, b []T) {
	for i, x := range a {
		out[i] = x | b[i]
	}
}

func bitXor[T uint8 | uint64](out, a, b []T) {
	for i, x := range a {
		out[i] = x ^ b[i]
	}
}

var notLoop = kernel.Unary(func(out, a []bool) {
	for i, x := range a {
		out[i] = !x
	}
})

// connective registers the bitwise and the logical form of an operator.
func connective(name, symbol string, operator prim.Op, words func(out, a, b []uint64), bools func(out, a, b []uint8)) {
	binary(elementwise{
		name: "bitwise_" + name, doc: "Returns x1 " + symbol + " x2, for integers or bools.",
		loops: loops{signed: kernel.Binary(words), unsigned: kernel.Binary(words), bools: kernel.Binary(bools)},
		form:  primitive(operator),
	})
	logical(name, "x1 "+name+" x2", operator, kernel.Binary(bools),
		params{param("x1", bridge.KindOperand), param("x2", bridge.KindOperand)},
		samples{{flags(5, 2), flags(2)}, {indices(2, 7), true}})
}

func logical(name, what string, operator prim.Op, loop kernel.Loop, operands params, examples samples) {
	register(&record{
		Name: "logical_" + name, Go: goName("logical_" + name), Python: inMain,
		Doc: "Returns " + what + ". A number counts as true unless it is zero.", Params: operands, Samples: examples,
		Define: func(d *def) {
			d.ComputeIn(tensor.Bool, sequence(d.Operands())...)
			defineMap(d, tensor.Bool, &tensor.Elementwise{
				Loop: loop, In: [3]tensor.DType{tensor.Bool, tensor.Bool}, Out: tensor.Bool, Form: primitive(operator),
			})
			d.Constant()
		},
	})
}

// A negative count becomes a huge one, which shifts every bit out.
func shiftLeft[T int64 | uint64](x, count T) T  { return x << uint64(count) }
func shiftRight[T int64 | uint64](x, count T) T { return x >> uint64(count) }

// numberClass says what a test of one number gives for each kind of value.
type numberClass struct{ finite, infinite, nan bool }

func classify[T kernel.Number](class numberClass) kernel.Loop {
	return kernel.Unary(func(out []bool, a []T) {
		for i, x := range a {
			// Only a finite number less itself is zero, and only NaN is unordered.
			switch same := x; {
			case x-same == 0:
				out[i] = class.finite
			case x == same:
				out[i] = class.infinite
			default:
				out[i] = class.nan
			}
		}
	})
}

func classification(name, goName, what string, c numberClass) {
	unary(elementwise{
		name: name, goName: goName, doc: "Returns whether x is " + what + ".", predicate: true, form: ofOne(c.form),
		loops: loops{
			classify[float32](c), classify[float64](c), classify[int64](c), classify[uint64](c), classify[uint8](c),
		},
	})
}

func signBit[T kernel.Number](x T) bool { return math.Signbit(float64(x)) }

func init() {
	connective("and", "&", prim.And, bitAnd[uint64], bitAnd[uint8])
	connective("or", "|", prim.Or, bitOr[uint64], bitOr[uint8])
	connective("xor", "^", prim.Xor, bitXor[uint64], bitXor[uint8])
	logical("not", "not x", prim.Not, notLoop, params{xParam}, samples{{flags(5, 2)}})
	unary(elementwise{
		name: "bitwise_invert", doc: "Returns ~x, for integers or bools.", form: primitive(prim.Not),
		loops: loops{bools: notLoop}.withIntegers(func(x int64) int64 { return ^x },
			func(x uint64) uint64 { return ^x }),
	})
	const shiftedOut = " A count that is negative, or the dtype's width or more, shifts every bit out."
	binary(elementwise{
		name: "bitwise_left_shift", doc: "Returns x1 << x2." + shiftedOut,
		loops: loops{}.withIntegerPairs(shiftLeft[int64], shiftLeft[uint64]),
		form:  primitive(prim.ShiftLeft),
	})
	binary(elementwise{
		name: "bitwise_right_shift", doc: "Returns x1 >> x2, keeping the sign." + shiftedOut,
		loops: loops{}.withIntegerPairs(shiftRight[int64], shiftRight[uint64]), form: primitive(prim.ShiftRight),
	})
	classification("isnan", "IsNaN", "NaN", numberClass{nan: true})
	classification("isinf", "IsInf", "infinite", numberClass{infinite: true})
	classification("isfinite", "IsFinite", "neither infinite nor NaN", numberClass{finite: true})
	unary(elementwise{
		name: "signbit", goName: "SignBit",
		doc: "Returns whether x has its sign bit set, as -0.0 does.", predicate: true,
		form: ofOne(signBitForm),
		loops: loops{
			kernel.Each(signBit[float32]), kernel.Each(signBit[float64]),
			kernel.Each(signBit[int64]), kernel.Each(signBit[uint64]), kernel.Each(signBit[uint8]),
		},
	})
}
