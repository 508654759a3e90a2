package tensor

import "github.com/meshcast/meshcast/internal/half"

// DType is the type of a tensor's elements. Its values are those of the C ABI.
type DType uint8

// The element types.
const (
	Bool DType = iota + 1
	Int8
	Int16
	Int32
	Int64
	Uint8
	Uint16
	Uint32
	Uint64
	Float16
	BFloat16
	Float32
	Float64
	dtypeCount
)

var dtypeInfo = [dtypeCount]struct {
	name string
	size int
}{
	Bool: {"bool", 1},
	Int8: {"int8", 1}, Int16: {"int16", 2}, Int32: {"int32", 4}, Int64: {"int64", 8},
	Uint8: {"uint8", 1}, Uint16: {"uint16", 2}, Uint32: {"uint32", 4}, Uint64: {"uint64", 8},
	Float16: {"float16", 2}, BFloat16: {"bfloat16", 2}, Float32: {"float32", 4}, Float64: {"float64", 8},
}

// DTypes lists every element type.
func DTypes() []DType {
	all := make([]DType, 0, dtypeCount)
	for t := Bool; t < dtypeCount; t++ {
		all = append(all, t)
	}
	return all
}

// Valid reports whether t is one of the element types.
func (t DType) Valid() bool { return t >= Bool && t < dtypeCount }

func (t DType) String() string {
	if !t.Valid() {
		return "invalid dtype"
	}
	return dtypeInfo[t].name
}

// Size returns the bytes in one element.
func (t DType) Size() int { return dtypeInfo[t].size }

// IsFloat reports whether t is a floating-point type.
func (t DType) IsFloat() bool { return t >= Float16 && t <= Float64 }

// IsHalf reports whether t is a 16-bit floating-point type.
func (t DType) IsHalf() bool { return t == Float16 || t == BFloat16 }

// IsInteger reports whether t is a signed or unsigned integer type.
func (t DType) IsInteger() bool { return t >= Int8 && t <= Uint64 }

// IsUnsigned reports whether t is an unsigned integer type.
func (t DType) IsUnsigned() bool { return t >= Uint8 && t <= Uint64 }

// Compute returns the type in which kernels work on t: float32 for the 16-bit floats.
func (t DType) Compute() DType {
	if t.IsHalf() {
		return Float32
	}
	return t
}

// Promote returns the type of a result that combines a and b. It follows the
// array API standard, and across kinds the float, then the integer, wins.
// Nothing holds both uint64 and a signed integer, so ok is false for those.
func Promote(a, b DType) (result DType, ok bool) {
	low, high := min(a, b), max(a, b)
	switch {
	case low == Float16 && high == BFloat16:
		return Float32, true
	case high.IsUnsigned() && low.IsInteger() && !low.IsUnsigned():
		if high == Uint64 {
			return 0, false
		}
		return max(low, Int16+(high-Uint8)), true
	default:
		return high, true
	}
}

// Element is a Go type that tensors can be made from and read as.
type Element interface {
	bool | int | int8 | int16 | int32 | int64 | uint8 | uint16 | uint32 | uint64 | float32 | float64
}

// DTypeOf returns the element type that matches T.
func DTypeOf[T Element]() DType {
	var zero T
	switch any(zero).(type) {
	case bool:
		return Bool
	case int8:
		return Int8
	case int16:
		return Int16
	case int32:
		return Int32
	case int, int64:
		return Int64
	case uint8:
		return Uint8
	case uint16:
		return Uint16
	case uint32:
		return Uint32
	case uint64:
		return Uint64
	case float32:
		return Float32
	default:
		return Float64
	}
}

type (
	float16  = half.Float16
	bfloat16 = half.BFloat16
)
