package kernel

import (
	"encoding/binary"
	"math"
	"slices"
	"sync"
	"unsafe"
)

// BlockWidth is how many weights share a scale.
const BlockWidth = 32

// Coding is how a block of weights is stored: codes, and then a scale in bfloat16.
// A weight is its integer times the scale.
//
// A product first rounds its inputs, block by block, to integers, which a float32 scale follows, and then an int32.
type Coding struct {
	codeBytes, inputBytes int
	low, high             float32
}

var (
	// Int8 has a signed byte for each weight. Its inputs take 16 bits: the even ones, and then the odd ones.
	Int8 = Coding{32, 64, -127, 127}
	// Int4 has weights j and j+16, plus 8, in the low and the high half of byte j. Its inputs take a byte
	// each, and their int32 is -8 times their sum.
	Int4 = Coding{16, 32, -8, 7}
)

// Bytes returns the size of a block.
func (c Coding) Bytes() int { return c.codeBytes + 2 }

// RoundedBytes returns the size of a block of rounded inputs.
func (c Coding) RoundedBytes() int { return c.inputBytes + 8 }

type (
	// blockDots sets c to the products of one row with groups of dotColumns columns.
	blockDots func(groups, blocks int, a, b *byte, bColumn int, c *float32)
	// blockTile adds to c the products of at most blockTileRows rows with a packed panel.
	blockTile func(rows, blocks int, a *byte, aRow int, b *byte, c *float32, cRow int)
)

// BlockSet holds the loops for the blocks of one coding. Strides of bytes count bytes.
type BlockSet struct {
	Coding
	// panel is the width of a tile.
	panel int
	round func(blocks int, dst *byte, x *float32)
	dots  blockDots
	// pack lays out packedColumns columns of a panel for tile. Both may be nil.
	pack func(blocks int, dst *byte, dstStep int, b *byte, bColumn, ahead int)
	tile blockTile
	fit  func(codes, along, squares, values, inverse *float32, low, high float32)
}

const (
	blockTileRows = 4
	packedColumns = 8
	widestPanel   = 32
	// A packed panel of this size stays in the first-level cache while the rows pass over it.
	panelBytes = 20 << 10
	// Up to this many rows, reading the weights again for each beats packing them.
	fewBlockRows = 2
	// BlockRows is the most rows of one product.
	BlockRows = 128
)

type blockScratch struct {
	panel [panelBytes]byte
	edge  [BlockRows * widestPanel]float32
}

var blockScratches = sync.Pool{New: func() any { return new(blockScratch) }}

// Round writes a row of inputs as Multiply reads it, with zeros up to a whole block.
func (s *BlockSet) Round(dst []byte, x []float32) {
	whole := len(x) / BlockWidth
	if whole > 0 {
		s.round(whole, &dst[0], &x[0])
	}
	if rest := x[whole*BlockWidth:]; len(rest) > 0 {
		last := make([]float32, BlockWidth)
		copy(last, rest)
		s.round(1, &dst[whole*s.RoundedBytes()], &last[0])
	}
}

// Multiply sets c, whose rows are contiguous, to some rounded rows times the transpose of some
// contiguous rows of blocks.
// No count is zero. How an element rounds depends on whether there are more than fewBlockRows rows,
// and on nothing else.
func (s *BlockSet) Multiply(c Matrix[float32], a, weights []byte, rows, columns, blocks int) {
	aRow, bColumn := blocks*s.RoundedBytes(), blocks*s.Bytes()
	a, weights = a[:rows*aRow], weights[:columns*bColumn]
	buffers := blockScratches.Get().(*blockScratch)
	defer blockScratches.Put(buffers)
	if rows > fewBlockRows && s.tile != nil {
		for j := 0; j < columns; j += s.panel {
			s.multiplyPanel(c.From(0, j), a, weights[j*bColumn:], rows, min(s.panel, columns-j), blocks, buffers)
		}
		return
	}
	whole, columnStep := columns&^(dotColumns-1), columns
	if rows > 1 {
		columnStep = 4 * dotColumns
	}
	for j := 0; j < whole; j += columnStep {
		for i := range rows {
			s.dots(min(columnStep, whole-j)/dotColumns, blocks, &a[i*aRow], &weights[j*bColumn], bColumn, c.at(i, j))
		}
	}
	for j := whole; j < columns; j++ {
		for i := range rows {
			s.dots(1, blocks, &a[i*aRow], &weights[j*bColumn], 0, &buffers.edge[0])
			*c.at(i, j) = buffers.edge[0]
		}
	}
}

