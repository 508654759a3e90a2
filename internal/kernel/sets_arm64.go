package kernel

import (
	"math"
	"unsafe"

	"golang.org/x/sys/cpu"
)

// vectorSets lists the sets that this processor can run, slowest first. Go itself needs NEON.
func vectorSets() []Float32Set {
	if !cpu.ARM64.HasASIMDDP {
		return []Float32Set{neonSet()}
	}
	return []Float32Set{neonSet(), dotProductSet()}
}

func neonSet() Float32Set {
	set := Float32Set{
		Name: "neon",
		Add:  addNEON, Subtract: subtractNEON, Multiply: multiplyNEON, Divide: divideNEON,
		Maximum: maximumNEON, Minimum: minimumNEON,
		Negative: negativeNEON, Abs: absNEON, Sqrt: sqrtNEON, Exp: expNEON, Log: logNEON,
		Tanh: tanhNEON, Sigmoid: sigmoidNEON, Erf: erfNEON, ReLU: reluNEON,
		GELU: geluNEON, GELUGrad: geluGradNEON, GELUTanh: geluTanhNEON, GELUTanhGrad: geluTanhGradNEON,
		SiLU: siluNEON, SiLUGrad: siluGradNEON, ReLUGrad: reluGradNEON, TanhGrad: tanhGradNEON,
		Sum: sumNEON, Max: maxNEON, Min: minNEON, Fill: fillNEON,
		FromFloat16: fromFloat16NEON, FromBFloat16: fromBFloat16NEON,
		ToFloat16: toFloat16NEON, ToBFloat16: toBFloat16NEON,
		Matrices: &MatrixSet[float32]{
			lanes: 4, panel: 16, tile: tileNEON, fetchingTile: fetchingTileNEON, add: addNEON,
			dots: dotsNEON, copyRows: copyRowsNEON, transpose: transposeNEON, scratch: new(scratchPool[float32]),
			Float16:  &Widening[float32]{fromFloat16, dotsFloat16NEON, copyRowsFloat16NEON, transposeFloat16NEON},
			BFloat16: &Widening[float32]{fromBFloat16, dotsBFloat16NEON, copyRowsBFloat16NEON, transposeBFloat16NEON},
		},
		Rows: &RowSet[float32]{
			Sum: sumNEON, Max: maxNEON, Add: addNEON, Affine: affineNEON, AddScaled: addScaledNEON, Dot: dotNEON,
			Exp: scaledExpNEON, SumExp: sumExpNEON, Keep: keepNEON, weigh: weighNEON,
			normalize: normalizeNEON, normTotals: normTotalsNEON, normGrad: normGradNEON,
			philox: philoxNEON, drop: dropNEON,
		},
		Int8: &BlockSet{Coding: Int8, round: roundInt8NEON, dots: dotsInt8NEON, fit: fitNEON},
		Int4: &BlockSet{Coding: Int4, round: roundInt4NEON, dots: dotsInt4NEON, fit: fitNEON},
	}
	set.Sin, set.Cos = withHugeAngles(set, sinNEON, math.Sin), withHugeAngles(set, cosNEON, math.Cos)
	return set
}

// dotProductSet gives the same bits as neonSet.
func dotProductSet() Float32Set {
	set := neonSet()
	set.Name = "neon_dotprod"
	set.Int8 = &BlockSet{Int8, packedColumns, roundInt8NEON, dotsInt8NEON, packInt8DotProd, tileInt8DotProd, fitNEON}
	set.Int4 = &BlockSet{Int4, packedColumns, roundInt4NEON, dotsInt4DotProd, packInt4DotProd, tileInt4DotProd, fitNEON}
	return set
}

// tileNEON fetches only what it reads anyway.
func tileNEON(
	rows, columns, depth, panels int, a *float32, aRow, aStep int, b *float32,
	bStep, bPanel int, c *float32, cRow int, accumulate bool, bias *float32,
) {
	fetchingTileNEON(rows, columns, depth, panels, a, aRow, aStep, b, bStep, bPanel,
		c, cRow, accumulate, bias, (*byte)(unsafe.Pointer(b)), 0, 0)
}

func float64Matrices(bool) *MatrixSet[float64] { return portableMatrices[float64]() }
