package tensor

import (
	"math"
	"strconv"
	"unsafe"
)

// Scalar is one bool, int64, uint64 or float64, held exactly. The zero Scalar is no value.
type Scalar struct {
	bits  uint64
	dtype DType
}

// BoolScalar wraps v.
func BoolScalar(v bool) Scalar {
	if v {
		return Scalar{1, Bool}
	}
	return Scalar{0, Bool}
}

// IntScalar wraps v.
func IntScalar(v int64) Scalar { return Scalar{uint64(v), Int64} }

// UintScalar wraps v, as an int64 if it fits in one.
func UintScalar(v uint64) Scalar {
	if v <= math.MaxInt64 {
		return Scalar{v, Int64}
	}
	return Scalar{v, Uint64}
}

// FloatScalar wraps v.
func FloatScalar(v float64) Scalar { return Scalar{math.Float64bits(v), Float64} }

// DType returns Bool, Int64, Uint64 or Float64.
func (v Scalar) DType() DType { return v.dtype }

// DefaultDType returns the dtype of a tensor made from v alone: floats give float32.
func (v Scalar) DefaultDType() DType {
	if v.dtype == Float64 {
		return Float32
	}
	return v.dtype
}

// Bits returns the value's 64 bits.
func (v Scalar) Bits() uint64 { return v.bits }

// Float returns the nearest float64.
func (v Scalar) Float() float64 {
	switch v.dtype {
	case Float64:
		return math.Float64frombits(v.bits)
	case Uint64:
		return float64(v.bits)
	default:
		return float64(int64(v.bits))
	}
}

// Int returns the value, which must be a bool or an integer.
func (v Scalar) Int() int { return int(v.bits) }

// Fits reports whether v, if it is an integer, is in the range of dtype.
func (v Scalar) Fits(dtype DType) bool {
	if !v.dtype.IsInteger() || !dtype.IsInteger() {
		return true
	}
	if v.dtype == Uint64 {
		return dtype == Uint64
	}
	n, spare := int64(v.bits), 64-8*dtype.Size()
	if dtype.IsUnsigned() {
		return n >= 0 && v.bits<<spare>>spare == v.bits
	}
	return n<<spare>>spare == n
}

func (v Scalar) String() string {
	switch v.dtype {
	case Bool:
		return strconv.FormatBool(v.bits != 0)
	case Float64:
		return strconv.FormatFloat(v.Float(), 'g', -1, 64)
	case Uint64:
		return strconv.FormatUint(v.bits, 10)
	default:
		return strconv.Itoa(v.Int())
	}
}

var scalarGeometries = func() (all [dtypeCount]*Geometry) {
	for _, dtype := range DTypes() {
		all[dtype] = NewGeometry(dtype, Shape{})
	}
	return all
}()

// Dense returns v as a 0-d tensor of the given dtype.
func (v Scalar) Dense(dtype DType) Dense {
	cell := &[2]uint64{0, v.bits}
	castLoops[dtype][v.dtype](1, unsafe.Pointer(&cell[0]), unsafe.Pointer(&cell[1]), nil, nil)
	return Dense{Geometry: scalarGeometries[dtype], base: unsafe.Pointer(cell)}
}

// Item returns the first element of d, which must have one.
func (d Dense) Item() Scalar {
	v := &Scalar{dtype: Int64}
	switch {
	case d.dtype.IsFloat():
		v.dtype = Float64
	case d.dtype == Bool:
		v.dtype = Bool
	}
	castLoops[v.dtype][d.dtype](1, unsafe.Pointer(&v.bits), d.Pointer(), nil, nil)
	if d.dtype == Uint64 {
		return UintScalar(v.bits)
	}
	return *v
}