func (s *BlockSet) multiplyPanel(
	c Matrix[float32], a, weights []byte, rows, columns, blocks int, buffers *blockScratch,
) {
	aRow, bColumn, out := blocks*s.RoundedBytes(), blocks*s.Bytes(), c
	if columns < s.panel {
		weights = append(weights[:len(weights):len(weights)], make([]byte, (s.panel-columns)*bColumn)...)
		out = MatrixOf(buffers.edge[:], s.panel, 1)
	}
	for i := range rows {
		clear(unsafe.Slice(out.at(i, 0), s.panel))
	}
	most := panelBytes / ((s.inputBytes + 4) * s.panel)
	for start := 0; start < blocks; start += most {
		count := min(most, blocks-start)
		for j := 0; j < s.panel; j += packedColumns {
			// The packs of this panel fetch all of the next, in order.
			at, next := j*bColumn+start*s.Bytes(), s.panel*bColumn+(start*s.panel+j*count)*s.Bytes()
			s.pack(count, &buffers.panel[4*j], 4*s.panel, &weights[at], bColumn, next-at)
		}
		for i := 0; i < rows; i += blockTileRows {
			s.tile(min(blockTileRows, rows-i), count, &a[i*aRow+start*s.RoundedBytes()],
				aRow, &buffers.panel[0], out.at(i, 0), out.Row)
		}
	}
	if columns < s.panel {
		CopyElements(rows, columns, c, out)
	}
}

// agreesWith compares the products of two sets of one coding, in each of their loops.
func (s *BlockSet) agreesWith(other *BlockSet) bool {
	const mostRows, columns, blocks = 2 * blockTileRows, widestPanel, 2
	x, weights := make([]float32, mostRows*blocks*BlockWidth), make([]byte, columns*blocks*s.Bytes())
	for i := range x {
		x[i] = float32(i*i%251 - 125)
	}
	for i := range weights {
		weights[i] = byte(i * i % 253)
	}
	for block := range slices.Chunk(weights, s.Bytes()) {
		binary.LittleEndian.PutUint16(block[s.codeBytes:], 0x3f00|uint16(block[0]))
	}
	rounded := make([]byte, mostRows*blocks*s.RoundedBytes())
	s.Round(rounded, x)
	for rows := 1; rows <= mostRows; rows++ {
		got, want := make([]float32, rows*columns), make([]float32, rows*columns)
		s.Multiply(MatrixOf(got, columns, 1), rounded, weights, rows, columns, blocks)
		other.Multiply(MatrixOf(want, columns, 1), rounded, weights, rows, columns, blocks)
		if !slices.Equal(got, want) {
			return false
		}
	}
	return true
}

func portableBlocks(c Coding) *BlockSet {
	return &BlockSet{Coding: c, round: c.portableRound, dots: c.portableDots, fit: portableFit}
}

func (c Coding) portableRound(blocks int, dst *byte, x *float32) {
	largest := float32(math.MaxInt16)
	if c == Int4 {
		largest = math.MaxInt8
	}
	for b := range blocks {
		in := unsafe.Slice(step(x, b*BlockWidth), BlockWidth)
		out := unsafe.Slice(step(dst, b*c.RoundedBytes()), c.RoundedBytes())
		// The least peak keeps its inverse finite.
		peak, sum := float32(1e-30), int32(0)
		for _, v := range in {
			peak = max(peak, v, -v)
		}
		for j, v := range in {
			code := int32(math.RoundToEven(float64(v * (largest / peak))))
			sum += code
			if c == Int4 {
				out[j] = byte(code)
			} else {
				binary.LittleEndian.PutUint16(out[j%2*BlockWidth+j/2*2:], uint16(code))
			}
		}
		// An infinite input gives NaN, since the others are lost beside it.
		binary.LittleEndian.PutUint32(out[c.inputBytes:], math.Float32bits(peak/largest+0*peak))
		binary.LittleEndian.PutUint32(out[c.inputBytes+4:], uint32(-8*sum))
	}
}

func (c Coding) portableDots(groups, blocks int, a, b *byte, bColumn int, out *float32) {
	for j := range groups * dotColumns {
		var total float32
		for n := range blocks {
			x := unsafe.Slice(step(a, n*c.RoundedBytes()), c.RoundedBytes())
			w := unsafe.Slice(step(b, j*bColumn+n*c.Bytes()), c.Bytes())
			var sum int32
			for i, code := range w[:c.codeBytes] {
				if c == Int4 {
					sum += (int32(code&15)-8)*int32(int8(x[i])) + (int32(code>>4)-8)*int32(int8(x[i+16]))
				} else {
					sum += int32(int8(code)) * int32(int16(binary.LittleEndian.Uint16(x[i%2*BlockWidth+i/2*2:])))
				}
			}
			total += float32(sum) * c.scale(w) * math.Float32frombits(binary.LittleEndian.Uint32(x[c.inputBytes:]))
		}
		*step(out, j) = total
	}
}

func (c Coding) scale(block []byte) float32 {
	return fromBFloat16(binary.LittleEndian.Uint16(block[c.codeBytes:]))
}
