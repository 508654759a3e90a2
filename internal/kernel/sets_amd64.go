package kernel

import (
	"math"
	"unsafe"

	"golang.org/x/sys/cpu"
)

// vectorSets lists the sets that this processor can run, slowest first.
func vectorSets() []Float32Set {
	switch x86 := &cpu.X86; {
	case !x86.HasAVX || !x86.HasAVX2 || !x86.HasFMA || !x86.HasF16C:
		return nil
	case !x86.HasAVX512F || !x86.HasAVX512DQ || !x86.HasAVX512BW || !x86.HasAVX512VL:
		return []Float32Set{avx2Set()}
	case !x86.HasAVX512VNNI:
		return []Float32Set{avx2Set(), avx512Set()}
	default:
		return []Float32Set{avx2Set(), avx512Set(), vnniSet()}
	}
}

func avx2Set() Float32Set {
	return withVectorExtras(Float32Set{
		Name: "avx2",
		Add:  addAVX2, Subtract: subtractAVX2, Multiply: multiplyAVX2, Divide: divideAVX2,
		Maximum: maximumAVX2, Minimum: minimumAVX2,
		Negative: negativeAVX2, Abs: absAVX2, Sqrt: sqrtAVX2, Exp: expAVX2, Log: logAVX2,
		Tanh: tanhAVX2, Sigmoid: sigmoidAVX2, Erf: erfAVX2, ReLU: reluAVX2,
		GELU: geluAVX2, GELUGrad: geluGradAVX2, GELUTanh: geluTanhAVX2, GELUTanhGrad: geluTanhGradAVX2,
		SiLU: siluAVX2, SiLUGrad: siluGradAVX2, ReLUGrad: reluGradAVX2, TanhGrad: tanhGradAVX2,
		Sin: sinAVX2, Cos: cosAVX2,
		Sum: sumAVX2, Max: maxAVX2, Min: minAVX2, Fill: fillAVX2,
		Matrices: &MatrixSet[float32]{
			lanes: 8, panel: 16, tile: tileAVX2, fetchingTile: fetchingTileAVX2, wholeTile: wholeTileAVX2,
			dots: dotsAVX2, copyRows: copyRowsAVX2, transpose: transposeAVX2,
			Float16:  &Widening[float32]{fromFloat16, dotsFloat16AVX2, copyRowsFloat16AVX2, transposeFloat16AVX2},
			BFloat16: &Widening[float32]{fromBFloat16, dotsBFloat16AVX2, copyRowsBFloat16AVX2, transposeBFloat16AVX2},
		},
		Rows: &RowSet[float32]{
			Sum: sumAVX2, Max: maxAVX2, Add: addAVX2, Affine: affineAVX2, AddScaled: addScaledAVX2, Dot: dotAVX2,
			Exp: scaledExpAVX2, SumExp: sumExpAVX2, Keep: keepAVX2, weigh: weighAVX2,
			normalize: normalizeAVX2, normTotals: normTotalsAVX2, normGrad: normGradAVX2,
			philox: philoxAVX2, drop: dropAVX2,
		},
	})
}

func avx512Set() Float32Set {
	return withVectorExtras(Float32Set{
		Name: "avx512",
		Add:  addAVX512, Subtract: subtractAVX512, Multiply: multiplyAVX512, Divide: divideAVX512,
		Maximum: maximumAVX512, Minimum: minimumAVX512,
		Negative: negativeAVX512, Abs: absAVX512, Sqrt: sqrtAVX512, Exp: expAVX512, Log: logAVX512,
		Tanh: tanhAVX512, Sigmoid: sigmoidAVX512, Erf: erfAVX512, ReLU: reluAVX512,
		GELU: geluAVX512, GELUGrad: geluGradAVX512, GELUTanh: geluTanhAVX512, GELUTanhGrad: geluTanhGradAVX512,
		SiLU: siluAVX512, SiLUGrad: siluGradAVX512, ReLUGrad: reluGradAVX512, TanhGrad: tanhGradAVX512,
		Sin: sinAVX512, Cos: cosAVX512,
		Sum: sumAVX512, Max: maxAVX512, Min: minAVX512, Fill: fillAVX512,
		Matrices: &MatrixSet[float32]{
			lanes: 16, panel: 64, tile: tileAVX512, fetchingTile: fetchingTileAVX512, wholeTile: wholeTileAVX512,
			dots: dotsAVX512, copyRows: copyRowsAVX512, transpose: transposeAVX512,
			Float16: &Widening[float32]{fromFloat16, dotsFloat16AVX512, copyRowsFloat16AVX512, transposeFloat16AVX512},
			BFloat16: &Widening[float32]{
				fromBFloat16, dotsBFloat16AVX512, copyRowsBFloat16AVX512, transposeBFloat16AVX512,
			},
		},
		Rows: &RowSet[float32]{
			Sum: sumAVX512, Max: maxAVX512, Add: addAVX512, Affine: affineAVX512,
			AddScaled: addScaledAVX512, Dot: dotAVX512,
			Exp: scaledExpAVX512, SumExp: sumExpAVX512, Keep: keepAVX512, weigh: weighAVX512,
			normalize: normalizeAVX512, normTotals: normTotalsAVX512, normGrad: normGradAVX512,
			philox: philoxAVX512, drop: dropAVX512,
		},
	})
}

