package kernel

import (
	"math"
	"slices"

	"github.com/meshcast/meshcast/internal/clib"
	"github.com/meshcast/meshcast/internal/half"
	"github.com/meshcast/meshcast/internal/job"
)

// Float32Set holds the float32 loops that have vector versions. An output may be
// one of the inputs, and no element's result depends on where in a slice it lies.
type Float32Set struct {
	// Name is "portable", or the instruction set that the loops need.
	Name string

	Add, Subtract, Multiply, Divide, Maximum, Minimum func(out, a, b []float32)

	Negative, Abs, Sqrt, Exp, Log, Tanh, Sigmoid, Erf, ReLU func(out, a []float32)
	GELU, GELUTanh, SiLU, Sin, Cos                          func(out, a []float32)

	// These set out to grad times the function's slope at a.
	ReLUGrad, GELUGrad, GELUTanhGrad, SiLUGrad func(out, a, grad []float32)
	// TanhGrad takes the result of Tanh in place of its argument.
	TanhGrad func(out, y, grad []float32)

	Sum, Max, Min func(a []float32) float32

	Fill func(out []float32, x float32)

	// The 16-bit floats are passed as their bits.
	FromFloat16, FromBFloat16 func(out []float32, a []uint16)
	ToFloat16, ToBFloat16     func(out []uint16, a []float32)

	Matrices *MatrixSet[float32]
	Rows     *RowSet[float32]

	Int8, Int4 *BlockSet
}

// Float32 is the set in use: the fastest that the processor has, up to the one that MESHCAST_KERNELS names.
// Sets round differently, so a job uses the fastest that all its processes have.
var Float32 = agree(availableSets(), clib.Setting("MESHCAST_KERNELS"), job.Offers)

// agree goes by names, since processors of two architectures have only the portable set in common.
func agree(sets []Float32Set, limit string, exchange func(names []string) [][]string) Float32Set {
	var names []string
	for _, set := range sets {
		names = append(names, set.Name)
	}
	names = names[:slices.Index(names, choose(sets, limit).Name)+1]
	for _, offer := range exchange(slices.Clone(names)) {
		names = slices.DeleteFunc(names, func(name string) bool { return !slices.Contains(offer, name) })
	}
	return choose(sets, names[len(names)-1])
}

func availableSets() []Float32Set { return append([]Float32Set{portableSet()}, vectorSets()...) }

func choose(sets []Float32Set, limit string) Float32Set {
	for _, set := range sets {
		if set.Name == limit {
			return set
		}
	}
	return sets[len(sets)-1]
}

func portableSet() Float32Set {
	matrices := portableMatrices[float32]()
	matrices.Float16, matrices.BFloat16 = &Widening[float32]{one: fromFloat16}, &Widening[float32]{one: fromBFloat16}
	return Float32Set{
		Name: "portable",
		Add:  Add[float32], Subtract: Subtract[float32], Multiply: Multiply[float32], Divide: Divide[float32],
		Maximum: Maximum[float32], Minimum: Minimum[float32],
		Negative: ViaFloat64(func(x float64) float64 { return -x }),
		ReLU:     ViaFloat64(func(x float64) float64 { return max(x, 0) }),
		Abs:      ViaFloat64(math.Abs), Sqrt: ViaFloat64(math.Sqrt),
		Exp: ViaFloat64(math.Exp), Log: ViaFloat64(math.Log),
		Tanh: ViaFloat64(math.Tanh), Sigmoid: ViaFloat64(Sigmoid), Erf: ViaFloat64(math.Erf),
		GELU: ViaFloat64(GELU), GELUGrad: Chain[float32](GELUSlope),
		GELUTanh: ViaFloat64(GELUTanh), GELUTanhGrad: Chain[float32](GELUTanhSlope),
		SiLU: ViaFloat64(SiLU), SiLUGrad: Chain[float32](SiLUSlope),
		ReLUGrad: ReLUGrad[float32], TanhGrad: Chain[float32](TanhSlope),
		Sin: ViaFloat64(math.Sin), Cos: ViaFloat64(math.Cos),
		FromFloat16:  each(fromFloat16),
		FromBFloat16: each(fromBFloat16),
		ToFloat16:    each(func(x float32) uint16 { return uint16(half.ToFloat16(x)) }),
		ToBFloat16:   each(func(x float32) uint16 { return uint16(half.ToBFloat16(x)) }),
		Sum:          Sum[float32], Max: Max[float32], Min: Min[float32], Fill: Fill[float32],
		Matrices: matrices, Rows: portableRows[float32](),
		Int8: portableBlocks(Int8), Int4: portableBlocks(Int4),
	}
}

func fromFloat16(bits uint16) float32 { return half.Float16(bits).Float32() }

func fromBFloat16(bits uint16) float32 { return half.BFloat16(bits).Float32() }

// ViaFloat64 makes a float32 loop that computes each element in float64.
func ViaFloat64(f func(float64) float64) func(out, a []float32) {
	return func(out, a []float32) {
		for i, x := range a {
			out[i] = float32(f(float64(x)))
		}
	}
}

// withHugeAngles finishes the angles that loop passes through unchanged.
func withHugeAngles(set Float32Set, loop func(out, a []float32), exact func(float64) float64) func(out, a []float32) {
	return func(out, a []float32) {
		out = out[:len(a)]
		loop(out, a)
		if set.Max(out) < 2 && set.Min(out) > -2 {
			return
		}
		for i, x := range out {
			if x > 2 || x < -2 {
				out[i] = float32(exact(float64(x)))
			}
		}
	}
}
