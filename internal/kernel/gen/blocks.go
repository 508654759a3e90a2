package main

import (
	. "github.com/mmcloughlin/avo/build"
	. "github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// These are the loops of kernel.BlockSet, whose file describes the layouts.

const (
	blockWidth    = 32
	blockTileRows = 4
	// packedColumns are transposed at once.
	packedColumns = 8
)

// coding is how a block's weights, and the inputs that meet them, are stored.
type coding struct {
	name string
	// codeBytes precede a block's scale, and inputBytes a rounded block's.
	codeBytes, inputBytes int
	largestInput          float64
}

var (
	int8s = coding{"Int8", 32, 64, 32767}
	int4s = coding{"Int4", 16, 32, 127}
)

func (c coding) blockBytes() int { return c.codeBytes + 2 }

func (c coding) roundedBytes() int { return c.inputBytes + 8 }

func blocks() {
	for _, c := range []coding{int8s, int4s} {
		c.round()
		c.pack()
		c.dots(false)
		c.dots(true)
		c.tile(avx2)
		c.tile(avx512)
	}
	fitBlocks()
}

// in runs an instruction whose Go function takes a fixed number of operands into a new register.
func (w width) in(instruction func(a, b, result Op), a, b Op) vector {
	result := w.vector()
	instruction(a, b, result)
	return result
}

// round writes blocks of inputs as integers, each with its scale and -8 times its sum.
func (c coding) round() {
	w := avx2
	w.function("round"+c.name, "func(blocks int, dst *byte, x *float32)")
	dst, x := argument("dst"), argument("x")
	repeat(argument("blocks"), func() {
		// As integers, magnitudes are in order, with NaN the largest. The least keeps the inverse finite.
		larger := func(a, b vector) vector { return w.emit(VPMAXSD, a, b) }
		v, peak := make([]vector, 4), w.constant(1e-30)
		for i := range v {
			v[i] = w.load(Mem{Base: x, Disp: i * w.bytes()})
			peak = larger(peak, w.emit(VANDPS, w.bits(0x7fffffff), v[i]))
		}
		peak = w.fold(peak, larger)
		largest := w.constant(c.largestInput)
		inverse, scale := w.emit(VDIVPS, peak, largest), w.emit(VDIVPS, largest, peak)
		VMOVSS(w.add(scale, w.emit(VSUBPS, peak, peak)).AsX(), Mem{Base: dst, Disp: c.inputBytes})
		for i := range v {
			v[i] = w.emit(VCVTPS2DQ, w.emit(VMULPS, inverse, v[i]))
		}
		if c == int8s {
			// Within each half of a vector, the even elements of two vectors and then the odd ones.
			for odd, pick := range []U8{0x88, 0xdd} {
				words := w.emit(VPACKSSDW, w.emit(VSHUFPS, pick, v[3], v[2]), w.emit(VSHUFPS, pick, v[1], v[0]))
				VMOVUPS(w.emit(VPERMD, words, w.load(interleavedHalves)), Mem{Base: dst, Disp: odd * w.bytes()})
			}
		} else {
			packed := w.emit(VPACKSSWB, w.emit(VPACKSSDW, v[3], v[2]), w.emit(VPACKSSDW, v[1], v[0]))
			VMOVUPS(w.emit(VPERMD, packed, w.load(interleavedHalves)), Mem{Base: dst})
			plus := func(a, b vector) vector { return w.emit(VPADDD, a, b) }
			sum := w.fold(plus(plus(v[0], v[1]), plus(v[2], v[3])), plus)
			VMOVSS(w.emit(VPSUBD, w.emit(VPSLLD, U8(3), sum), w.zeros(1)[0]).AsX(), Mem{
				Base: dst, Disp: c.inputBytes + 4,
			})
		}
		advance(4*blockWidth, x)
		advance(c.roundedBytes(), dst)
	})
	finish()
}

var interleavedHalves = func() Mem {
	table := GLOBL("interleavedHalves", RODATA|NOPTR)
	for i := range 8 {
		DATA(4*i, U32(i/2+i%2*4))
	}
	return table
}()

// sideBySide loads 16 bytes from each of two places.
func sideBySide(low, high Mem) vector {
	v := YMM()
	VMOVDQU(low, v.AsX())
	VINSERTI128(U8(1), high, v, v)
	return v
}

// split returns the two vectors of integers that a vector of codes holds: low and high nibbles, or even and odd bytes.
func (c coding) split(codes, nibbles vector) (first, second vector) {
	w := avx2
	if c == int4s {
		return w.emit(VANDPS, nibbles, codes), w.emit(VANDPS, nibbles, w.emit(VPSRLW, U8(4), codes))
	}
	return w.emit(VPSRAW, U8(8), w.emit(VPSLLW, U8(8), codes)), w.emit(VPSRAW, U8(8), codes)
}

// pack turns blocks of eight columns into steps, in each of which a column has four bytes, and then their scales.
func (c coding) pack() {
	w := avx2
	w.function("pack"+c.name, "func(blocks int, dst *byte, dstStep int, b *byte, bColumn, ahead int)")
	dst, dstStep, ahead, bColumn := argument("dst"), argument("dstStep"), argument("ahead"), argument("bColumn")
	b, nibbles := newRowSet(argument("b"), bColumn, packedColumns), w.bits(0x0f0f0f0f)
	ADDQ(b.bases[0], ahead)
	half := clone(dstStep)
	IMUL3Q(U32(c.inputBytes/8), half, half)
	repeat(argument("blocks"), func() {
		for line := 0; line < packedColumns*c.blockBytes(); line += lineBytes {
			PREFETCHT1(Mem{Base: ahead, Disp: line})
		}
		for at := 0; at < c.codeBytes; at += 16 {
			var v [4]vector
			for i := range v {
				v[i] = sideBySide(b.at(i).Offset(at), b.at(i+4).Offset(at))
			}
			for _, unpack := range []func(...Op){VUNPCKLPS, VUNPCKHPS} {
				left, right := w.emit(unpack, v[1], v[0]), w.emit(unpack, v[3], v[2])
				for _, join := range []func(...Op){VUNPCKLPD, VUNPCKHPD} {
					first, second := c.split(w.emit(join, right, left), nibbles)
					VMOVUPS(first, Mem{Base: dst})
					VMOVUPS(second, Mem{Base: dst, Index: half, Scale: 1})
					ADDQ(dstStep, dst)
				}
			}
		}
		ADDQ(half, dst)
		for j := range packedColumns {
			scale := GP32()
			MOVWLZX(b.at(j).Offset(c.codeBytes), scale)
			SHLL(U8(16), scale)
			MOVL(scale, Mem{Base: dst, Disp: 4 * j})
		}
		ADDQ(dstStep, dst)
		advance(c.blockBytes(), b.bases...)
		advance(packedColumns*c.blockBytes(), ahead)
	})
	finish()
}

// multiplyAdd adds products of neighbouring weights and inputs to sums, which may be nil. Without VNNI,
// those of int4 weights are 16 bits wide, which a block cannot overflow.
func (c coding) multiplyAdd(w width, vnni bool, sums, weights vector, inputs Op) vector {
	multiply, add, both := VPMADDWD, VPADDD, VPDPWSSD
	if c == int4s {
		multiply, add, both = VPMADDUBSW, VPADDW, VPDPBUSD
	}
	if vnni {
		if sums == nil {
			sums = w.zeros(1)[0]
		}
		both(inputs, weights, sums)
		return sums
	}
	products := w.emit(multiply, inputs, weights)
	if sums == nil {
		return products
	}
	add(products, sums, sums)
	return sums
}

// widened returns sums that are 32 bits wide.
func (c coding) widened(w width, vnni bool, sums vector) vector {
	if c == int4s && !vnni {
		return w.emit(VPMADDWD, w.bits(0x00010001), sums)
	}
	return sums
}

// dots streams groups of four columns past one row of rounded inputs.
func (c coding) dots(vnni bool) {
	w, name := avx2, "AVX2"
	if vnni {
		name = "VNNI"
	}
	TEXT("dots"+c.name+name, NOSPLIT, "func(groups, blocks int, a, b *byte, bColumn int, c *float32)")
	Pragma("noescape")
	group, bColumn, out := argument("b"), argument("bColumn"), argument("c")
	nibbles, highWords := w.bits(0x0f0f0f0f), w.bits(0xffff0000)
	repeat(argument("groups"), func() {
		a, b := argument("a"), newRowSet(clone(group), apart(bColumn), dotColumns)
		// A vector holds one int8 column, or two of int4: j and j+2.
		totals := w.zeros(dotColumns * c.codeBytes / w.bytes())
		scaleOf := func(j int) vector { return w.emit(VBROADCASTSS, b.at(j).Offset(c.codeBytes-2)) }
		repeat(argument("blocks"), func() {
			for j := range dotColumns {
				PREFETCHT0(b.at(j).Offset(fetchBytes))
			}
			x, inputScale := [2]vector{YMM(), YMM()}, w.emit(VBROADCASTSS, Mem{Base: a, Disp: c.inputBytes})
			for i := range x {
				if at := (Mem{Base: a, Disp: i * c.inputBytes / 2}); c == int4s {
					VBROADCASTI128(at, x[i])
				} else {
					VMOVUPS(at, x[i])
				}
			}
			var offset vector
			if c == int4s {
				// Four lanes share a column's offset.
				offset = w.emit(VPSRAD, U8(2), w.emit(VBROADCASTSS, Mem{Base: a, Disp: c.inputBytes + 4}))
			}
			for j, total := range totals {
				var codes vector
				scale := scaleOf(j)
				if c == int4s {
					codes = sideBySide(b.at(j), b.at(j+2))
					VBLENDPS(U8(0xf0), scaleOf(j+2), scale, scale)
				} else {
					codes = w.load(b.at(j))
				}
				first, second := c.split(codes, nibbles)
				sums := c.widened(w, vnni,
					c.multiplyAdd(w, vnni, c.multiplyAdd(w, vnni, nil, first, x[0]), second, x[1]))
				if c == int4s {
					sums = w.emit(VPADDD, offset, sums)
				}
				VFMADD231PS(w.emit(VCVTDQ2PS, sums),
					w.emit(VMULPS, inputScale, w.emit(VANDPS, highWords, scale)), total)
			}
			advance(c.roundedBytes(), a)
			advance(c.blockBytes(), b.bases...)
		})
		sums := w.in(VHADDPS, totals[1], totals[0])
		if c == int4s {
			sums = w.in(VHADDPS, sums, sums)
			sums = w.emit(VUNPCKLPD, w.swapHalves(sums), sums)
		} else {
			sums = w.in(VHADDPS, w.in(VHADDPS, totals[3], totals[2]), sums)
			sums = w.add(sums, w.swapHalves(sums))
		}
		scatter(sums, Mem{Base: out}, false)
		ADDQ(bColumn, group)
		advance(4, out)
	})
	finish()
}

// tile adds to c the product of a few rows of rounded inputs and a packed panel, which is two vectors wide.
func (c coding) tile(w width) {
	const vectors = 2
	vnni, name := w.wide(), "AVX2"
	if vnni {
		name = "VNNI"
	}
	TEXT("tile"+c.name+name, NOSPLIT, "func(rows, blocks int, a *byte, aRow int, b *byte, c *float32, cRow int)")
	Pragma("noescape")
	rowCount, steps := argument("rows"), c.inputBytes/4
	for rows := blockTileRows; rows > 0; rows-- {
		when(rowCount, rows, func() {
			a, b := newRowSet(argument("a"), argument("aRow"), rows), argument("b")
			results := newRowSet(argument("c"), stride("cRow"), rows)
			stepOf := func(step int) (v [vectors]vector) {
				for j := range v {
					v[j] = w.load(Mem{Base: b, Disp: (step*vectors + j) * w.bytes()})
				}
				return v
			}
			repeat(argument("blocks"), func() {
				sums := make([][vectors]vector, rows)
				for step := range steps {
					weights := stepOf(step)
					for i := range rows {
						x := w.emit(VBROADCASTSS, a.at(i).Offset(4*step))
						for j := range vectors {
							sums[i][j] = c.multiplyAdd(w, vnni, sums[i][j], weights[j], x)
						}
					}
				}
				c.addBlock(w, vnni, sums, stepOf(steps), a, results)
				advance(c.roundedBytes(), a.bases...)
				advance((steps+1)*vectors*w.bytes(), b)
			})
			finish()
		})
	}
	RET()
}

func (c coding) addBlock(w width, vnni bool, sums [][2]vector, scales [2]vector, a, results rowSet) {
	for i, row := range sums {
		inputScale := w.emit(VBROADCASTSS, a.at(i).Offset(c.inputBytes))
		var offset vector
		if c == int4s {
			offset = w.emit(VBROADCASTSS, a.at(i).Offset(c.inputBytes+4))
		}
		for j, sum := range row {
			sum = c.widened(w, vnni, sum)
			if c == int4s {
				sum = w.emit(VPADDD, offset, sum)
			}
			total, at := w.emit(VMULPS, scales[j], w.emit(VCVTDQ2PS, sum)), results.at(i).Offset(j*w.bytes())
			VFMADD213PS(at, inputScale, total)
			VMOVUPS(total, at)
		}
	}
}

// fitBlocks is portableFit, to the bit.
func fitBlocks() {
	w := avx2
	w.function("fit", "func(codes, along, squares, values, inverse *float32, low, high float32)")
	var pointers []reg.Register
	for _, name := range []string{"codes", "along", "squares", "values", "inverse"} {
		pointers = append(pointers, argument(name))
	}
	codes, along, squares, values, inverses := pointers[0], pointers[1], pointers[2], pointers[3], pointers[4]
	low, high := w.emit(VBROADCASTSS, Load(Param("low"), XMM())), w.emit(VBROADCASTSS, Load(Param("high"), XMM()))
	const sideBySide = 32
	columns := GP64()
	MOVQ(U32(sideBySide/w.lanes), columns)
	repeat(columns, func() {
		sums, inverse := w.zeros(2), w.load(Mem{Base: inverses})
		for i := range blockWidth {
			x := w.load(Mem{Base: values, Disp: 4 * sideBySide * i})
			code, exact := YMM(), w.emit(VMULPS, inverse, x)
			VROUNDPS(U8(8), w.emit(VMINPS, high, w.emit(VMAXPS, low, exact)), code)
			VMOVUPS(code, Mem{Base: codes, Disp: 4 * sideBySide * i})
			weighed := w.emit(VMULPS, code, w.emit(VANDPS, w.bits(0x7fffffff), exact))
			VADDPS(w.emit(VMULPS, weighed, x), sums[0], sums[0])
			VADDPS(w.emit(VMULPS, weighed, code), sums[1], sums[1])
		}
		VMOVUPS(sums[0], Mem{Base: along})
		VMOVUPS(sums[1], Mem{Base: squares})
		advance(w.bytes(), pointers...)
	})
	finish()
}