func vnniSet() Float32Set {
	set := avx512Set()
	set.Name = "avx512_vnni"
	set.Int8 = withVNNI(set.Int8, dotsInt8VNNI, tileInt8VNNI)
	set.Int4 = withVNNI(set.Int4, dotsInt4VNNI, tileInt4VNNI)
	return set
}

// withVNNI keeps the plain loops unless the others agree with them,
// since few machines that test this package have VNNI.
func withVNNI(plain *BlockSet, dots blockDots, tile blockTile) *BlockSet {
	set := *plain
	set.panel, set.dots, set.tile = widestPanel, dots, tile
	if !hasVNNI || !set.agreesWith(plain) {
		return plain
	}
	return &set
}

var hasVNNI = cpu.X86.HasAVX512VNNI

func float64Matrices(vectors bool) *MatrixSet[float64] {
	set := portableMatrices[float64]()
	if !vectors {
		return set
	}
	// The assembly counts in 32-bit lanes, two to an element.
	lanes := func(p *float64) *float32 { return (*float32)(unsafe.Pointer(p)) }
	set.lanes, set.panel = 4, 8
	set.tile = func(rows, columns, depth, panels int, a *float64, aRow, aStep int, b *float64, bStep, bPanel int, c *float64, cRow int, accumulate bool, bias *float64) {
		doubleTileAVX2(rows, 2*columns, depth, panels, lanes(a), 2*aRow, 2*aStep, lanes(b),
			2*bStep, 2*bPanel, lanes(c), 2*cRow, accumulate, lanes(bias))
	}
	set.copyRows = func(rows, columns int, dst *float64, dstRow int, src *float64, srcRow int) {
		copyRowsAVX2(rows, 2*columns, lanes(dst), 2*dstRow, lanes(src), 2*srcRow)
	}
	return set
}

// withVectorExtras adds what the vector sets share, and the parts of their loops that are left to Go.
func withVectorExtras(set Float32Set) Float32Set {
	portable := portableSet()
	set.Matrices.scratch, set.Matrices.add = new(scratchPool[float32]), set.Add
	set.Matrices.copyEveryOther = copyEveryOtherAVX2
	set.Int8 = &BlockSet{Int8, 16, roundInt8AVX2, dotsInt8AVX2, packInt8AVX2, tileInt8AVX2, fitAVX2}
	set.Int4 = &BlockSet{Int4, 16, roundInt4AVX2, dotsInt4AVX2, packInt4AVX2, tileInt4AVX2, fitAVX2}
	keepVectors := set.Rows.Keep
	set.Rows.Keep = func(a []float32, allowed []uint8, other float32) {
		whole := len(a) &^ (set.Matrices.lanes - 1)
		keepVectors(a, allowed, other)
		keep(a[whole:], allowed[whole:], other)
	}
	set.Sin, set.Cos = withHugeAngles(set, set.Sin, math.Sin), withHugeAngles(set, set.Cos, math.Cos)
	set.FromFloat16, set.ToFloat16 = withTail(fromFloat16AVX2, portable.FromFloat16),
		withTail(toFloat16AVX2, portable.ToFloat16)
	set.FromBFloat16, set.ToBFloat16 = withTail(fromBFloat16AVX2, portable.FromBFloat16),
		withTail(toBFloat16AVX2, portable.ToBFloat16)
	return set
}

func withTail[R, T any](vectors, tail func(out []R, a []T)) func(out []R, a []T) {
	return func(out []R, a []T) {
		whole := len(a) &^ 7
		vectors(out, a)
		tail(out[whole:], a[whole:])
	}
}
