package tensor

import (
	"unsafe"

	"github.com/meshcast/meshcast/internal/half"
	"github.com/meshcast/meshcast/internal/kernel"
)

// castLoops is indexed by the new dtype, then the old.
var castLoops = [dtypeCount][dtypeCount]kernel.Loop{
	Bool: castsToBool(),
	Int8: castsTo[int8](), Int16: castsTo[int16](), Int32: castsTo[int32](), Int64: castsTo[int64](),
	Uint8: castsTo[uint8](), Uint16: castsTo[uint16](), Uint32: castsTo[uint32](), Uint64: castsTo[uint64](),
	Float16: castsToHalf(Float16, kernel.Float32.ToFloat16), BFloat16: castsToHalf(BFloat16, kernel.Float32.ToBFloat16),
	Float32: castsToFloat32(), Float64: castsTo[float64](),
}

func convert[R, T kernel.Number](out []R, a []T) {
	for i, x := range a {
		out[i] = R(x)
	}
}

// fromFloat returns the conversion of one float. What Go makes of one that an integer type cannot
// hold depends on the processor, so here it stops at the end of the range, and NaN gives 0.
func fromFloat[R kernel.Number, T float32 | float64]() func(out []R, a []T) {
	var least, greatest R
	if R(1)/2 != 0 {
		return convert[R, T]
	}
	for greatest*2+1 > greatest {
		greatest = greatest*2 + 1
	}
	least = greatest + 1
	return func(out []R, a []T) {
		for i, x := range a {
			switch {
			case x > T(least) && x < T(greatest):
				out[i] = R(x)
			case x > 0:
				out[i] = greatest
			case x < 0:
				out[i] = least
			default:
				out[i] = 0
			}
		}
	}
}

func fromHalf[R kernel.Number, H interface{ Float32() float32 }]() kernel.Loop {
	narrow := fromFloat[R, float32]()
	return kernel.Unary(func(out []R, a []H) {
		wide := make([]float32, len(a))
		for i, x := range a {
			wide[i] = x.Float32()
		}
		narrow(out, wide)
	})
}

func castsTo[R kernel.Number]() [dtypeCount]kernel.Loop {
	return [dtypeCount]kernel.Loop{
		Bool: kernel.Unary(func(out []R, a []uint8) {
			for i, x := range a {
				out[i] = R(min(x, 1))
			}
		}),
		Int8: kernel.Unary(convert[R, int8]), Int16: kernel.Unary(convert[R, int16]),
		Int32: kernel.Unary(convert[R, int32]), Int64: kernel.Unary(convert[R, int64]),
		Uint8: kernel.Unary(convert[R, uint8]), Uint16: kernel.Unary(convert[R, uint16]),
		Uint32: kernel.Unary(convert[R, uint32]), Uint64: kernel.Unary(convert[R, uint64]),
		Float16: fromHalf[R, float16](), BFloat16: fromHalf[R, bfloat16](),
		Float32: kernel.Unary(fromFloat[R, float32]()), Float64: kernel.Unary(fromFloat[R, float64]()),
	}
}

func castsToFloat32() [dtypeCount]kernel.Loop {
	loops := castsTo[float32]()
	loops[Float16] = kernel.Unary(kernel.Float32.FromFloat16)
	loops[BFloat16] = kernel.Unary(kernel.Float32.FromBFloat16)
	return loops
}

func nonZero[T kernel.Number](out []bool, a []T) {
	for i, x := range a {
		out[i] = x != 0
	}
}

func castsToBool() [dtypeCount]kernel.Loop {
	halfNonZero := kernel.Each(func(bits uint16) bool { return bits<<1 != 0 })
	return [dtypeCount]kernel.Loop{
		Bool: kernel.Unary(nonZero[uint8]),
		Int8: kernel.Unary(nonZero[int8]), Int16: kernel.Unary(nonZero[int16]),
		Int32: kernel.Unary(nonZero[int32]), Int64: kernel.Unary(nonZero[int64]),
		Uint8: kernel.Unary(nonZero[uint8]), Uint16: kernel.Unary(nonZero[uint16]),
		Uint32: kernel.Unary(nonZero[uint32]), Uint64: kernel.Unary(nonZero[uint64]),
		Float16: halfNonZero, BFloat16: halfNonZero,
		Float32: kernel.Unary(nonZero[float32]), Float64: kernel.Unary(nonZero[float64]),
	}
}

func castsToHalf(own DType, round func(out []uint16, a []float32)) [dtypeCount]kernel.Loop {
	loops := castsTo[float64]()
	for from, widen := range loops {
		loops[from] = func(n int, out, a, _, _ unsafe.Pointer) {
			wide, narrow := make([]float64, n), make([]float32, n)
			widen(n, unsafe.Pointer(unsafe.SliceData(wide)), a, nil, nil)
			for i, x := range wide {
				narrow[i] = half.Narrow(x)
			}
			round(kernel.Slice[uint16](out, n), narrow)
		}
	}
	loops[Float32] = kernel.Unary(round)
	loops[own] = copyLoop[uint16]()
	return loops
}

// Cast returns d with the given dtype, or d itself if it has it.
func (s *Stream) Cast(d Dense, dtype DType) Dense {
	if d.dtype == dtype {
		return d
	}
	return s.Convert(NewGeometry(dtype, d.shape), d)
}
