package kernel

import (
	"encoding/binary"
	"math"

	"github.com/meshcast/meshcast/internal/half"
)

// FitBlocks is how many blocks are quantised side by side, one to a lane.
const FitBlocks = 32

type lanes = [FitBlocks]float32

// portableFit rounds values times their block's inverse scale to codes, and sums each block's values times codes, and
// codes squared, each weighed by the magnitude of what was rounded.
// Values and codes are (BlockWidth, FitBlocks). Every set gives the same bits, and so the same weights.
func portableFit(codes, along, squares, values, inverse *float32, low, high float32) {
	for b := range FitBlocks {
		var product, square float32
		for i := b; i < BlockWidth*FitBlocks; i += FitBlocks {
			x := *step(values, i)
			exact := x * *step(inverse, b)
			code := float32(math.RoundToEven(float64(min(max(exact, low), high))))
			weighed := code * max(exact, -exact)
			*step(codes, i), product, square = code, product+float32(weighed*x), square+float32(weighed*code)
		}
		*step(along, b), *step(squares, b) = product, square
	}
}

// int4Peaks are the codes that a block's largest weight is tried at. The three that are whole make quantising
// dequantised weights give them back.
var int4Peaks = []float32{-8, -7, 7, -8.4, -7.6, -8.8}

// Quantizer holds what quantising needs. One goroutine may use it.
type Quantizer struct {
	values, codes                         [BlockWidth]lanes
	peaks, scales, inverse, along, square lanes
	best, highest, lowest                 lanes
}

// Quantize codes up to FitBlocks whole blocks. A block with a weight that is not finite becomes NaN.
func (q *Quantizer) Quantize(s *BlockSet, dst []byte, weights []float32) {
	count := len(weights) / BlockWidth
	Float32.Matrices.Gather(BlockWidth, count, MatrixOf(q.values[0][:], FitBlocks, 1), MatrixOf(weights, 1, BlockWidth))
	q.findPeaks()
	if s.Coding == Int4 {
		q.searchScales(s)
	} else {
		for b, peak := range q.peaks {
			q.scales[b] = peak / s.high
		}
	}
	for b, scale := range q.scales {
		q.scales[b] = half.ToBFloat16(scale + 0*q.peaks[b]).Float32()
		q.inverse[b] = ratio(1, q.scales[b])
	}
	q.fit(s)
	for b := range count {
		block := dst[b*s.Bytes():][:s.Bytes()]
		if scale := q.scales[b]; scale != scale {
			clear(block)
		} else if s.Coding == Int4 {
			for j := range BlockWidth / 2 {
				block[j] = byte(int32(q.codes[j][b]) + 16*int32(q.codes[j+BlockWidth/2][b]) + 0x88)
			}
		} else {
			for j := range BlockWidth {
				block[j] = byte(int32(q.codes[j][b]))
			}
		}
		binary.LittleEndian.PutUint16(block[s.codeBytes:], uint16(half.ToBFloat16(q.scales[b])))
	}
}

// ratio is a/b, or 0 if b is too small to divide by.
func ratio(a, b float32) float32 {
	if max(b, -b) < 1e-36 {
		return 0
	}
	return a / b
}

func (q *Quantizer) fit(s *BlockSet) {
	s.fit(&q.codes[0][0], &q.along[0], &q.square[0], &q.values[0][0], &q.inverse[0], s.low, s.high)
}

// findPeaks takes each block's weight of the largest magnitude, with its sign.
func (q *Quantizer) findPeaks() {
	q.highest, q.lowest = q.values[0], q.values[0]
	for i := range q.values[1:] {
		Float32.Maximum(q.highest[:], q.highest[:], q.values[i+1][:])
		Float32.Minimum(q.lowest[:], q.lowest[:], q.values[i+1][:])
	}
	for b, high := range q.highest {
		q.peaks[b] = high
		if -q.lowest[b] > high {
			q.peaks[b] = q.lowest[b]
		}
	}
}

// searchScales takes the scale that leaves the least squared error, among the best for each of int4Peaks.
// Errors count by their weights' magnitudes, since a plain fit shrinks the large weights that a model needs most.
func (q *Quantizer) searchScales(s *BlockSet) {
	q.best, q.scales = lanes{}, lanes{}
	for _, code := range int4Peaks {
		for b, peak := range q.peaks {
			q.inverse[b] = ratio(code, peak)
		}
		q.fit(s)
		for b, along := range q.along {
			// What a fit explains is along times its scale.
			// The peak keeps that in range, and the code undoes its part in the weighing.
			scale := ratio(along, q.square[b])
			explained := ratio(along, q.peaks[b]) * ratio(scale, q.peaks[b]) / max(code, -code)
			if exact := q.peaks[b] / code; math.Float32bits(exact)&0xffff == 0 {
				// Among perfect fits, one whose scale can be stored gives the weights back.
				explained *= 1 + 1e-5
			}
			if explained > q.best[b] {
				q.best[b], q.scales[b] = explained, scale
			}
		}
	}
}

// Dequantize writes the weights of whole blocks.
func (c Coding) Dequantize(dst []float32, blocks []byte) {
	for ; len(blocks) > 0; dst, blocks = dst[BlockWidth:], blocks[c.Bytes():] {
		out, scale := (*[BlockWidth]float32)(dst), c.scale(blocks)
		if c == Int4 {
			for j, code := range (*[BlockWidth / 2]byte)(blocks) {
				out[j], out[j+BlockWidth/2] = float32(int32(code&15)-8)*scale, float32(int32(code>>4)-8)*scale
			}
			continue
		}
		for j, code := range (*[BlockWidth]byte)(blocks) {
			out[j] = float32(int8(code)) * scale
		}
	}
}
